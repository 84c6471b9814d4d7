"""One rule for each JAX primitive, by topic. `converter.rule` and `converter.expansion` say how to write one."""

from tilax.frontend.rules import (
    bits,
    bundles,
    control,
    debug,
    dialects,
    dot,
    elementwise,
    indexing,
    random,
    reductions,
    refs,
    shapes,
    sorting,
    windows,
)

__all__ = [
    "bits",
    "bundles",
    "control",
    "debug",
    "dialects",
    "dot",
    "elementwise",
    "indexing",
    "random",
    "reductions",
    "refs",
    "shapes",
    "sorting",
    "windows",
]
