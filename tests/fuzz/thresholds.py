"""Shrinking the machine, so that small kernels are cut, staged, forwarded and shared as large ones are."""

import contextlib
import importlib
import inspect
import sys
from dataclasses import dataclass, replace
from unittest import mock

from tilax.backends.cpu.isa import ISAS, Isa
from tilax.backends.cuda.device import Device

# Limits of the hardware, such as alignments and the width of a vector, are in no table.

# Sizes at which a rewrite starts to pay. A shrunk machine sets nearly all of them low.
SIZES = {
    "autodiff.backward.first_touch": {"_CLEARING_PROGRAMS": (2, 64), "_MOST_COMPARED": (1, 16)},
    "autodiff.backward.kernels": {"_ENOUGH_PROGRAMS": (1, 4), "_SMALL_SHARE": (1, 4), "_MOST_ADDED_WORK": (1, 4)},
    "autodiff.backward.reversal": {"_LEAST_SLOTS": (2, 16), "_TAPE_BYTES": (16, 1024), "_OPEN_TAPE_BYTES": (16, 1024)},
    "passes.forward_copies": {"_LEAST_PIECE": (1, 4)},
    "passes.forward_rows": {"_SHORTEST_ROW": (1, 4)},
    "tiling.privatise_atomics": {"_UPDATES_PER_ELEMENT": (0, 1)},
    "tiling.share_reductions": {"LEAST_PART": (0, 8, 64), "_PARTIAL_WORK": (1, 4), "_ROW": (2, 8)},
    "tiling.outline_programs": {"_HANDOVER_WORK": (0, 1)},
    "tiling.split_dimensions": {"_LEAST_TASK": (1, 16), "_TASK_ROW": (2, 8), "_MOST_ADDED_WORK": (2, 8)},
    "tiling.fit_tiles": {"_LEAST_DOT_SIDE": (4, 8), "_USUAL_DEPTH": (8, 16), "_SPILL_OPERANDS_OVER": (1, 3)},
    "backends.cpu": {"_PROGRAMS": (4, 16, 64)},
    "backends.cpu.fuse": {"_STRIP_BYTES": (1, 200, 2000)},
    "backends.cpu.lower_dot": {"_PACKED_BYTES": (4 << 10, 8 << 10), "_DEEPEST_WORDS": (16, 32), "_LONG_ROW": (8, 32)},
    "backends.cpu.lower_transpose": {"_NARROWEST": (2, 8)},
    "backends.cpu.dot_operands": {"_CONFLICTING_BYTES": (4, 32)},
    "backends.cpu.prefetch": {"_UNCACHED_BYTES": (1,), "_AHEAD_BYTES": (128, 4096)},
    "backends.cuda.dots": {"_SMALL": (0, 64, 512)},
    "backends.cuda.repacking": {"_TILE_BYTES": (256, 1024), "_TILE_ROW": (8, 16)},
    "backends.cuda.repeats": {"_LEAST_LANES": (0, 16)},
    "backends.cuda.scratch": {"_ZEROED_AT_ONCE": (16, 64)},
    "backends.cuda.tiling": {
        "_KIB": (16, 64),
        "_WARP": (2, 4),
        "_DOT_SIDE": (8, 16),
        "_LEAST_DOT_SIDE": (4, 8),
        "_LOOPED_SIDE": (16, 32),
        "_CHAINED_DEPTHS": ((8, 4),),
        "_ROW": (8, 16),
        "_STREAMING_TILE": (8, 16, 64),
    },
}

# These are set low on every machine, since shrunk tiles are mostly too small for the tensor cores.
EAGER = {"backends.cuda.repacking": {"_LEAST_READS": (0, 0, 0, 1), "_LEAST_LOADED": (0,)}}

