"""The thresholds of the analyses, the passes and the GPU's code. `thresholds.py` says how each table is used."""

SIZES = {
    "autodiff.backward.first_touch": {"_CLEARING_PROGRAMS": (2, 64), "_MOST_COMPARED": (1, 16)},
    "autodiff.backward.kernels": {"_ENOUGH_PROGRAMS": (1, 4), "_SMALL_SHARE": (1, 4), "_MOST_ADDED_WORK": (1, 4)},
    "autodiff.backward.reversal": {"_LEAST_SLOTS": (2, 16), "_TAPE_BYTES": (16, 1024), "_OPEN_TAPE_BYTES": (16, 1024)},
    "backends.cuda.dots": {"_SMALL": (0, 64, 512)},
    "backends.cuda.repacking": {"_TILE_BYTES": (256, 1024), "_TILE_ROW": (8, 16)},
    "backends.cuda.repeats": {"_LEAST_LANES": (0, 16)},
    "backends.cuda.scratch": {"_ZEROED_AT_ONCE": (16, 64)},
    "passes.forward_rows": {"_SHORTEST_ROW": (1, 4)},
}
EAGER = {"backends.cuda.repacking": {"_LEAST_READS": (0, 0, 0, 1), "_LEAST_LOADED": (0,)}}
BUDGETS = {
    "analysis.coverage": {"_BOXES_KEPT": (1, 2), "_VISITS": (4, 16), "_CASES": (1,)},
    "analysis.dependence": {"_PAIRED": (1, 2), "_ENUMERATED": (0, 2)},
    "analysis.points": {"_POINTS": (2, 8), "_ELEMENTS": (16,), "_BUDGET": (64,), "_DEPTH": (2,)},
    "analysis.rematerialise": {"_DEEPEST": (2,)},
    "analysis.simulation": {"_STEPS": (8,), "_ELEMENTS": (16,)},
    "backends.cuda.barriers": {"_MOST_PENDING": (1,)},
    "backends.cuda.descriptors": {"_MOST_DESCRIPTORS": (1,), "_LONGEST_SIDE": (16,)},
    "backends.cuda.lower": {"_RESIDENT_PROGRAMS": (1, 3), "_SCRATCH_BUDGET": (256,)},
    "backends.cuda.outlining": {"MANY_ACCESSES": (2, 8)},
    "passes.confine_tiles": {"_REMADE": (0, 1)},
    "passes.find_parallel_loops": {"_ENOUGH_PROGRAMS": (1, 4)},
    "passes.peel_loops": {"_CANDIDATES": (1,)},
    "passes.pipeline": {"_ROUNDS": (1,)},
    "passes.promote_memory": {"_WINDOWS": (1, 2)},
    "passes.split_loops": {"_CUTS": (1,), "_GROWTH": (20,), "_LONG_LOOP": (0,), "_DEPTH": (1,)},
    "passes.threads.forward_feeds": {"_MOST_COMPARED": (1,)},
    "passes.threads.members": {"_MOST_PAIRS": (1,)},
    "passes.threads.rehearsal": {"_MOST_OPS": (100,)},
    "passes.threads.reroll_members": {"_DEEPEST": (2,)},
}
