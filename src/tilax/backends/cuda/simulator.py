"""Running generated source in Triton's interpreter, on NumPy arrays.

The interpreter is patched into `triton.language` for the length of a call. It lacks libdevice, rounds and multiplies
narrow floats wrongly, and reduces one element at a time, so those parts are supplied here.
"""

import bisect
import contextlib
import ctypes
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tilax.backends.cuda.dialect import INSTRUCTIONS, Descriptor
from tilax.backends.cuda.lower import Module
from tilax.backends.cuda.printer import Function
from tilax.errors import InternalError
from tilax.ir import Buffer, Kernel, Value, dtypes, numerics
from tilax.ir.numerics import Array
from tilax.runtime import cuda_log
from tilax.runtime.turns import take_turns

_NARROW_FLOATS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}


def run(kernel: Kernel, module: Module, inputs: Sequence[Array]) -> list[Array]:
    given = dict(zip(kernel.inputs, inputs, strict=True))
    memory = {buffer: _allocate(buffer, given.get(buffer)) for buffer in (*kernel.operands, module.workspace)}
    slots = [memory[buffer] for buffer in (*kernel.inputs, *kernel.outputs, module.workspace)]
    addresses = {buffer: slots[slot].ctypes.data for buffer, slot in module.slots.items()}
    scope = interpreter._patch_lang(run)
    try:
        pauses: dict[int, Callable[[], None]] = {}  # By thread.
        _patch_builder(scope, slots, lambda: pauses.get(threading.get_ident(), int)())
        entries = [_define(function) for function in module.functions]
        for number, counters in module.steps:
            log = slots[-1][: module.log.buffer.size * 8 if module.log else 0].view(np.uint64)
            log[: cuda_log.FAULT] = 0
            with np.errstate(all="ignore"):
                function = module.functions[number]
                _launch(entries[number], function, addresses, counters, pauses if module.together else None)
            if module.log:
                cuda_log.replay(module.log.sites, log)
    finally:
        scope.restore()
    return [_result(buffer, memory[buffer], given.get(buffer)) for buffer in kernel.outputs]


def _allocate(buffer: Buffer, contents: Array | None) -> Array:
    """Bytes, aligned and laid out as XLA's are. Fresh memory holds rubbish, as it does on a GPU."""
    size = -(-buffer.size * buffer.dtype.itemsize // 8) * 8
    raw = np.full(size + 64, 0x7F if buffer.dtype != dtypes.BOOL else 0, np.uint8)
    memory = raw[-raw.ctypes.data % 64 :][:size]
    if contents is not None:
        flat = np.ascontiguousarray(contents, buffer.dtype).reshape(-1)
        data, width = flat.view(np.uint8), dtypes.bits(buffer.dtype)
        if width in (1, 2, 4):
            data = np.packbits(np.unpackbits(data[:, None], axis=1, count=width, bitorder="little"), bitorder="little")
        memory[: data.size] = data
    return memory


def _result(buffer: Buffer, memory: Array, contents: Array | None) -> Array:
    if dtypes.bits(buffer.dtype) < 8:  # Never written.
        return np.zeros(buffer.shape, buffer.dtype) if contents is None else np.array(contents)
    return memory[: buffer.size * buffer.dtype.itemsize].view(buffer.dtype).reshape(buffer.shape)


class _Exit(Exception):
    """The program ran an `exit` instruction."""


def _launch(
    entry: Callable[..., None],
    function: Function,
    addresses: dict[Buffer, int],
    steps: Sequence[int],
    pauses: dict[int, Callable[[], None]] | None,
) -> None:
    """With `pauses`, the programs take turns, and change at each atomic."""
    counters = iter(steps)
    arguments = []
    for parameter, spelling in zip(function.parameters, function.signature, strict=True):
        if isinstance(parameter, Value):
            arguments.append(tl.full((), next(counters), tl.int64))
        elif isinstance(parameter, Buffer):
            arguments.append(_pointer(addresses[parameter], spelling))
        else:
            element = spelling.removeprefix("tensordesc<").partition("[")[0]
            arguments.append(_descriptor(_pointer(addresses[parameter.buffer], f"*{element}"), parameter))
    interpreter.interpreter_builder.set_grid_dim(function.programs, 1, 1)

    def run_program(program: int, pause: Callable[[], None] | None = None) -> None:
        if pauses is not None and pause:
            pauses[threading.get_ident()] = pause
        interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
        with contextlib.suppress(_Exit):
            entry(*arguments)

    if pauses is not None:
        take_turns(function.programs, run_program)
    else:
        for program in range(function.programs):
            run_program(program)


def _pointer(address: int, spelling: str) -> Any:
    kind = tl.str_to_ty(spelling, None)
    return tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)


def _descriptor(base: Any, descriptor: Descriptor) -> Any:
    strides = [tl.full((), stride, tl.int64) for stride in descriptor.strides[:-1]]
    shape = [tl.full((), n, tl.int32) for n in descriptor.shape]
    return tl.make_tensor_descriptor(base, shape, [*strides, tl.constexpr(1)], list(map(tl.constexpr, descriptor.box)))


def _define(function: Function) -> Callable[..., None]:
    supplied = {"reduce": _reduce, "associative_scan": _scan, "inline_asm_elementwise": _assembly, "range": _range}
    names: dict[str, Any] = {
        "triton": SimpleNamespace(jit=lambda f=None, **_: f or (lambda g: g)),
        "tl": SimpleNamespace(**vars(tl) | supplied),
        "libdevice": _Libdevice(),
        "range": _range,
    }
    exec(compile(function.source, f"<{function.name}>", "exec"), names)
    entry: Callable[..., None] = names[function.name]
    return entry


