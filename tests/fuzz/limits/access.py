"""The thresholds of the CPU's vector accesses. `thresholds.py` says how each table is used."""

SIZES = {"backends.cpu.unroll_fields": {"_FEWEST_RECORDS": (2, 4)}}
EAGER = {}
BUDGETS = {"backends.cpu.unroll_fields": {"_MOST_OPS": (8,)}}
