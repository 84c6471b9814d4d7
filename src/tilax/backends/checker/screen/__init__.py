"""The checker's quick first look: the kernel itself, rewritten to compute whether it may have a fault.

The rewritten kernel is compiled like any other. It sounds its alarm whenever the interpreter in `checker` would report
something, and now and then when it would not. It knows no lines or causes, so after an alarm the interpreter runs.
"""

from tilax.backends.checker.screen.rewriter import screen
from tilax.backends.checks import Checks
from tilax.ir import Kernel, ops, traverse

__all__ = ["can_screen", "screen"]

_MOST_OPS = 800  # Past this, compiling takes longer than interpreting is likely to.


def can_screen(kernel: Kernel, checks: Checks) -> bool:
    if kernel.team or checks.nans or checks.recorder or checks.seed is not None:
        return False
    everything = list(traverse.walk(kernel.body))
    notes = [op.kind for op in everything if isinstance(op, ops.Note)]
    if len(everything) > _MOST_OPS or "sent" in notes or notes.count("copy") != notes.count("landed"):
        return False
    unfollowed = (ops.Atomic, ops.Print, ops.HostCall, ops.Assembly)
    return not any(isinstance(op, unfollowed) or ops.synchronises(op) for op in everything)
