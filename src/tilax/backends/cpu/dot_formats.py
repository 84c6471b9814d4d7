"""How a dot's operands are laid out for the multiply instructions of a processor."""

from dataclasses import dataclass

from tilax.backends.cpu.isa import Isa
from tilax.ir import DType, dtypes

_INT16 = dtypes.integer(16, signed=True)


@dataclass(frozen=True, slots=True)
class DotFormat:
    """Neighbours along k share a word, and `step` of dot.h multiplies and adds up a word in each lane."""

    element: DType
    step: str
    flip: int = 0  # The bits to invert in each word of the right operand.

    @property
    def word(self) -> DType:
        return dtypes.UINT64 if dtypes.bits(self.element) == 64 else dtypes.UINT32

    @property
    def group(self) -> int:
        """Elements in a word."""
        return dtypes.bits(self.word) // dtypes.bits(self.element)

    def lanes(self, isa: Isa) -> int:
        return isa.lanes * 32 // dtypes.bits(self.word)


FLOAT32 = DotFormat(dtypes.FLOAT32, "dot_f32")


def choose(operand: DType, result: DType, isa: Isa) -> DotFormat | None:
    """The densest format that is exact for these types, if the processor has any."""
    width = dtypes.bits(operand)
    if result == dtypes.FLOAT64:
        return DotFormat(dtypes.FLOAT64, "dot_f64")
    if result == dtypes.FLOAT32:
        fits_bfloat16 = operand == dtypes.BFLOAT16 or width <= 8
        if fits_bfloat16 and {"avx512_bf16", "bf16"} & set(isa.features):
            return DotFormat(dtypes.BFLOAT16, "dot_bf16")
        return FLOAT32
    if dtypes.bits(result) == 64:
        return None
    unsigned = operand == dtypes.UINT8
    if width <= 8 and {"avx512_vnni", "avx_vnni"} & set(isa.features):
        return DotFormat(operand if unsigned else dtypes.INT8, "dot_u8_s8" if unsigned else "dot_s8_u8", 0x80808080)
    if width <= 8 and "asimddp" in isa.features:
        return DotFormat(operand if unsigned else dtypes.INT8, "dot_u8" if unsigned else "dot_s8")
    if (width <= 8 or operand == _INT16) and "avx2" in isa.features:
        return DotFormat(_INT16, "dot_s16")
    return DotFormat(result, "dot_i32")


def register_tile(columns: int, lanes: int, isa: Isa) -> tuple[int, int]:
    """The rows and columns of a result to keep in registers, which must also hold a row of the right operand."""
    vectors = min(-(-columns // lanes), isa.registers // 8)
    return (12 if 13 * vectors < isa.registers else 6), vectors * lanes
