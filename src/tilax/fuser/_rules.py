"""How blocks move through each op.

A pull rule finds the blocks of the operands that a block of a result needs, and how to compute it from them.
A push rule proposes blocks for the results, given blocks of the operands. Its caller pulls the proposal back, and
accepts it if that gives the blocks it began with.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from tilax import _jax
from tilax.fuser._blocks import Block, Span, full_shape, whole
from tilax.fuser._marks import scalar_p, write_p
from tilax.fuser._positions import MapArguments, Scalar, clamped, is_multiple, lies_in, remainder, value_at
from tilax.fuser._refusals import Misfit, NoRule
from tilax.fuser._reshape import reshaped
from tilax.ir import Affine
from tilax.language.elementwise import is_elementwise


@dataclass(frozen=True)
class OpSite:
    """An equation, and which variables of its jaxpr are prefetched scalars."""

    eqn: _jax.Eqn
    scalars: dict[Any, Scalar]

    def shape(self, operand: int = 0) -> tuple[int, ...]:
        return tuple(self.eqn.invars[operand].aval.shape)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(self.eqn.outvars[0].aval.shape)

    def bind(self, point: MapArguments, *blocks: Any) -> Any:
        return _jax.bind_equation(self.eqn, blocks)[0]

    def require(self, condition: Any, cause: str) -> None:
        if not condition:
            raise Misfit(self.eqn, cause)

    def starts(self, sizes: Sequence[int]) -> list[Affine]:
        """Where a dynamic window starts, clamped as XLA does."""
        starts = []
        atoms = self.eqn.invars[len(self.eqn.invars) - len(sizes) :]
        for atom, length, size in zip(atoms, self.shape(), sizes, strict=True):
            is_known = isinstance(atom, Literal)
            self.require(is_known or atom in self.scalars, "Its start is not known before the kernel runs.")
            start = Affine.of(atom.val) if is_known else self.scalars[atom].as_start()
            starts.append(clamped(start, length - size))
        return starts

    def shifted(self, block: Block, offsets: Sequence[Affine | int]) -> Block:
        pairs = list(zip(block, map(Affine.of, offsets), strict=True))
        self.require(all(x.is_numeric or by == Affine() for x, by in pairs), "This kind of block cannot be moved.")
        return tuple(replace(span, start=span.start + offset) for span, offset in pairs)

    def reshaped(self, block: Block, old: Sequence[int], new: Sequence[int]) -> Block:
        if self.eqn.params.get("dimensions") is not None and self.eqn.primitive.name == "reshape":
            raise NoRule(self.eqn, "It also transposes.")
        if (result := reshaped(block, old, new)) is None:
            raise Misfit(self.eqn, f"A block {full_shape(block)} of {tuple(old)} is no rectangle of {tuple(new)}.")
        return result


# The operands' blocks, where trailing operands need none, and a function of a point and those blocks.
Pulled = tuple[Sequence[Block], Callable[..., Any]]


class Rules(NamedTuple):
    pull: Callable[[OpSite, Block, int], Pulled] | None = None  # The last argument says which result.
    push: Callable[[OpSite, Sequence[Any]], list[Block]] | None = None  # It takes a block or None for each operand.


def rules_for(eqn: _jax.Eqn) -> Rules:
    if is_elementwise(eqn):
        return Rules(_pull_axes, _push_axes)
    return _RULES.get(eqn.primitive.name, Rules())


def _with_span(block: Block, axis: int, span: Span) -> Block:
    return (*block[:axis], span, *block[axis + 1 :])


def _result_axes(site: OpSite, operand: int) -> Sequence[int | None]:
    """For each axis of an operand, the axis of the result that it runs along, or None if it is reduced."""
    name, params, axes = site.eqn.primitive.name, site.eqn.params, range(len(site.shape(operand)))
    if name == "broadcast_in_dim":
        return list(params["broadcast_dimensions"])
    if name == "transpose":
        return [list(params["permutation"]).index(axis) for axis in axes]
    reduced, batched, first_free = params["axes"] if name in _REDUCTIONS else (), [], 0
    if name == "dot_general":  # Its result has the batch axes, then the free axes of each operand.
        reduced, batched = (list(sides[operand]) for sides in params["dimension_numbers"])
        first_free = len(batched) if operand == 0 else len(site.shape(0)) - len(reduced)
    free = itertools.count(first_free)
    return [None if axis in reduced else batched.index(axis) if axis in batched else next(free) for axis in axes]


def _pull_axes(site: OpSite, block: Block, _: int) -> Pulled:
    """For an op that only moves, stretches or reduces whole axes."""

    def span_of(axis: int | None, length: int) -> Span:
        if axis is None:
            return Span(length)
        return block[axis] if length == site.out_shape[axis] else Span(1, squeezed=block[axis].squeezed)

    sources = [tuple(map(span_of, _result_axes(site, n), x.aval.shape)) for n, x in enumerate(site.eqn.invars)]
    if site.eqn.primitive.name == "broadcast_in_dim":
        return sources, lambda _, x: lax.broadcast_in_dim(x, full_shape(block), site.eqn.params["broadcast_dimensions"])
    return sources, site.bind


def _push_axes(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    result = list(whole(site.out_shape))
    for operand, block in reversed(list(enumerate(blocks))):
        for span, axis, length in zip(block or (), _result_axes(site, operand), site.shape(operand), strict=False):
            if axis is None:
                site.require(span.covers(length), "A block does not span each reduced axis.")
            elif length == site.out_shape[axis]:
                result[axis] = span
    return [tuple(result)]


def _pull_reshape(site: OpSite, block: Block, _: int) -> Pulled:
    return [site.reshaped(block, site.out_shape, site.shape())], lambda _, x: lax.reshape(x, full_shape(block))


def _push_reshape(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    return [site.reshaped(blocks[0], site.shape(), site.out_shape)]


def _pull_slice(site: OpSite, block: Block, _: int) -> Pulled:
    if any(stride != 1 for stride in site.eqn.params["strides"] or ()):
        raise NoRule(site.eqn, "Its stride is not 1.")
    return [site.shifted(block, site.eqn.params["start_indices"])], lambda _, x: x


def _pull_dynamic_slice(site: OpSite, block: Block, _: int) -> Pulled:
    return [site.shifted(block, site.starts(site.out_shape))], lambda _, x: x


def _pull_write(site: OpSite, block: Block, _: int) -> Pulled:
    source = site.shifted(block, [-start for start in site.starts(site.shape(1))])
    for span, length, out_length in zip(source, site.shape(1), site.out_shape, strict=True):
        inside = length == out_length or lies_in(span.start, 0, length - span.size)
        site.require(inside, "A block reaches past the part of the Ref that is written.")
    # Asking for the old block, though it is unused, refuses a fusion that reads what another point overwrites.
    return [block, source], lambda _, old, new: new


def _push_write(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    site.require(blocks[1] is not None, "The value that it writes does not come from the kernel.")
    return [site.shifted(blocks[1], site.starts(site.shape(1)))]


def _pull_scalar(site: OpSite, block: Block, _: int) -> Pulled:
    return [], site.scalars[site.eqn.outvars[0]].read


def _pull_iota(site: OpSite, block: Block, _: int) -> Pulled:
    axis, dtype = site.eqn.params["dimension"], site.eqn.params["dtype"]
    site.require(block[axis].is_numeric, "This kind of block has no first position.")

    def compute(point: MapArguments) -> Any:
        offsets = lax.broadcasted_iota(jnp.int32, full_shape(block), axis)
        return (offsets + value_at(block[axis].start, point)).astype(dtype)

    return [], compute


def _pull_reverse(site: OpSite, block: Block, _: int) -> Pulled:
    for axis in site.eqn.params["dimensions"]:
        span, length = block[axis], site.out_shape[axis]
        site.require(span.is_aligned and length % span.size == 0, "The blocks do not divide a reversed axis.")
        block = _with_span(block, axis, replace(span, start=length - span.size - span.start))
    return [block], site.bind


def _pull_split(site: OpSite, block: Block, result: int) -> Pulled:
    axis, sizes = site.eqn.params["axis"], [int(n) for n in site.eqn.params["sizes"]]
    first = sum(sizes[:result])
    if block[axis].covers(sizes[result]):  # Then all the pieces can share one block.
        source = _with_span(block, axis, Span(sum(sizes)))
        return [source], lambda _, x: lax.slice_in_dim(x, first, first + sizes[result], axis=axis)
    return [site.shifted(block, [first if k == axis else 0 for k in range(len(block))])], lambda _, x: x


def _pull_concatenate(site: OpSite, block: Block, _: int) -> Pulled:
    axis = site.eqn.params["dimension"]
    span, lengths = block[axis], [x.aval.shape[axis] for x in site.eqn.invars]
    if span.covers(sum(lengths)):
        return [_with_span(block, axis, Span(length)) for length in lengths], site.bind
    divides = span.is_aligned and all(length and length % span.size == 0 for length in lengths)
    site.require(divides, "A block neither spans the joined axis nor divides every piece.")
    index, counts = span.index, [length // span.size for length in lengths]
    firsts = [0, *itertools.accumulate(counts[:-1])]

    def compute(point: MapArguments, result: Any, *pieces: Any) -> Any:
        for first, piece in zip(firsts[1:], pieces, strict=True):
            result = jnp.where(value_at(index, point) >= first, piece, result)
        return result

    starts = [clamped(index - first, count - 1) * span.size for first, count in zip(firsts, counts, strict=True)]
    return [_with_span(block, axis, replace(span, start=start)) for start in starts], compute


def _push_whole_axis(site: OpSite, blocks: Sequence[Any]) -> list[Block]:
    axis = site.eqn.params.get("axis", site.eqn.params.get("dimension"))
    operand, block = next((n, block) for n, block in enumerate(blocks) if block is not None)
    site.require(block[axis].covers(site.shape(operand)[axis]), f"A block does not span axis {axis}.")
    return [_with_span(block, axis, Span(int(var.aval.shape[axis]))) for var in site.eqn.outvars]


def _pull_tile(site: OpSite, block: Block, _: int) -> Pulled:
    source = []
    for span, length, out_length in zip(block, site.shape(), site.out_shape, strict=True):
        if length == out_length:
            source.append(span)
        elif span.is_aligned and length % span.size == 0:
            source.append(replace(span, start=remainder(span.index, length // span.size) * span.size))
        else:
            repeats = span.is_plain and span.size % length == 0 and is_multiple(span.start, length)
            site.require(repeats, "A block is neither a part of one repeat nor a whole number of them.")
            source.append(Span(length))
    counts = [span.size // part.size for span, part in zip(block, source, strict=True)]
    return [tuple(source)], lambda _, x: jnp.tile(x, counts)


def _pull_scan(site: OpSite, block: Block, _: int) -> Pulled:
    axis = site.eqn.params["axis"]
    site.require(block[axis].covers(site.shape()[axis]), "A block does not span the axis that it runs along.")
    return [block], site.bind


_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin")
_SCANS = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_RULES = {
    **dict.fromkeys(("broadcast_in_dim", "transpose", *_REDUCTIONS), Rules(_pull_axes, _push_axes)),
    "dot_general": Rules(_pull_axes),
    "reshape": Rules(_pull_reshape, _push_reshape),
    "squeeze": Rules(_pull_reshape, _push_reshape),
    "slice": Rules(_pull_slice),
    "dynamic_slice": Rules(_pull_dynamic_slice),
    write_p.name: Rules(_pull_write, _push_write),
    scalar_p.name: Rules(_pull_scalar),
    "iota": Rules(_pull_iota),
    "rev": Rules(_pull_reverse),
    "split": Rules(_pull_split, _push_whole_axis),
    "concatenate": Rules(_pull_concatenate, _push_whole_axis),
    "tile": Rules(_pull_tile),
    **dict.fromkeys(_SCANS, Rules(_pull_scan, _push_whole_axis)),
}
