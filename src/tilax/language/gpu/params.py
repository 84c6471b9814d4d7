"""What a Mosaic GPU call tells the compiler about itself."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tilax.errors import SpecError
from tilax.language import params

_COLLECTIVE_IDS = 32


class LoweringSemantics(enum.Enum):
    """Which of its two compilers JAX would use. It is a hint."""

    Lane = 1
    Warpgroup = 2


class TraceScope(enum.Enum):
    """Whose time JAX's profiler would record. It is a hint."""

    WARP = "warp"
    WARPGROUP = "warpgroup"


@dataclass(frozen=True, kw_only=True)
class CompilerParams(params.CompilerParams):
    """Selects the Mosaic GPU dialect.

    For `pallas_call`, `dimension_semantics` has "parallel" or "sequential" for each axis of the grid, and None makes
    all parallel. `get_barrier_semaphore` needs a `collective_id`. The other fields are hints.
    """

    approx_math: bool = False
    dimension_semantics: Sequence[str] | None = None
    max_concurrent_steps: int = 1
    unsafe_no_auto_barriers: bool = False
    reduction_scratch_bytes: int = 2048
    profile_space: int = 0
    profile_dir: str = ""
    profile_trace_scope: TraceScope = TraceScope.WARPGROUP
    profile_bounds_check: bool = False
    lowering_semantics: LoweringSemantics = LoweringSemantics.Warpgroup
    skip_device_barrier: bool = False
    is_multi_process: bool = False
    collective_id: int | None = None

    def __post_init__(self) -> None:
        if (entries := self.dimension_semantics) is not None:
            if isinstance(entries, str) or any(entry not in ("parallel", "sequential") for entry in entries):
                raise SpecError.here(
                    f"dimension_semantics={entries!r} has an unknown entry.",
                    cause="Each entry names a kind of axis.",
                    fix='Give a tuple with "parallel" or "sequential" for each axis of the grid.',
                )
            object.__setattr__(self, "dimension_semantics", tuple(entries))
        if bool(self.profile_space) != bool(self.profile_dir):
            cause = f"profile_space is {self.profile_space!r}, and profile_dir is {self.profile_dir!r}."
            raise SpecError.here("profile_space and profile_dir go together.", cause=cause, fix="Give both or neither.")
        if self.collective_id is not None and self.collective_id not in range(_COLLECTIVE_IDS):
            cause, fix = f"It is {self.collective_id!r}.", f"Give an int from 0 to {_COLLECTIVE_IDS - 1}."
            raise SpecError.here("collective_id is out of range.", cause=cause, fix=fix)
