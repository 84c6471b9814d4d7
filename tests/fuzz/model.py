"""What a kernel means, with no compiler: Refs are tables of addresses, and the grid and control flow are Python's.

Values are computed by `jax.numpy` and `jax.lax`, run eagerly, or by NumPy, which is quicker. Nothing here uses Tilax.
"""

import functools
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np

_OUTSIDE = -1  # Any negative address is. It reads as zero.


@dataclass
class Slice:
    start: int
    size: int
    stride: int = 1


class Ref:
    def __init__(self, memory, addresses=None, wrap=np.asarray):
        """`addresses` holds the place of each element in `memory`, whose own shape serves without it."""
        self.memory, self.wrap = memory.reshape(-1), wrap
        self.addresses = np.arange(memory.size).reshape(memory.shape) if addresses is None else np.asarray(addresses)

    @property
    def at(self):
        return _Indexer(self)

    def view(self, addresses):
        return Ref(self.memory, addresses, self.wrap)

    def reshape(self, shape):
        return self.view(self.addresses.reshape(shape))

    def transpose(self, order):
        return self.view(self.addresses.transpose(order))

    def bitcast(self, dtype):
        """To a type that is no wider. The parts of an element go to consecutive rows."""
        parts, addresses = self.memory.itemsize // np.dtype(dtype).itemsize, self.addresses
        if parts > 1:
            addresses = addresses[..., None, :] * parts + np.arange(parts)[:, None]
            addresses = addresses.reshape(*addresses.shape[:-3], -1, addresses.shape[-1])
        return Ref(self.memory.view(dtype), addresses, self.wrap)

    def read(self, mask=True, other=0):
        other = np.asarray(other).astype(self.memory.dtype)
        held = np.where(self.addresses < 0, np.zeros_like(other), self.memory[np.maximum(self.addresses, 0)])
        return self.wrap(np.where(np.broadcast_to(mask, self.addresses.shape), held, other))

    def write(self, value, mask=True, combine=None):
        value, active, old = np.asarray(value), np.broadcast_to(mask, self.addresses.shape), self.read(mask)
        assert (self.addresses[active] >= 0).all(), "the kernel writes out of range"
        assert (value.shape, value.dtype) == (self.addresses.shape, self.memory.dtype)
        if combine:
            combine.at(self.memory, self.addresses[active], value[active])
        else:
            self.memory[self.addresses[active]] = value[active]
        return old

    def __getitem__(self, index):
        return self.at[index].read()

    def __setitem__(self, index, value):
        self.at[index].write(value)


@dataclass
class _Indexer:
    ref: Ref

    def __getitem__(self, index):
        addresses, plain = self.ref.addresses, []
        for axis, entry in enumerate(index if isinstance(index, tuple) else (index,)):
            if isinstance(entry, Slice):
                places = int(entry.start) + entry.stride * np.arange(entry.size)
                inside = np.expand_dims(
                    (places >= 0) & (places < addresses.shape[axis]), tuple(range(1, addresses.ndim - axis))
                )
                addresses = np.where(inside, addresses.take(places, axis, mode="clip"), _OUTSIDE)
                plain.append(slice(None))
            elif entry is ... or isinstance(entry, slice):
                plain.append(entry)
            else:
                size, places = addresses.shape[axis], np.asarray(entry)
                inside = (places < size) & (places.astype(object) >= -size)
                places = np.where(inside, places, 0).astype(np.int64) % size
                beyond = np.full_like(addresses.take([0], axis), _OUTSIDE)
                addresses = np.concatenate([addresses, beyond], axis)
                plain.append(np.where(inside, places, size))
        return self.ref.view(addresses[tuple(plain)])


@dataclass
class Element:
    size: int
    padding: tuple = (0, 0)


@dataclass
class BlockSpec:
    shape: tuple
    index_map: object


class _Blocks:
    """An operand's current block. It is filled when its index changes, with zeros beyond the array."""

    def __init__(self, array, spec):
        self.array, self.spec, self.index = array, spec, None

    def enter(self, *arguments):
        index = [int(x) for x in self.spec.index_map(*arguments)]
        if index != self.index:
            self.index, shape, self.inside, self.window = index, [], [], []
            for entry, position, extent in zip(self.spec.shape, index, self.array.shape, strict=True):
                size = entry.size if isinstance(entry, Element) else entry or 1
                start = position - entry.padding[0] if isinstance(entry, Element) else position * size
                low = max(start, 0)
                high = max(low, min(start + size, extent))
                shape.append(size)
                self.window.append(slice(low, high))
                self.inside.append(slice(low - start, high - start))
            self.block = np.zeros(shape, self.array.dtype)
            self.block[*self.inside] = self.array[*self.window]
        return self.block.squeeze(tuple(axis for axis, entry in enumerate(self.spec.shape) if entry is None))

    def write_back(self):
        self.array[*self.window] = self.block[*self.inside]


