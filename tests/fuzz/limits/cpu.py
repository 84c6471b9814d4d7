"""The thresholds of the CPU's code generator. `thresholds.py` says how each table is used."""

SIZES = {
    "backends.cpu.defer_zeroing": {"_LEAST_SLOTS": (1, 2), "_LEAST_SLOT_BYTES": (1,)},
    "backends.cpu.dot_operands": {"_CONFLICTING_BYTES": (4, 32), "_COMPACT_BYTES": (0, 512)},
    "backends.cpu.fuse": {"_STRIP_BYTES": (1, 200, 2000)},
    "backends.cpu.lower_dot": {"_PACKED_BYTES": (4096, 8192), "_DEEPEST_WORDS": (16, 32), "_LONG_ROW": (8, 32)},
    "backends.cpu.lower_transpose": {"_NARROWEST": (2, 8)},
    "backends.cpu.c_nest": {"_LONG_FOLD": (2, 20)},
    "backends.cpu.placement": {"_MAIN_SHARE": (1, 2), "_EDGE_LANES": (0,)},
    "backends.cpu.regimes": {"_LONG_STRETCH": (2, 8)},
    "backends.cpu.rows": {"_LEAST_GATHERED": (2,)},
    "backends.cpu.scope": {"_LEAST_SWAPPED": (1,)},
    "backends.cpu.look_ahead": {"_LEAST_JUMP_BYTES": (1,)},
    "backends.cpu.unroll": {"_LEAST_TERMS": (2,)},
    "backends.cpu.strides": {"SHORTEST_RUN": (2, 4)},
    "backends.cpu.prefetch": {"_UNCACHED_BYTES": (1,), "AHEAD_BYTES": (128, 4096)},
}
EAGER = {}
BUDGETS = {
    "backends.cpu.c_program": {"_LONG_KERNEL": (0,), "_WORTH_A_CALL": (0,)},
    "backends.cpu.fuse": {"_MOST_PASSED": (1,), "_MOST_JOINED": (2,), "_LONGEST_NEST": (6,)},
    "backends.cpu.lower_dot": {
        "_THIN": (0, 4),
        "_FEW": (0, 16),
        "_INNER_ROWS": (0, 32),
        "_DEPTH_PER_ROW": (0,),
        "_SWEPT_ROWS": (3,),
        "_STREAMED_WORDS": (16,),
        "_STREAMED_ROWS": (0, 32),
    },
    "backends.cpu.placement": {"_CHEAP": (0, 100), "_DEEPEST": (1, 3)},
}
