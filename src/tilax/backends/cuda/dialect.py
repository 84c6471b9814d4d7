"""The ops that only a GPU has, and the helpers that this backend's rewrites share.

Each rewrite takes a block and returns one that is nearer to what Triton can say. At the end every op is one
line of Triton, and `convert`, `div` and the shifts have the machine's meaning rather than XLA's.
"""

import math
from dataclasses import dataclass

from tilax.ir import Affine, Buffer, Builder, DType, Op, Shape, Value, broadcast_shapes, dtypes, ops

# Functions of a 32-bit number that are printed as PTX, so that Triton cannot look inside them.
INSTRUCTIONS = {
    "quick_exp2": "ex2.approx.ftz.f32 $0, $1;",  # Without `.ftz`, subnormal results cost three more instructions.
    "round_tf32": "cvt.rna.tf32.f32 $0, $1;",
    "opaque": "mov.b32 $0, $1;",  # The identity, with a register for each lane.
}


class Barrier(Op):
    """Wait until every thread of the program has made its earlier accesses."""

    buffers: tuple[Buffer, ...]  # Those that would race without it.


class Stop(Op):
    """End this program."""

    reason: str


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A row-major view of an operand, from which the copy engine (TMA) moves boxes of one shape."""

    buffer: Buffer
    shape: Shape
    box: Shape

    @property
    def strides(self) -> Shape:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class BoxLoad(Op):
    """The box at `start`, as a matrix. What lies outside the view reads as zero."""

    result: Value
    descriptor: Descriptor
    start: tuple[Affine, ...]


class BoxStore(Op):
    descriptor: Descriptor
    start: tuple[Affine, ...]
    value: Value


def machine_function(b: Builder, function: str, *operands: Value) -> Value:
    """An elementwise function that only this backend has: one of `INSTRUCTIONS`, or "quick_div"."""
    result = Value(broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype)
    return b.fold(ops.Elementwise(result, function, operands))


def padded(shape: Shape) -> Shape:
    """The shape in which Triton holds a tile."""
    return tuple(1 << (n - 1).bit_length() for n in shape)


def fold(b: Builder, combiner: ops.Combiner, x: Value) -> Value:
    """Combine all lanes into a scalar."""
    return b.reshape(b.reduce(combiner, x, range(len(x.shape))), ())


def word_type(dtype: DType) -> DType:
    return dtypes.UINT64 if dtypes.bits(dtype) == 64 else dtypes.UINT32


def to_word(b: Builder, x: Value) -> Value:
    """The bits of `x` in the low end of an unsigned integer. A signed integer's sign fills the rest."""
    if dtypes.is_float(x.dtype):
        x = b.bitcast(x, _pattern_type(x.dtype))
    return b.convert(x, word_type(x.dtype))


def from_word(b: Builder, word: Value, dtype: DType) -> Value:
    if dtypes.is_float(dtype):
        return b.bitcast(b.convert(word, _pattern_type(dtype)), dtype)
    return b.convert(word, dtype)


def _pattern_type(dtype: DType) -> DType:
    width = dtypes.bits(dtype)
    return dtypes.integer(width if width == 4 else max(8, width), signed=False)
