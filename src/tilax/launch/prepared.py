"""A kernel that is ready to launch."""

from dataclasses import dataclass, field

from jax.extend.core import Effect

from tilax import _jax
from tilax.backends.choices import Choices
from tilax.errors import UnsupportedError
from tilax.ir import DType, Kernel


@dataclass(frozen=True)
class KernelEffect(Effect):
    """Keeps a call whose results are unused."""


_jax.allow_effect(KernelEffect)


@dataclass(frozen=True)
class Launch:
    """A kernel that is ready for a backend. Equal launches share their compiled code."""

    kernel: Kernel = field(compare=False, repr=False)
    fingerprint: bytes
    result_types: tuple[DType, ...]  # As the user sees them. The kernel's own may be wider.
    has_side_effects: bool
    checks: bool  # Whether a GPU reports faults, at the price of waiting for the kernel.
    debug: bool
    choices: Choices
    # Why only the interpreter can run it, if that is so.
    refusal: UnsupportedError | None = field(compare=False, repr=False)


def effects_of(prepared: Launch) -> set[Effect]:
    return {KernelEffect()} if prepared.has_side_effects else set()
