"""The thresholds of the CPU's vector accesses. `thresholds.py` says how each table is used."""

SIZES = {}
EAGER = {}
BUDGETS = {"backends.cpu.unroll_fields": {"_MOST_OPS": (8,)}}
