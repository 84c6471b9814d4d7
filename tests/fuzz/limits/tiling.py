"""The thresholds of the tiler and its policies. `thresholds.py` says how each table is used."""

SIZES = {
    "backends.cuda.tiling": {
        "_KIB": (16, 64),
        "_WARP": (2, 4),
        "_LEAST_PART": (8, 64, 512),
        "_PARTS_IN_A_LAUNCH": (0, 1),
        "_DOT_SIDE": (8, 16),
        "_LEAST_DOT_SIDE": (4, 8),
        "_LOOPED_SIDE": (16, 32),
        "_CHAINED_DEPTHS": ((8, 4),),
        "_ROW": (8, 16),
        "_STREAMING_TILE": (8, 16, 64),
    },
    "tiling.fit_tiles": {"_LEAST_DOT_SIDE": (4, 8), "_USUAL_DEPTH": (8, 16), "_SPILL_OPERANDS_OVER": (1, 3)},
    "tiling.outline_programs": {"_HANDOVER_WORK": (0, 1)},
    "tiling.privatise_atomics": {"_UPDATES_PER_ELEMENT": (0, 1)},
    "tiling.share_reductions": {"_PARTIAL_WORK": (1, 4), "_ROW": (2, 8)},
    "backends.cpu.tiling": {
        "_PROGRAMS": (4, 16, 64),
        "_LEAST_PART": (0, 8, 64),
        "_LARGEST_PRODUCT": (32, 128),
        "_PRODUCT_SIDE": (8, 16),
        "_LEAST_TASK": (1, 16),
        "_TASK_ROW": (2, 8),
    },
    "tiling.dimensions": {"_MOST_ADDED_WORK": (2, 8)},
}
EAGER = {"tiling.join_tiles": {"_ENOUGH_PROGRAMS": (2,)}}
BUDGETS = {
    "backends.cuda.launches": {"_MAX_REPEATS": (1, 3)},
    "backends.cuda.streaming": {"_BYTES_IN_FLIGHT": (64,)},
    "backends.cuda.tiling": {"_MOST_PADDING": (0, 1)},
    "tiling.dimensions": {"_UNKNOWN_TRIPS": (1, 64)},
    "tiling.fit_tiles": {"_MANY_ROOTS": (1, 2), "_LONGEST_CHAIN": (3,), "_PATIENCE": (1, 2), "_MINOR_TILE": (1, 2)},
    "tiling.outline_programs": {"_MOST_ATTEMPTS": (1,), "_MOST_ANALYSED": (0,)},
    "tiling.partials": {"MOST_PARTIAL_BYTES": (64, 512)},
    "tiling.privatise_atomics": {"_MOST_GROUPS": (1, 2), "_ATOMIC_WORK": (0,)},
    "tiling.online_softmax": {"_MOST_HEADROOM": (0,)},
    "tiling.share_reductions": {"_MOST_ROUNDS": (1,)},
    "backends.cpu.tiling": {"_TASKS_PER_THREAD": (1, 16)},
}
