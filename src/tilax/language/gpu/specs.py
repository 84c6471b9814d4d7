"""The dialect's `BlockSpec`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tilax.errors import SpecError
from tilax.language import specs
from tilax.language.gpu.views import OOBFillMode


@dataclass(unsafe_hash=True)
class BlockSpec(specs.BlockSpec):
    """A `pl.BlockSpec` with what a GPU's pipeline needs. Only the checker reads the added fields.

    An input block stays valid for `delay_release` steps after its own. All blocks of the cluster along
    `collective_axes` fetch the same one. `oob_fill_mode` says what an edge block may count on past the array's end.
    """

    transforms: Sequence[Any] = ()
    delay_release: int = 0
    collective_axes: tuple[Hashable, ...] | None = None
    oob_fill_mode: OOBFillMode = OOBFillMode.ZEROS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.transforms = tuple(self.transforms)
        if not isinstance(self.delay_release, int) or self.delay_release < 0:
            cause, fix = f"It is {self.delay_release!r}.", "Give a number of steps, 0 or more."
            raise SpecError.here("delay_release is not a count.", cause=cause, fix=fix)
