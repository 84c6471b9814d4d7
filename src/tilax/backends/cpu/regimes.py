"""Loop versioning for masks: the stretches of a row in which whole vectors need none, and the loop body for each.

In the main regime the guards of the accesses hold. Of the pieces of a concatenation, that is the one in the middle of
the nest. Where one guard may fail for a long stretch, as past the end of a ragged row, that is a regime too, if little
is left to do there. A vector that is in no regime runs the body under masks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilax.backends.cpu.statements import Choice, live_ops
from tilax.backends.cpu.strides import is_vector
from tilax.ir import Affine, Lane, Op, Shape, Value, ops

_LONG_STRETCH = 32  # Lanes.
_LONGEST_IDLE_BODY = 16
_MOST_IDLE_REGIMES = 2


class Regime(NamedTuple):
    guards: list[Affine]
    body: list[Op]


def main_regime(body: Sequence[Op], shape: Shape) -> Regime:
    tests = _tests(body)

    def likelier(guard: Affine) -> Affine:
        middle = guard.constant + sum(n * (shape[axis] // 2) for axis, n in guard.lanes.items())
        is_choice = guard in tests or -guard - 1 in tests
        return -guard - 1 if is_choice and middle < 0 and not guard.values else guard

    guards = list(dict.fromkeys(map(likelier, _bounding_guards(body))))
    return Regime(guards, _assuming(guards, body) if guards else list(body))


def idle_regimes(main: Regime, body: Sequence[Op], shape: Shape) -> list[Regime]:
    """Those in which one guard of the main regime fails."""
    found, last = [], Lane(len(shape) - 1)
    for guard in main.guards:
        step = guard.coefficient(last)
        least = guard.constant + min(0, step * (shape[-1] - 1))
        may_fail_for_long = len(guard.terms) > 1 or least <= -_LONG_STRETCH * abs(step)
        if step and shape[-1] >= _LONG_STRETCH and may_fail_for_long:
            left = _assuming([-guard - 1], body)
            guards = [-guard - 1, *(x for x in main.guards if x in _bounding_guards(left) or -x - 1 in _tests(left))]
            left = _assuming(guards, left)
            if len(left) <= _LONGEST_IDLE_BODY and not _implies(guards[1:], guard):
                found.append(Regime(guards, left))
    return found[:_MOST_IDLE_REGIMES]


def _bounding_guards(body: Sequence[Op]) -> list[Affine]:
    guards = (guard for op in body if isinstance(op, ops.Access) for guard in op.window.guards)
    return [guard for guard in guards if not any(map(is_vector, guard.values))]


def _tests(body: Sequence[Op]) -> list[Affine]:
    return [guard for op in body if isinstance(op, Choice) for guard in op.guards]


def _implies(known: Iterable[Affine], guard: Affine) -> bool:
    return any(x.terms == guard.terms and x.constant <= guard.constant for x in known)


def _assuming(known: list[Affine], body: Sequence[Op]) -> list[Op]:
    def fails(guards: Sequence[Affine]) -> bool:
        return any(_implies(known, -guard - 1) for guard in guards)

    def decided(op: Op) -> list[Op]:
        if isinstance(op, Choice) and (fails(op.guards) or all(_implies(known, guard) for guard in op.guards)):
            return [ops.Elementwise(op.result, "convert", (op.operands[2 if fails(op.guards) else 1],))]
        if isinstance(op, ops.Load) and fails(op.window.guards):
            zero = ops.Constant(Value((), op.result.dtype), 0)
            return [zero, ops.Elementwise(op.result, "convert", (op.other or zero.result,))]
        return [] if isinstance(op, ops.Store) and fails(op.window.guards) else [op]

    return live_ops(body, set(), decided)
