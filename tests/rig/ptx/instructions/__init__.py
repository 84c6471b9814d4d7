"""The instruction set: a decoder for each opcode, by family. Importing a file registers its decoders."""

from rig.ptx.instructions import (  # noqa: F401
    accesses,
    bits,
    control,
    conversions,
    copies,
    floats,
    integers,
    mbarriers,
    moves,
    tensor_cores,
    warps,
)
