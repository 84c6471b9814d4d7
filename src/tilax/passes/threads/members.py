"""Which member runs each op, and which ops of different members may run at once and meet in memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Builder, Kernel, Op, Shape, Value, Window, ops, traverse
from tilax.ir.rewrite import Replacement, rewrite

Crew: TypeAlias = ops.Team | ops.Fork
Seat: TypeAlias = tuple[tuple[Crew, int], ...]  # The teams around an op, each with its member. That is 0 in a `Team`.
Nesting: TypeAlias = tuple[tuple[Op, Block], ...]  # The ops around another, each with the block that holds it.
_MOST_PAIRS = 20_000  # Of accesses to one buffer. With more, any two members are taken to conflict on it.


class Root(NamedTuple):
    """A team that lies in no other."""

    op: Crew
    around: Nesting
    block: Block  # That holds it.


def roots(block: Block, around: Nesting = ()) -> Iterator[Root]:
    for op in block.ops:
        if isinstance(op, Crew):
            yield Root(op, around, block)
        else:
            for inner in traverse.blocks(op):
                yield from roots(inner, (*around, (op, inner)))


def replace_roots(kernel: Kernel, change: Callable[[Builder, Root], Replacement]) -> Kernel:
    """`change` is a rule for `rewrite`. It may use whatever a root uses."""
    found = {root.op: root for root in roots(kernel.body)}

    def rule(b: Builder, op: Op) -> Replacement:
        return change(b, found[op]) if isinstance(op, Crew) else None

    return rewrite(kernel, rule, enters=lambda op: not isinstance(op, Crew)) if found else kernel


def seats(op: Op, seat: Seat = ()) -> dict[Op, Seat]:
    """For `op` and each op within it that is not pure."""
    found = {op: seat}
    for n, block in enumerate(traverse.blocks(op)):
        inside = (*seat, (op, n)) if isinstance(op, Crew) else seat
        for inner in block.ops:
            if not isinstance(inner, ops.PURE):
                found |= seats(inner, inside)
    return found


def parting(a: Seat, b: Seat) -> tuple[ops.Fork, int, int] | None:
    """The fork in whose different members two ops lie, if there is one, and those members."""
    for (crew, mine), (other, theirs) in zip(a, b, strict=False):
        if crew is not other:
            break
        if mine != theirs and isinstance(crew, ops.Fork):
            return crew, mine, theirs
    return None


def blocks_until(op: Op) -> bool:
    """Whether `op` waits for another member, or asks how far one has come."""
    if isinstance(op, ops.Atomic) and op.kind == "cas" and op.window.shape:
        return False  # Only the frontend makes one on a tile, and tries it again at once if it fails.
    is_poll = isinstance(op, ops.Load) and op.buffer.space == "semaphore"
    return is_poll or isinstance(op, ops.Wait | ops.Await) or (isinstance(op, ops.Access) and ops.synchronises(op))


def may_overlap(a: Window, b: Window, facts: Facts) -> bool:
    """Whether two windows on one buffer may share an element, whatever values their atoms have for each."""
    return not any(_apart(x, a.shape, y, b.shape, facts) for x, y in zip(a.index, b.index, strict=True))


def _apart(x: Affine, x_shape: Shape, y: Affine, y_shape: Shape, facts: Facts) -> bool:
    """By their ranges, or by their residues, as `128*i + l0` and `128*j + 64 + l0` are for 64 lanes."""
    (x_low, x_high), (y_low, y_high) = facts.range(x, x_shape), facts.range(y, y_shape)
    if x_high < y_low or y_high < x_low:
        return True
    period = math.gcd(*(n for each in (x, y) for atom, n in each.terms if isinstance(atom, Value)))
    if period < 2:
        return False
    (x_low, x_high), (y_low, y_high) = (
        facts.range(each - each.without_lanes() + each.constant, shape) for each, shape in ((x, x_shape), (y, y_shape))
    )
    return x_high - x_low < (y_low - x_low) % period < period - (y_high - y_low)


def conflicts(seated: dict[Op, Seat], facts: Facts) -> dict[Op, list[Op]]:
    """For each access or print, those of other members whose order with it may show."""
    groups: dict[Any, list[Op]] = {}
    for op in seated:
        if isinstance(op, ops.Access | ops.Print | ops.HostCall):
            groups.setdefault(getattr(op, "buffer", None), []).append(op)
    found: dict[Op, list[Op]] = {}
    for group in groups.values():
        if all(isinstance(op, ops.Load) for op in group) or len({seated[op] for op in group}) == 1:
            continue
        is_large = len(group) ** 2 > 2 * _MOST_PAIRS
        for a, b in itertools.combinations(group, 2):
            if parting(seated[a], seated[b]) and (is_large or _may_conflict(a, b, facts)):
                found.setdefault(a, []).append(b)
                found.setdefault(b, []).append(a)
    return found


def _may_conflict(a: Any, b: Any, facts: Facts) -> bool:
    if isinstance(a, ops.Print | ops.HostCall):
        return True
    if isinstance(a, ops.Load) and isinstance(b, ops.Load):
        return False
    if isinstance(a, ops.Atomic) and isinstance(b, ops.Atomic) and a.kind == b.kind and a.kind not in ("xchg", "cas"):
        return False
    return may_overlap(a.window, b.window, facts)


def in_order(b: Builder, members: Sequence[Block]) -> Replacement:
    """A rule's result that runs these members one after another."""
    for member in members:
        b.ops += member.ops
    return ()
