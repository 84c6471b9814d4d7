"""The thresholds of the integer prover and the passes on copies. `thresholds.py` says how each table is used."""

SIZES = {"passes.forward_copies": {"_LEAST_CHUNK": (1, 4)}}
EAGER = {"passes.reroll_loops": {"_LONG_KERNEL": (0, 0, 1500), "_LEAST_SAVED": (0, 16), "_LEAST_TRIPS": (2, 3, 4)}}
BUDGETS = {
    "analysis.facts": {"_DEPTH": (1, 2), "_TERMS": (1, 2)},
    "analysis.inequalities": {"_STEPS": (2, 8), "_BOUNDS_KEPT": (1, 2)},
    "passes.forward_copies": {"_MOST_CHOICES": (1, 2)},
    "passes.forward_slots": {"_MOST_SLOTS": (2,), "_MOST_CHUNKS": (2,)},
    "passes.precompute_state": {"_LARGEST_TILE": (2, 16), "_MOST_SAVED": (8,)},
    "passes.reroll_loops": {"_PERIODS_TRIED": (1, 2), "_LARGEST_NUMBER": (4,)},
    "passes.simplify": {"_ROUNDS": (1,), "_WINDOWS_KEPT": (1, 2)},
}
