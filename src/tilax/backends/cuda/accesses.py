"""Legalisation of accesses that the hardware lacks: ordered lanes, narrow and float atomics, and packed elements.

    atomic max @x[i], %v: float16       =>      while: %old = atomic cas @x[word of i], %guess, (%guess with the max)
    store @x[%indices], %v              =>      store; if a lane reads another value back, store again lane by lane
    load @x[i]: int4                    =>      shr (load @bytes[i / 2]), 4 * (i % 2)

Each keeps the op's meaning exactly.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilax.analysis.windows import clashing_axes
from tilax.backends.cuda.dialect import fold, from_word, to_word, word_type
from tilax.ir import Affine, Block, Buffer, Builder, Op, Value, Window, dtypes, lane, lanes, linearize, ops, traverse
from tilax.ir.dtypes import UINT32, DType
from tilax.ir.rewrite import Replacement, rewrite
from tilax.tiling.chunks import padded_size

_MOST_THREADS = 1024  # Of one program.


def order_lanes(block: Block) -> Block:
    """Where lanes may meet at one element and their order shows, let them take turns."""

    def rule(b: Builder, op: Op) -> Replacement:
        if isinstance(op, ops.Access) and not op.buffer.size:
            return () if isinstance(op, ops.Store) else b.broadcast(_fill(b, op), op.window.shape)
        if not isinstance(op, ops.Store | ops.Atomic) or not (axes := clashing_axes(op.window)):
            return None
        if isinstance(op, ops.Store):
            # Most scatters never clash. If every lane reads its own value back, the order did not matter.
            b.emit(op)
            stored, wanted = to_word(b, b.load(op.buffer, op.window, op.value)), to_word(b, op.value)
            b.branch(fold(b, "or", b.apply("ne", stored, wanted)), lambda: _in_turns(b, op, axes, op.window.guards))
            return ()
        if op.result is None and op.kind not in ("xchg", "cas"):
            return None
        return from_word(b, _in_turns(b, op, axes, op.window.guards)[0], op.buffer.dtype)

    return rewrite(block, rule)


def _fill(b: Builder, op: ops.Load | ops.Atomic) -> Value:
    """What its inactive lanes get."""
    other = op.other if isinstance(op, ops.Load) else None
    return other or b.constant(0, op.buffer.dtype)


def _in_turns(b: Builder, op: ops.Store | ops.Atomic, axes: list[int], guards: tuple[Affine, ...]) -> tuple[Value, ...]:
    """Repeat `op` for one position along `axes` at a time. Returns an atomic's old values, as words."""
    shape = op.window.shape
    if not axes:
        window = replace(op.window, guards=guards)
        if isinstance(op, ops.Store):
            b.emit(replace(op, window=window))
            return ()
        return (to_word(b, b.atomic(op.kind, op.buffer, window, op.value, op.expected)),)

    def turn(at: Value, *found: Value) -> list[Value]:
        old = _in_turns(b, op, axes[1:], (*guards, lane(axes[0]) - at, at - lane(axes[0])))
        return [b.apply("or", x, y) for x, y in zip(found, old, strict=True)]

    inits = [b.full(shape, 0, word_type(op.buffer.dtype))] if isinstance(op, ops.Atomic) else []
    return b.loop(0, shape[axes[0]], turn, inits)


def legalize_atomics(block: Block, capability: int) -> Block:
    """Afterwards an atomic's last index counts words of its value's type, which may differ from the buffer's."""
    contested = _contested_loads(block)

    def rule(b: Builder, op: Op) -> Value | None:
        if isinstance(op, ops.Load) and op.result in contested:
            return _read_once(b, op)
        if not isinstance(op, ops.Atomic):
            return None
        dtype = op.buffer.dtype
        adds_natively = dtype in (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16) or (
            dtype == dtypes.BFLOAT16 and capability >= 90
        )
        if dtype.itemsize >= 4 and op.kind in ("xchg", "cas"):
            old = _on_words(b, op, op.window, to_word(b, op.value), op.expected and to_word(b, op.expected))
            old = from_word(b, old, dtype)
        elif (dtype.itemsize >= 4 and dtypes.is_integer(dtype)) or (op.kind == "add" and adds_natively):
            if op.result is None or op.window.is_total:
                return None
            b.emit(op)
            old = op.result
        else:
            old = _retry_until_swapped(b, op)
        return old if op.window.is_total else b.select(b.active(op.window), old, _fill(b, op))

    return rewrite(block, rule)


def _on_words(b: Builder, op: ops.Atomic, window: Window, value: Value, expected: Value | None) -> Value:
    old = Value(window.shape, value.dtype)
    return b.fold(ops.Atomic(old, "xchg" if expected is None else "cas", op.buffer, window, value, expected))


def _contested_loads(block: Block) -> set[Value]:
    """The small loads of memory that another program may be changing.

    Where a tile has fewer lanes than the program has threads, several threads load each lane, and at different times.
    If they saw different values they could take different branches, and meet at different barriers.
    """
    everything = list(traverse.walk(block))
    private = traverse.scratch(block)
    stored = {op.buffer for op in everything if isinstance(op, ops.Store)} - private
    updated = {op.buffer for op in everything if isinstance(op, ops.Atomic)} - private
    small = (op for op in everything if isinstance(op, ops.Load) and padded_size(op.window.shape) < _MOST_THREADS)
    return {op.result for op in small if op.buffer in updated or (op.volatile and op.buffer in stored)}


