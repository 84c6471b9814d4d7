"""The errors after which `fuse` tries again, with less fused."""

from tilax import _jax
from tilax.errors import SpecError, TilaxError, UnsupportedError, caller_location


class Refusal(TilaxError):
    """An op that cannot run block by block. `eqn` is that op, if one is to blame."""

    def __init__(self, eqn: _jax.Eqn | None, cause: str, fix: str = "") -> None:
        name = eqn.params.get("name", eqn.primitive.name) if eqn else "This function"
        loc = (eqn and _jax.equation_location(eqn, None)) or caller_location()
        fix = fix or "Apply it outside the kernel, as `fuse` does by itself, or choose other blocks."
        super().__init__(f"{name} cannot be fused.", loc, cause=cause, fix=fix)
        self.reason = cause
        self.scopes = _jax.scope_names(eqn).split("/") if eqn else []


class NoRule(Refusal, UnsupportedError):
    """The op has no form that works on blocks."""


class Misfit(Refusal, SpecError):
    """The op does not suit these blocks, or this kernel."""
