"""The name under which XLA, and so JAX's profiler, knows a kernel."""

import re

from jax.extend.mlir import ir


def named_location(name: str) -> ir.Location:
    """The present location, with a kernel's name in place of its primitive's.

    JAX writes a location as `"primitive:"("scopes/primitive"(source))`, and XLA names the instruction after the last
    part of the second name. That holds few characters, and others have a meaning there, as `/` does.
    """
    label = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_.-") or "kernel"
    here = ir.Location.current
    if not (isinstance(here, ir.NameLoc) and isinstance(path := here.child_loc, ir.NameLoc)):
        return ir.Location.name(label, childLoc=here)
    scopes, slash, _ = path.name_str.rpartition("/")
    return ir.Location.name(here.name_str, childLoc=ir.Location.name(scopes + slash + label, childLoc=path.child_loc))
