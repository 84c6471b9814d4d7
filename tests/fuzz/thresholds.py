"""Shrinking the machine, so that small kernels are cut, staged, forwarded and shared as large ones are."""

import contextlib
import importlib
import inspect
import sys
from dataclasses import dataclass, replace
from unittest import mock

from fuzz.limits import access, cpu, dots, passes, scalars_and_copies, tiling, vector_axis

from tilax.backends.cpu.isa import ISAS, Isa
from tilax.backends.cuda.device import Device

# Limits of the hardware, such as alignments and the width of a vector, are in no table.
_PARTS = access, cpu, dots, passes, scalars_and_copies, tiling, vector_axis
# Sizes at which a rewrite starts to pay. A shrunk machine sets nearly all of them low.
SIZES = {module: values for part in _PARTS for module, values in part.SIZES.items()}
# These are set low on every machine, since shrunk tiles are mostly too small for the tensor cores.
EAGER = {module: values for part in _PARTS for module, values in part.EAGER.items()}
# Budgets past which a rewrite gives up or takes another way. A shrunk machine sets a few of them low.
BUDGETS = {module: values for part in _PARTS for module, values in part.BUDGETS.items()}
_KEYWORDS = {"_UPDATES_PER_ELEMENT": "least_updates"}


@dataclass(frozen=True)
class Hardware:
    isa: Isa  # Any, since the interpreter runs the statements.
    threads: int
    device: Device


@contextlib.contextmanager
def hardware_for(rng, *, is_shrunk):
    """Draw some hardware. If it is shrunk, the thresholds are patched to match."""
    isa = rng.choice(list(ISAS.values()))
    isa = isa.extended(frozenset(isa.extensions if rng.randrange(2) else ()))
    device = Device(rng.choice([80, 90, 90]), 132, 227 << 10, 32 << 10)
    with contextlib.ExitStack() as stack:
        for table, share in (EAGER, 1), (SIZES, 0.9 * is_shrunk), (BUDGETS, 0.1 * is_shrunk):
            for module, constants in table.items():
                for name, values in constants.items():
                    if rng.random() < share:
                        _patch(stack, importlib.import_module(f"tilax.{module}"), name, rng.choice(values))
        if is_shrunk:
            isa = replace(isa, registers=rng.choice([8, 16, 32]))
            sizes = rng.choice([1, 4, 4, 16]), rng.choice([3 << 10, 24 << 10, 96 << 10]), rng.choice([64, 256, 256])
            device = Device(device.capability, *sizes)
        yield Hardware(isa, rng.choice([1, 2, 3, 8, 64]), device)


def _patch(stack, home, name, value):
    """Also where the constant was imported by name, or became the default of an argument."""
    original = getattr(home, name)
    others = [] if name.startswith("_") else [m for key, m in sys.modules.items() if key.startswith("tilax.")]
    for module in {home, *(module for module in others if vars(module).get(name) is original)}:
        stack.enter_context(mock.patch.object(module, name, value))
        for function in filter(inspect.isfunction, vars(module).values()):
            if _KEYWORDS.get(name) in (function.__kwdefaults__ or ()):
                stack.enter_context(mock.patch.dict(function.__kwdefaults__, {_KEYWORDS[name]: value}))
