"""The checker's quick first look: the kernel itself, rewritten to compute whether it may have a fault.

The rewritten kernel is compiled like any other. It sounds its alarm whenever the interpreter in `checker` would report
something, and now and then when it would not. It knows no lines or causes, so after an alarm the interpreter runs.
"""

from tilax.backends.checker.screen.instrument import screen
from tilax.backends.checks import Checks
from tilax.ir import Kernel, ops, traverse

__all__ = ["can_screen", "screen"]

_MOST_OPS = 800  # Past this, compiling takes longer than interpreting is likely to.


def can_screen(kernel: Kernel, checks: Checks) -> bool:
    if kernel.team or checks.nans or checks.recorder or checks.seed is not None:
        return False
    everything = list(traverse.walk(kernel.body))
    copies = sum(isinstance(op, ops.Copy) and op.kind == "async" for op in everything)
    ends = [op.ends for op in everything if isinstance(op, ops.Signal) and op.ends]
    if len(everything) > _MOST_OPS or ends != ["landed"] * copies:
        return False
    unfollowed = (ops.Atomic, ops.Print, ops.HostCall, ops.Assembly, ops.Team)
    return not any(isinstance(op, unfollowed) or (isinstance(op, ops.Load) and op.volatile) for op in everything)