def _read_once(b: Builder, op: ops.Load) -> Value:
    """An atomic that changes nothing. One thread makes it for each lane, and tells the others what it found."""
    dtype, word = op.buffer.dtype, word_type(op.buffer.dtype)
    index, shift = _place_in_words(b, op)
    found = Value(op.window.shape, word)
    b.emit(ops.Atomic(found, "or", op.buffer, replace(op.window, index=index), b.constant(0, word)))
    value = _extract(b, found, shift, dtype)
    return value if op.window.is_total else b.select(b.active(op.window), value, _fill(b, op))


def _place_in_words(b: Builder, op: ops.Access) -> tuple[tuple[Affine, ...], Value]:
    """The index of the word that holds each element, and the element's first bit in that word."""
    dtype, word = op.buffer.dtype, word_type(op.buffer.dtype)
    per_word = word.itemsize // dtype.itemsize
    if per_word == 1:
        return op.window.index, b.constant(0, word)
    element = b.index(linearize(op.window.index, op.buffer.shape), op.window.shape)
    shift = b.convert(b.apply("mul", b.apply("and", element, per_word - 1), 8 * dtype.itemsize), word)
    place = Affine.of(b.apply("sar", element, per_word.bit_length() - 1))
    return (*[Affine()] * (len(op.buffer.shape) - 1), place) if op.buffer.shape else (), shift


def _extract(b: Builder, word: Value, shift: Value, dtype: DType) -> Value:
    return from_word(b, b.apply("and", b.apply("shr", word, shift), 2 ** (8 * dtype.itemsize) - 1), dtype)


def _retry_until_swapped(b: Builder, op: ops.Atomic) -> Value:
    """Update the element inside the word that holds it, by compare-and-swap."""
    dtype, shape, word = op.buffer.dtype, op.window.shape, word_type(op.buffer.dtype)
    ones = 2 ** (8 * dtype.itemsize) - 1
    index, shift = _place_in_words(b, op)

    def updated(old: Value) -> Value:
        if op.expected is not None:
            return b.select(b.apply("eq", to_word(b, old), to_word(b, op.expected)), op.value, old)
        return op.value if op.kind == "xchg" else b.apply(op.kind, old, op.value)

    def attempt(waiting: Value, guess: Value) -> list[Value]:
        change = b.apply("xor", b.apply("shr", guess, shift), to_word(b, updated(_extract(b, guess, shift, dtype))))
        new = b.apply("xor", guess, b.apply("shl", b.apply("and", change, ones), shift))
        found = _on_words(b, op, Window(shape, index, mask=waiting), new, guess)
        waiting = b.apply("and", waiting, b.apply("ne", found, guess))
        return [fold(b, "or", waiting), waiting, b.select(waiting, found, guess)]

    inits = [b.broadcast(b.active(op.window), shape), b.full(shape, 0, word)]
    return _extract(b, b.loop_while(b.constant(True, dtypes.BOOL), attempt, inits)[1], shift, dtype)


def unpack_loads(block: Block, views: Mapping[Buffer, Buffer]) -> Block:
    """Read packed operands through `views`, their flat arrays of bytes."""

    def rule(b: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Load) or op.buffer not in views:
            return None
        window, width = op.window, dtypes.bits(op.buffer.dtype)
        shape, per_byte = window.shape, 8 // width
        offset = linearize(window.index, op.buffer.shape)
        if (in_bytes := _whole_bytes(window, offset, per_byte)) is not None:
            spread = (*in_bytes.shape, per_byte)
            packed = b.reshape(b.convert(b.load(views[op.buffer], in_bytes), UINT32), (*in_bytes.shape, 1))
            shifts = b.index(lanes(spread)[-1] * width, (*[1] * len(shape), per_byte), UINT32)
            words = b.reshape(b.apply("shr", packed, shifts), shape)
        else:
            element = b.index(offset, shape)
            byte = b.apply("sar", element, per_byte.bit_length() - 1)
            packed = b.convert(b.load(views[op.buffer], replace(window, index=(Affine.of(byte),))), UINT32)
            shifts = b.apply("mul", b.apply("and", b.convert(element, UINT32), per_byte - 1), width)
            words = b.apply("shr", packed, shifts)
        value = from_word(b, words, op.buffer.dtype)
        return value if op.other is None else b.select(b.active(window), value, op.other)

    return rewrite(block, rule)


def _whole_bytes(window: Window, offset: Affine, per_byte: int) -> Window | None:
    """The bytes under `window`, if each of its rows is a run of whole ones that are active or inactive as one."""
    last = len(window.shape) - 1
    if last < 0 or window.shape[last] < per_byte or window.shape[last].bit_count() != 1:
        return None
    start = offset - lane(last)
    if start.varies_along(last) or any(n % per_byte for n in (start.constant, *(n for _, n in start.terms))):
        return None
    if (window.mask and window.mask.shape[-1:] > (1,)) or any(guard.varies_along(last) for guard in window.guards):
        return None
    shape = (*window.shape[:last], window.shape[last] // per_byte)
    first = Affine(tuple((atom, n // per_byte) for atom, n in start.terms), start.constant // per_byte)
    return replace(window, shape=shape, index=(first + lanes(shape)[last],))
