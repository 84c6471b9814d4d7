"""From a traced call to the IR.

`kernel.py` builds the grid's loops, `blocks.py` and `staging.py` give each operand its view, and `converter.py` walks
the body with the rules in `rules/`.
"""

from tilax.frontend import rules as _rules  # noqa: F401  (Importing the rules registers them.)
from tilax.frontend.kernel import build_kernel

__all__ = ["build_kernel"]
