"""One rule for each JAX primitive, by topic. `converter.rule` and `converter.expansion` say how to write one."""

from tilax.frontend.rules import control, dot, elementwise, reductions, refs, shapes

__all__ = ["control", "dot", "elementwise", "reductions", "refs", "shapes"]
