"""The thresholds of the CPU's thin dots and transposed loops. `thresholds.py` says how each table is used."""

SIZES = {
    "backends.cpu.c_thin_dot": {"_LEFT_BYTES": (1, 1024), "_CHEAP_OPS": (0, 2), "_UNCACHED_BYTES": (0,)},
    "backends.cpu.c_dot": {"_UNCACHED_BYTES": (0,)},
    "backends.cpu.lower_thin_dot": {"_TALLEST": (4, 8), "_BAND": (3, 8)},
}
EAGER = {
    "backends.cpu.transpose_loops": {"_FEWEST_ROWS": (1,), "_ROW_MULTIPLE": (1,), "_FEWEST_TRIPS": (1,)},
}
BUDGETS = {
    "backends.cpu.lower_thin_dot": {"_MOST_REPEATED_OPS": (1,)},
    "backends.cpu.transpose_loops": {"_MOST_ROWS": (16,), "_MOST_COLUMNS": (16,)},
}
