"""Definite assignment by listing the accesses in order, for indices such as `n % 2` that are not linear."""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tilax.analysis.effects import buffer_users
from tilax.analysis.facts import Facts
from tilax.analysis.inequalities import in_worst_lane
from tilax.analysis.points import Points
from tilax.analysis.windows import is_gather, length
from tilax.ir import Block, Buffer, Op, ops, traverse
from tilax.ir.numerics import Array
from tilax.ir.remarks import remark

_STEPS = 1 << 14  # Accesses and blocks.
_ELEMENTS = 1 << 24  # In the buffer. Sixteen times as many may be touched.

_Event: TypeAlias = tuple[ops.Access, Points, int]  # An access, the times that it runs, and which of them this is.


def writes_before_reading(block: Block, buffer: Buffer, facts: Facts) -> bool:
    """Whether `block` surely reads only elements of `buffer` that it has written.

    What depends on memory, or on the block's parameters, is taken at its worst: such a read may touch anything in its
    range, and such a write does not count.
    """
    if buffer.size > _ELEMENTS:
        return _give_up(buffer)
    written, touched, starts = np.zeros(buffer.shape, bool), 0, cache(Points.at_each)
    for steps, event in enumerate(_events(block, buffer, facts)):
        if steps > _STEPS or touched > 16 * _ELEMENTS:
            return _give_up(buffer)
        if event is None:
            continue
        op, points, at = event
        shape, walked = op.window.shape, [axis for x in op.window.index for axis in x.lanes]
        is_exact = points.certain and op.window.is_total and not is_gather(op.window)
        is_exact &= len(set(walked)) == len(walked)
        place: list[Any] = [...]  # The ellipsis makes a view even of a scalar.
        for x in op.window.index:
            first = starts(points, in_worst_lane(x, shape))
            strides = [abs(n) for n in x.lanes.values()]
            is_exact &= first is not None and (len(strides) < 2 or set(strides) == {1})
            if first is None:
                low, high = facts.range(x, shape)
            else:
                low = int(first[at])
                high = low + length(x, shape) - 1
            stride = strides[0] if first is not None and len(strides) == 1 and low >= 0 else 1
            place.append(slice(max(low, 0), max(high + 1, 0), stride))
        elements = written[tuple(place)]
        touched += elements.size
        if not (isinstance(op, ops.Store) or elements.all()):
            return False
        if is_exact:
            elements[...] = True
    return True


def _give_up(buffer: Buffer) -> bool:
    remark("budget", f"{buffer.name} is too large, or used too often, to replay which parts of it each step writes.")
    return False


def _events(root: Block, buffer: Buffer, facts: Facts) -> Iterator[_Event | None]:
    """The accesses to `buffer` in the order that they run, and None for each block that is entered."""

    @cache
    def users(block: Block) -> list[Op]:
        return buffer_users(block).get(buffer, [])

    @cache
    def entered(op: Op, block: Block, outer: Points) -> tuple[Points, Array]:
        """The points of a block, and where those within each outer point begin."""
        inner = outer.enter(op, block)
        if not inner.complete:  # Too many to list, so one uncertain point stands for all.
            inner = outer.somewhere()
        return inner, np.searchsorted(inner.origins(outer), np.arange(outer.count + 1))

    def run(block: Block, points: Points, at: int) -> Iterator[_Event | None]:
        yield None
        for op in users(block):
            if isinstance(op, ops.Access):
                yield op, points, at
            for nested in filter(users, traverse.blocks(op)):
                inner, begins = entered(op, nested, points)
                for n in range(begins[at], begins[at + 1]):
                    yield from run(nested, inner, n)

    return run(root, Points(facts.definitions), 0)
