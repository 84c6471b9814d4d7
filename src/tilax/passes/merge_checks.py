"""One check for a run of them, such as the waits for many copies on one semaphore."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tilax.analysis.facts import INDEX_TYPES, Facts
from tilax.ir import Affine, Block, Builder, Kernel, Op, Value, ops, traverse
from tilax.ir.rewrite import replace_ops


def merge_checks(kernel: Kernel) -> Kernel:
    """Where one line checks `x >= 0`, `x >= k`, `x >= 2k` and so on, check only the last, in the place of the first.

    The report is that of the first to fail. A check moves up only past accesses, and past checks of its own line.
    """
    if sum(isinstance(op, ops.Assert) and op.kind == "check" for op in traverse.walk(kernel.body)) < 3:
        return kernel
    facts = Facts.throughout(kernel.body)
    replacements: dict[Op, list[Op]] = {}
    for block in (kernel.body, *(block for op in traverse.walk(kernel.body) for block in traverse.blocks(op))):
        for run in _runs(block, facts):
            if len(run.checks) > 2:
                replacements |= {check: [] for check in run.checks} | {run.checks[0]: run.merged()}
    return replace(kernel, body=replace_ops(kernel.body, replacements)) if replacements else kernel


@dataclass(slots=True)
class _Run:
    """Checks whose guard, and each number that they report, steps by a constant."""

    checks: list[ops.Assert]
    first: list[Affine]  # The guard, then the numbers.
    steps: list[int] = field(default_factory=list)

    def extend(self, check: ops.Assert, numbers: list[Affine]) -> bool:
        if _words(check) != _words(self.checks[0]):
            return False
        gaps = [new - old for new, old in zip(numbers, self.first, strict=True)]
        steps = self.steps or [gap.constant for gap in gaps]
        if steps[0] >= 0 or gaps != [Affine.of(step * len(self.checks)) for step in steps]:
            return False
        self.checks.append(check)
        self.steps = steps
        return True

    def merged(self) -> list[Op]:
        check, guard, size = self.checks[0], self.first[0], -self.steps[0]
        b = Builder(check.loc)
        passed = Affine.of(b.apply("div", b.apply("max", b.index(guard + size), 0), size))
        steps = iter(self.steps[1:])
        cause = tuple(x if isinstance(x, str) else b.index(passed * next(steps) + x, (), x.dtype) for x in check.cause)
        b.emit(replace(check, condition=b.holds(guard - size * (len(self.checks) - 1)), cause=cause))
        return b.ops


def _words(check: ops.Assert) -> tuple[object, ...]:
    return check.summary, check.fix, *(x if isinstance(x, str) else x.dtype for x in check.cause)


def _numbers(check: ops.Assert, facts: Facts) -> list[Affine] | None:
    shown = [x for x in check.cause if isinstance(x, Value)]
    if check.kind != "check" or check.where is not None or any(x.shape for x in (check.condition, *shown)):
        return None
    guards, others = facts.conjuncts(check.condition)
    if others or len(guards) != 1 or any(x.dtype not in INDEX_TYPES for x in shown):
        return None
    return [*guards, *map(facts.form, shown)]


def _runs(block: Block, facts: Facts) -> list[_Run]:
    found: list[_Run] = []
    latest: dict[object, _Run] = {}  # By the terms of the guard.
    for op in block.ops:
        if isinstance(op, ops.Assert) and (numbers := _numbers(op, facts)):
            latest = {key: run for key, run in latest.items() if run.checks[0].loc == op.loc}
            key = numbers[0].terms
            if key not in latest or not latest[key].extend(op, numbers):
                found.append(_Run([op], numbers))
                latest[key] = found[-1]
        elif not isinstance(op, (*ops.PURE, ops.Load, ops.Store)) or ops.synchronises(op):
            latest = {}
    return found