# Budgets past which a rewrite gives up or takes another way. A shrunk machine sets a few of them low.
BUDGETS = {
    "analysis.coverage": {"_BOXES_KEPT": (1, 2), "_VISITS": (4, 16), "_CASES": (1,)},
    "analysis.simulation": {"_STEPS": (8,), "_ELEMENTS": (16,)},
    "analysis.dependence": {"_PAIRED": (1, 2), "_ENUMERATED": (0, 2)},
    "tiling.dimensions": {"_UNKNOWN_TRIPS": (1, 64)},
    "tiling.reductions": {"_MOST_HEADROOM": (0,)},
    "analysis.facts": {"_DEPTH": (1, 2), "_TERMS": (1, 2)},
    "analysis.inequalities": {"_STEPS": (2, 8), "_BOUNDS_KEPT": (1, 2)},
    "analysis.points": {"_POINTS": (2, 8), "_ELEMENTS": (16,), "_BUDGET": (64,), "_DEPTH": (2,)},
    "passes.confine_tiles": {"_REMADE": (0, 1)},
    "passes.find_parallel_loops": {"_ENOUGH_PROGRAMS": (1, 4)},
    "tiling.fit_tiles": {"_MANY_STAGES": (1, 2), "_LONGEST_CHAIN": (3,), "_PATIENCE": (1, 2), "_MINOR_TILE": (1, 2)},
    "passes.forward_copies": {"_MOST_CHOICES": (1, 2)},
    "passes.forward_rows": {"_DEEPEST": (2,)},
    "passes.forward_slots": {"_MOST_SLOTS": (2,), "_MOST_PIECES": (2,), "_DEEPEST": (3,)},
    "tiling.outline_programs": {"_MOST_ATTEMPTS": (1,)},
    "tiling.partials": {"MOST_PARTIAL_BYTES": (64, 512)},
    "passes.peel_loops": {"_CANDIDATES": (1,)},
    "passes.pipeline": {"_ROUNDS": (1,)},
    "passes.precompute_state": {"_LARGEST_TILE": (2, 16), "_MOST_SAVED": (8,)},
    "tiling.privatise_atomics": {"_MOST_GROUPS": (1, 2), "_ATOMIC_WORK": (0,)},
    "passes.promote_memory": {"_WINDOWS": (1, 2)},
    "tiling.share_reductions": {"_MOST_ROUNDS": (1,)},
    "passes.simplify": {"_ROUNDS": (1,), "_WINDOWS_KEPT": (1, 2)},
    "tiling.split_dimensions": {"_TASKS_PER_THREAD": (1, 16)},
    "passes.split_loops": {"_CUTS": (1,), "_GROWTH": (20,), "_DEPTH": (1,)},
    "backends.cpu.c_program": {"_LONG_KERNEL": (0,)},
    "backends.cpu.fuse": {"_MOST_PASSED": (1,), "_MOST_JOINED": (2,), "_LONGEST_NEST": (6,)},
    "backends.cpu.lower_dot": {
        "_THIN": (0, 4),
        "_FEW": (16,),
        "_SWEPT_ROWS": (3,),
        "_STREAMED_WORDS": (16,),
        "_STREAMED_ROWS": (0, 32),
    },
    "backends.cpu.placement": {"_CHEAP": (0, 100), "_DEEPEST": (1, 3)},
    "backends.cuda.barriers": {"_MOST_PENDING": (1,)},
    "backends.cuda.descriptors": {"_MOST_DESCRIPTORS": (1,), "_LONGEST_SIDE": (16,)},
    "backends.cuda.launches": {"_MAX_REPEATS": (1, 3)},
    "backends.cuda.lower": {"_RESIDENT_PROGRAMS": (1, 3), "_SCRATCH_BUDGET": (256,)},
    "backends.cuda.streaming": {"_BYTES_IN_FLIGHT": (64,)},
    "backends.cuda.tiling": {"_MOST_PADDING": (0, 1)},
    "backends.cuda.outlining": {"MANY_ACCESSES": (2, 8)},
}
_KEYWORDS = {"LEAST_PART": "least_part", "_UPDATES_PER_ELEMENT": "least_updates"}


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
