"""For each op, the blocks of its results that follow from blocks of its operands.

A rule only proposes. The caller pulls the proposal back, and accepts it if that gives the blocks it began with.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilax import _jax
from tilax.fuser._blocks import Block, Span, whole
from tilax.fuser._marks import write_p
from tilax.fuser._pull_rules import REDUCTIONS, SCANS, OpSite, with_span
from tilax.language.elementwise import is_elementwise

Rule = Callable[[OpSite, Sequence[Any]], list[Block]]  # It takes a block or None for each operand.


def push_rule(eqn: _jax.Eqn) -> Rule | None:
    return _elementwise if is_elementwise(eqn) else _RULES.get(eqn.primitive.name)


def _elementwise(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    result = list(whole(site.out_shape))
    for operand, block in reversed(list(enumerate(blocks))):
        for axis, span in enumerate(block or ()):
            if site.shape(operand)[axis] == site.out_shape[axis]:
                result[axis] = span
    return [tuple(result)]


def _broadcast(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    result = list(whole(site.out_shape))
    for axis, span, length in zip(site.eqn.params["broadcast_dimensions"], blocks[0], site.shape(), strict=True):
        if length == site.out_shape[axis]:
            result[axis] = span
    return [tuple(result)]


def _transpose(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    return [tuple(blocks[0][axis] for axis in site.eqn.params["permutation"])]


def _reshape(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    return [site.reshaped(blocks[0], site.shape(), site.out_shape)]


def _reduce(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    axes = site.eqn.params["axes"]
    site.require(all(blocks[0][k].covers(site.shape()[k]) for k in axes), "A block does not span each reduced axis.")
    return [tuple(span for axis, span in enumerate(blocks[0]) if axis not in axes)]


def _regroup(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    axis = site.eqn.params.get("axis", site.eqn.params.get("dimension"))
    operand, block = next((n, block) for n, block in enumerate(blocks) if block is not None)
    site.require(block[axis].covers(site.shape(operand)[axis]), f"A block does not span axis {axis}.")
    return [with_span(block, axis, Span(int(var.aval.shape[axis]))) for var in site.eqn.outvars]


def _write(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    site.require(blocks[1] is not None, "The value that it writes does not come from the kernel.")
    return [site.shifted(blocks[1], site.starts(site.shape(1)))]


_RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    write_p.name: _write,
    **dict.fromkeys(REDUCTIONS.split(), _reduce),
    **dict.fromkeys(["concatenate", "split", *SCANS.split()], _regroup),
}
