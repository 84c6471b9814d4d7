"""What a report is made for."""

import re

from tilax.errors import SpecError


def parse_target(target: object) -> tuple[str | None, int | None]:
    """The platform and the GPU's compute capability, where they are given."""
    if target is None:
        return None, None
    if isinstance(target, str):
        if target in ("cpu", "cuda"):
            return target, None
        if found := re.fullmatch(r"sm_(8[0679]|90|10[03]|12[01])", target):
            return "cuda", int(found[1])
    raise SpecError(f"There is no target named {target!r}.", fix='Use "cpu", "cuda", or a GPU from "sm_80" on.')
