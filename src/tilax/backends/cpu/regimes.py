"""Loop versioning for masks: the stretches of a row in which whole vectors need none, and the loop body for each.

In the main regime the guards of the accesses hold. Of the pieces of a concatenation, that is the one in the middle of
the nest. Where one guard may fail for a long stretch, as past the end of a ragged row, that is a regime too, if little
is left to do there. A vector that is in no regime runs the body under masks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilax.backends.cpu.statements import Choice, Prefetch, live_ops
from tilax.backends.cpu.strides import is_vector
from tilax.ir import Affine, Lane, Op, Shape, Value, ops

_LONG_STRETCH = 32  # Lanes.
_LONGEST_IDLE_BODY = 16
_MOST_IDLE_REGIMES = 2


class Regime(NamedTuple):
    guards: list[Affine]
    masks: dict[Value, bool]  # Those that are the same in a whole row, and what they are.
    body: list[Op]

    @property
    def assumed(self) -> list[Affine | Value]:
        return [*self.guards, *(mask for mask, is_on in self.masks.items() if is_on)]


def main_regime(body: Sequence[Op], shape: Shape) -> Regime:
    tests = _tests(body)

    def likelier(guard: Affine) -> Affine:
        middle = guard.constant + sum(n * (shape[axis] // 2) for axis, n in guard.lanes.items())
        is_choice = guard in tests or -guard - 1 in tests
        return -guard - 1 if is_choice and middle < 0 and not guard.values else guard

    guards = list(dict.fromkeys(map(likelier, _bounding_guards(body))))
    masks = dict.fromkeys(_row_masks(body), True)
    return Regime(guards, masks, _assuming(guards, masks, body) if guards or masks else list(body))


def idle_regimes(main: Regime, body: Sequence[Op], shape: Shape) -> list[Regime]:
    """Those in which one guard or mask of the main regime fails."""
    if shape[-1] < _LONG_STRETCH:
        return []
    failures: list[tuple[list[Affine], dict[Value, bool]]] = [([], {mask: False}) for mask in main.masks]
    failures += [([-guard - 1], {}) for guard in main.guards if _may_fail_for_long(guard, shape)]
    found = []
    for guards, masks in failures:
        left = _assuming(guards, masks, [op for op in body if not isinstance(op, Prefetch)])
        others = [x for x in main.guards if x in _bounding_guards(left) or -x - 1 in _tests(left)]
        masks = dict.fromkeys(_row_masks(left), True) | masks
        left = _assuming(guards + others, masks, left)
        is_other_half = any(guard in _tests(body) or -guard - 1 in _tests(body) for guard in guards if not guard.values)
        if (len(left) <= _LONGEST_IDLE_BODY or is_other_half) and not any(
            _implies(others, -guard - 1) for guard in guards
        ):
            found.append(Regime(guards + others, masks, left))
    return found[:_MOST_IDLE_REGIMES]


def _may_fail_for_long(guard: Affine, shape: Shape) -> bool:
    """Whole rows are often off where data decides, and seldom at the edge of an array."""
    step = guard.coefficient(Lane(len(shape) - 1))
    if not step:
        return not guard.without_lanes().is_scalar
    return len(guard.terms) > 1 or guard.constant + min(0, step * (shape[-1] - 1)) <= -_LONG_STRETCH * abs(step)


def _row_masks(body: Sequence[Op]) -> list[Value]:
    masks = (op.window.mask for op in body if isinstance(op, ops.Access))
    return [mask for mask in masks if mask is not None and not is_vector(mask)]


def _bounding_guards(body: Sequence[Op]) -> list[Affine]:
    guards = (guard for op in body if isinstance(op, ops.Access) for guard in op.window.guards)
    return [guard for guard in guards if not any(map(is_vector, guard.values))]


def _tests(body: Sequence[Op]) -> list[Affine]:
    return [guard for op in body if isinstance(op, Choice) for guard in op.guards]


def _implies(known: Iterable[Affine], guard: Affine) -> bool:
    return any(x.terms == guard.terms and x.constant <= guard.constant for x in known)


def _assuming(known: list[Affine], masks: dict[Value, bool], body: Sequence[Op]) -> list[Op]:
    def fails(guards: Sequence[Affine]) -> bool:
        return any(_implies(known, -guard - 1) for guard in guards)

    def truth(op: ops.Elementwise) -> bool | None:
        if isinstance(op, Choice) and (fails(op.guards) or all(_implies(known, guard) for guard in op.guards)):
            return not fails(op.guards)
        return masks.get(op.operands[0])

    def decided(op: Op) -> list[Op]:
        if isinstance(op, ops.Elementwise) and op.function == "select" and (is_true := truth(op)) is not None:
            return [ops.Elementwise(op.result, "convert", (op.operands[1 if is_true else 2],))]
        if not isinstance(op, ops.Load | ops.Store):
            return [op]
        if not fails(op.window.guards) and (op.window.mask is None or masks.get(op.window.mask, True)):
            return [op]
        if isinstance(op, ops.Store):
            return []
        zero = ops.Constant(Value((), op.result.dtype), 0)
        return [zero, ops.Elementwise(op.result, "convert", (op.other or zero.result,))]

    return live_ops(body, set(), decided)