class _Pallas:
    """Stands for the core module and for the TPU dialect."""

    BlockSpec, Element, ds = BlockSpec, Element, Slice
    PrefetchScalarGridSpec = CompilerParams = SimpleNamespace
    SemaphoreType = SimpleNamespace(DMA=np.zeros)
    VMEM = staticmethod(np.zeros)

    def __init__(self, wrap):
        self._wrap, self._point = wrap, ()
        combiners = {"add": np.add, "max": np.maximum, "min": np.minimum, "xchg": None}
        for name, combine in (combiners | {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}).items():
            setattr(self, f"atomic_{name}", functools.partial(self.swap, combine=combine))

    def pallas_call(self, kernel, out_shape, *, grid_spec, input_output_aliases, compiler_params):
        def call(*operands):
            arrays, first = [np.array(x) for x in operands], grid_spec.num_scalar_prefetch
            outputs = [np.full(x.shape, 3, x.dtype) for x in out_shape]
            for source, target in input_output_aliases.items():
                outputs[target] = arrays[source]
            tables = [self._ref(x) for x in arrays[:first]]
            scratch = [self._ref(x(()) if callable(x) else x.copy()) for x in grid_spec.scratch_shapes]
            self._walk(kernel, grid_spec, arrays[first:], outputs, tables, scratch)
            return outputs

        return call

    def emit_pipeline(self, body, **specs):
        def run(source, target):
            array = np.array(target.read())
            self._walk(body, SimpleNamespace(**specs), [np.array(source.read())], [array])
            target.write(array)

        return run

    def _walk(self, body, specs, inputs, outputs, tables=(), scratch=()):
        read, written = list(map(_Blocks, inputs, specs.in_specs)), list(map(_Blocks, outputs, specs.out_specs))
        outer = self._point
        for point in itertools.product(*(np.arange(int(n), dtype=np.int32) for n in specs.grid)):
            self._point = point
            body(*tables, *(self._ref(x.enter(*point, *tables)) for x in read + written), *scratch)
            for blocks in written:
                blocks.write_back()
        self._point = outer

    def _ref(self, array):
        return Ref(array, wrap=self._wrap)

    def program_id(self, axis):
        return self._wrap(self._point[axis])

    def when(self, condition):
        return lambda body: body() if condition else None

    def run_scoped(self, body, scratch):
        return body(self._ref(scratch))

    def load(self, ref, index, mask=True, other=0):
        return ref.at[index].read(mask, other)

    def swap(self, ref, index, value, mask=True, combine=None):
        return ref.at[index].write(value, mask, combine)

    store = swap

    def sync_copy(self, source, target):
        target.write(source.read())

    def async_copy(self, source, target, semaphore):
        return SimpleNamespace(wait=lambda: self.sync_copy(source, target))

    def make_async_copy(self, source, target, semaphore):
        return SimpleNamespace(start=lambda: self.sync_copy(source, target), wait=lambda: None)


class _Control:
    """`lax`, with control flow that runs on the spot."""

    def __init__(self, values, wrap):
        self._values, self._wrap = values, wrap

    def __getattr__(self, name):
        return getattr(self._values, name)

    def fori_loop(self, lower, upper, body, carry, unroll=None):
        for counter in np.arange(int(lower), int(upper), dtype=np.int32):
            carry = body(self._wrap(counter), carry)
        return carry

    def while_loop(self, condition, body, carry):
        while condition(carry):
            carry = body(carry)
        return carry

    def cond(self, condition, then, otherwise):
        return then() if condition else otherwise()

    def switch(self, index, branches):
        return branches[min(max(int(index), 0), len(branches) - 1)]()

    def scan(self, body, carry, rows, reverse):
        stacked = [None] * len(rows)
        for n in range(len(rows))[:: -1 if reverse else 1]:
            carry, stacked[n] = body(carry, rows[n])
        return carry, self._wrap(np.stack(stacked))


def _window(x, starts, shape):
    starts = [min(int(start), extent - n) for start, extent, n in zip(starts, x.shape, shape, strict=True)]
    return tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))


def _updated(x, update, starts):
    x = np.array(x)
    x[_window(x, starts, update.shape)] = update
    return x


def _einsum(spec, *operands, preferred_element_type, precision=None):
    wide = np.float64 if np.dtype(preferred_element_type).kind == "f" else np.int64
    return np.einsum(spec, *(x.astype(wide) for x in operands)).astype(preferred_element_type)


def _vmap(call, in_axes):
    def batched(*operands):
        size = next(len(x) for x, axis in zip(operands, in_axes, strict=True) if axis == 0)
        calls = [[x if axis is None else x[n] for x, axis in zip(operands, in_axes, strict=True)] for n in range(size)]
        return [np.stack(parts) for parts in zip(*itertools.starmap(call, calls), strict=True)]

    return batched


_NUMPY = SimpleNamespace(**vars(np) | {"einsum": _einsum})
_NUMPY_LAX = SimpleNamespace(
    broadcasted_iota=lambda dtype, shape, axis: np.indices(shape, dtype)[axis],
    cummax=lambda x, axis, reverse: (
        np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis) if reverse else np.maximum.accumulate(x, axis)
    ),
    div=lambda x, y: (x - np.fmod(x, y)) // y,
    rem=np.fmod,
    dynamic_slice=lambda x, starts, shape: x[_window(x, starts, shape)],
    dynamic_update_slice=_updated,
)


def modules(*, with_jax):
    """What a kernel's imports stand for."""
    jnp, lax = (jax.numpy, jax.lax) if with_jax else (_NUMPY, _NUMPY_LAX)
    pallas = _Pallas(jnp.asarray)
    return {
        "jax": SimpleNamespace(vmap=_vmap, ShapeDtypeStruct=jax.ShapeDtypeStruct),
        "jnp": jnp,
        "lax": _Control(lax, jnp.asarray),
        "pl": pallas,
        "pltpu": pallas,
    }
