"""The thresholds of the CPU's choice of a vector axis. `thresholds.py` says how each table is used."""

SIZES = {
    "backends.cpu.join_programs": {"_FEWEST": (2,), "_LEAST_GAIN": (0, 0, 1.4), "_ENOUGH_PROGRAMS": (1, 32)},
    "backends.cpu.layouts": {
        "_SHORTEST": (2, 2, 8),
        "_LEAST_GAIN": (0, 0, 1.25),
        "_LEAST_SAVING": (-(2**40), -(2**40), 0),
    },
    "backends.cpu.assign_layouts": {"_TILE_LANES": (16, 2048), "_LEAST_CHUNK": (4, 64)},
    "backends.cpu.stage_columns": {"_SHORTEST": (2,), "_STAGED_LANES": (1, 64), "_STEPS": (2, 4)},
    "backends.cpu.stage_fields": {"_FEWEST_ROWS": (2,), "_FEWEST_FIELDS": (2, 5)},
    "backends.cpu.lower_records": {"_FEWEST_RECORDS": (2,)},
    "tiling.batch_iterations": {"_WORTH_SKIPPING": (0, 2**30)},
}
EAGER = {}
BUDGETS = {"backends.cpu.join_programs": {"_LONGEST_BODY": (8,)}}
