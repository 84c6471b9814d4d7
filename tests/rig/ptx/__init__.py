"""An emulator of PTX for sm_80 to sm_90, on NumPy.

`syntax` parses a module, `decoding` and `instructions` turn each instruction into a function of arrays, and `linking`
forms basic blocks. `scheduler` runs them on a `machine`, which holds many programs (thread blocks) at once: a register
is an array with an element for each thread, and the threads that are at the same block run it together.

What a GPU might punish is a `Fault`: a bad address, a race between the warps of a program, warps at different barriers,
a deadlock. Registers and memory start as NaNs, and an asynchronous copy lands only when it is waited for.

It does not model time, weak memory, proxy fences, races within a warp or between programs, clusters, the error of
approximate functions and of tensor cores' sums, or anything that ptxas does, such as fusing a multiply and an add.
"""

from rig.ptx.errors import Fault, Unsupported
from rig.ptx.linking import Entry, Module
from rig.ptx.memory import Memory
from rig.ptx.scheduler import launch
from rig.ptx.tensor_map import TensorMap

__all__ = ["Entry", "Fault", "Memory", "Module", "TensorMap", "Unsupported", "launch"]