def _assembly(text: str, constraints: str, operands: Sequence[Any], *_: object) -> Any:
    """The PTX that the printer writes. Rounding to TF32 is the identity here, since dots keep all their bits."""
    if "exit;" in text:
        raise _Exit
    if text.startswith("add."):
        return operands[0] + operands[1]
    return tl.exp2(operands[0]) if text == INSTRUCTIONS["quick_exp2"] else operands[0]


def _tensor(data: Array, dtype: Any, *, scalar: bool = False) -> Any:
    kind = dtype if scalar else tl.block_type(dtype, list(data.shape))
    return tl.tensor(interpreter.TensorHandle(np.ascontiguousarray(data), dtype), kind)


def _range(*bounds: Any, num_stages: int = 1) -> Iterator[Any]:
    dtype = next((bound.dtype for bound in bounds if isinstance(bound, tl.tensor)), tl.int32)
    for n in range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds)):
        yield tl.full((), n, dtype)


def _reduce(x: Any, axis: int, combine: Callable[[Any, Any], Any], keep_dims: bool) -> Any:
    while x.handle.data.shape[axis] > 1:
        x = combine(*(_tensor(half, x.dtype) for half in np.split(x.handle.data, 2, axis)))
    return x


def _scan(x: Any, axis: int, combine: Callable[[Any, Any], Any], reverse: bool) -> Any:
    data = np.array(x.handle.data)
    line = np.moveaxis(data, axis, 0)[:: -1 if reverse else 1]
    for step in (1 << n for n in range(len(line).bit_length() - 1)):
        earlier = _tensor(np.roll(line, step, 0), x.dtype)
        line[step:] = combine(earlier, _tensor(line, x.dtype)).handle.data[step:]
    return _tensor(data, x.dtype)


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = {"rint": "round_even", "popc": "popcount", "fmod": "rem"}.get(name, name)

        def call(*operands: Any) -> Any:
            dtype = tl.int32 if name in ("popc", "clz") else operands[0].dtype
            data = numerics.evaluate(function, [x.handle.data for x in operands], interpreter._get_np_dtype(dtype))
            return _tensor(data, dtype, scalar=not any(x.type.is_block() for x in operands))

        return call


def _numbers(handle: Any) -> Array:
    """The elements in a NumPy type that has their values, rather than their bits."""
    dtype = handle.dtype.scalar
    data: Array = handle.data.view(_NARROW_FLOATS.get(dtype.name) or interpreter._get_np_dtype(dtype))
    return data


def _cast(source: Any, kind: Any, rounding: object = None) -> Any:
    held = interpreter._get_np_dtype(kind.scalar)
    data = _numbers(source).astype(_NARROW_FLOATS.get(kind.scalar.name, held))
    return interpreter.TensorHandle(data.view(held), kind.scalar)


def _dot(lhs: Any, rhs: Any, acc: Any, *_: object) -> Any:
    x, y = (_numbers(operand).astype(acc.data.dtype) for operand in (lhs, rhs))
    # Not `@`: on a busy machine, waking BLAS's threads takes far longer than so small a product.
    return interpreter.TensorHandle(np.einsum("...mk,...kn->...mn", x, y) + acc.data, acc.dtype.scalar)


def _patch_builder(scope: Any, memory: Sequence[Array], pause: Callable[[], object]) -> None:
    builder = interpreter.interpreter_builder
    regions = sorted((array.ctypes.data, array.ctypes.data + array.size) for array in memory)

    def checked(access: Callable[..., Any], pointers_at: int, mask_at: int) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            active = arguments[pointers_at].data[arguments[mask_at].data]
            if active.size:
                start, end = regions[bisect.bisect(regions, int(active.min()), key=lambda region: region[0]) - 1]
                if not start <= int(active.min()) <= int(active.max()) < end:
                    raise InternalError("generated Triton code left the memory of its buffers")
            return access(*arguments, **keywords)

        return call

    def atomic(kind: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        pause()
        if value.dtype.scalar.primitive_bitwidth != 16:
            return wide_atomic(kind, pointers, value, mask, *order)
        old = np.zeros(pointers.data.shape, _numbers(value).dtype)
        for at in zip(*np.nonzero(mask.data), strict=True):
            cell = np.ctypeslib.as_array((ctypes.c_uint16 * 1).from_address(int(pointers.data[at]))).view(old.dtype)
            old[at] = cell[0]
            cell += _numbers(value)[at]
        return interpreter.TensorHandle(old.view(value.data.dtype), value.dtype.scalar)

    def binary(*arguments: Any) -> Any:
        """A comparison's result is labelled with the type of its operands, unless mended."""
        result = unlabelled_binary(*arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    wide_atomic, unlabelled_binary = builder.create_atomic_rmw, builder.binary_op
    replacements = {
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
        "binary_op": binary,
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
        "create_masked_load": checked(builder.create_masked_load, 0, 1),
        "create_masked_store": checked(builder.create_masked_store, 0, 2),
        "create_atomic_rmw": checked(atomic, 1, 3),
    }
    for name, replacement in replacements.items():
        scope.set_attr(builder, name, replacement)
