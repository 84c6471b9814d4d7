"""Runs hand-built IR as compiled PTX."""

import pytest
from rig import launcher

from tilax.backends.cuda.lower import lower

assemble = pytest.importorskip("tilax.backends.cuda.assemble").assemble


def run_compiled(kernel, inputs, capability=90):
    """The outputs, and the PTX of each launch."""
    module = lower(kernel, capability)
    binaries = [assemble(function, capability, 4, 2) for function in module.functions]
    return launcher.run(kernel, module, binaries, inputs), [binary.ptx for binary in binaries]
