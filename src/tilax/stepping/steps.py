"""Walking the IR of a call, and running the user's Python at each step of its grid."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from tilax import _jax
from tilax.backends.interpreter.machine import Machine, Memory
from tilax.compat.patches import allowing_overruns
from tilax.errors import TilaxError
from tilax.frontend.converter import EVERY_KIND, Bounds, Converter, Equation, GridPoint, Item, rule
from tilax.frontend.values import assemble, part_types
from tilax.frontend.views import Memory as WholeBuffer
from tilax.frontend.views import View
from tilax.ir import Op, Order, Value, dtypes, ops
from tilax.language.scoped import Global
from tilax.stepping.arrays import from_parts
from tilax.stepping.body import Body, is_stepping
from tilax.stepping.silence import silently
from tilax.stepping.trace import Converted, Core, Ref, Step
from tilax.tracing.jaxprs import all_equations
from tilax.tracing.mistakes import explained


@dataclass
class Walk:
    """One run of a call."""

    name: str
    start: tuple[int, ...] | None
    core: Core = field(default_factory=Core)
    core_index: int = 0
    batch: list[int] = field(default_factory=list)  # The element of each `vmap`, the outermost first.


class Stepper(Machine):
    """An interpreter that calls Python at each stand-in, and runs cores one after another."""

    def __init__(self, memory: Memory, walk: Walk) -> None:
        super().__init__(memory)
        self.walk = walk

    @property
    def core(self) -> Core:
        return self.walk.core

    def joined(self, others: Sequence[Machine] = ()) -> "Stepper":
        """A new machine that sees the arrays and the values of all these. What it adds is its own."""
        machine = Stepper(dict(self.core.memory), self.walk)
        for each in (self, *others):
            machine.memory.update(each.memory)
            machine.values.update(each.values)
        return machine

    def counts(self, op: ops.For) -> Iterator[int]:
        if op.order is not Order.DECLARED or op.grid_axis is not None:
            yield from super().counts(op)
            return
        for count in super().counts(op):  # A loop of `vmap`.
            self.walk.batch.append(count)
            yield count
            self.walk.batch.pop()

    def execute(self, op: Op) -> None:
        if isinstance(op, ops.HostCall) and isinstance(op.function, _Site):
            op.function(self.joined())
        elif isinstance(op, ops.Team):
            for index in range(op.size):
                self.walk.core, self.walk.core_index = Core(has_peers=op.size > 1), index
                self.run(op.body, [np.array(index, dtypes.INT32)])
        else:
            super().execute(op)


@rule("tilax_body", kinds=EVERY_KIND)
def _body(cx: Converter, eq: Equation, *items: Item) -> None:
    body: Body = eq.params["body"]
    if cx.bounds == "unchecked":
        _declare_use(cx, body, items)
        return
    arrays = [(x, aval) for x, aval in zip(items, eq.inputs, strict=True) if not isinstance(x, View)]
    values = cx.flatten([x for x, _ in arrays], [aval for _, aval in arrays])
    cx.emit(ops.HostCall((), "the body", tuple(values), _Site(body, items, values, cx.point, cx.bounds), True))
    for ref in items:
        if isinstance(ref, WholeBuffer) and ref.buffer.space == "semaphore":
            ref.write(cx, ref.whole(), ref.read(cx, ref.whole()))  # So it is kept, and checked to end at 0.


def _declare_use(cx: Converter, body: Body, items: Sequence[Item]) -> None:
    """Tell the plan of staged blocks what the body may do. Claiming more only costs copies, except for snapshots."""
    if body.snapshots and not isinstance(traced := body.traced, Exception):
        jaxpr, constants = _jax.without_constants(traced)
        types = list(map(jax.typeof, constants))
        cx.inline(jaxpr, [*assemble(types, (Value(*part) for x in types for part in part_types(x))), *items])
        return
    refs = {n: x for n, x in enumerate(items) if isinstance(x, View) and 0 not in x.shape}
    for n, ref in refs.items():
        if n not in body.snapshots:
            ref.write(cx, ref.whole(), ref.read(cx, ref.whole()))
    for ref in refs.values():
        ref.read(cx, ref.whole())


@dataclass(eq=False)
class _Site:
    """A stand-in in the IR, with the views that it is given."""

    body: Body
    items: Sequence[Item]
    values: Sequence[Value]  # The parts of the items that are arrays.
    point: GridPoint
    bounds: Bounds
    known: dict[Hashable, Converted] = field(default_factory=dict)
    whole: Converted | None = None  # The IR of the traced body, for the points before the start.
    has_tried_whole: bool = False

    def __call__(self, machine: Stepper) -> list[Any]:
        step = Step(machine, self.point, self.bounds, self.known)
        point = tuple(int(machine.values[x]) for x in self.point.ids[: len(self.point.sizes)])
        start, operands = machine.walk.start, self._operands(step)
        is_early = self.body.is_kernel and start is not None and point < start
        try:
            if is_early:
                with silently():
                    self._hurry(step, operands)
            else:
                self._run(step, operands)
        except Exception as error:
            error.add_note(self._place(machine.walk, point))
            raise
        return []

    def _operands(self, step: Step) -> list[Any]:
        parts = iter(step.machine.all(self.values))
        operands: list[Any] = [
            Ref(step, aval, x, step.machine)
            if isinstance(x, View)
            else from_parts([next(parts) for _ in part_types(aval)], aval)
            for x, aval in zip(self.items, self.body.types, strict=True)
        ]
        for n in self.body.snapshots:
            operands[n]._is_read_only = isinstance(self.body.traced, Exception)
        return operands

    def _run(self, step: Step, operands: Sequence[Any]) -> None:
        token, body = is_stepping.set(True), self.body
        try:
            # JAX would check a real index as a static one, and know nothing of the masks that keep it in bounds.
            with explained(), body.surroundings(), allowing_overruns(), jax.disable_jit(), _jax.tracing_with(step):
                body.call(operands)
        finally:
            is_stepping.reset(token)

    def _hurry(self, step: Step, operands: Sequence[Any]) -> None:
        """Interpret the traced body if there is one, which is many times faster than running its Python."""
        traced = self.body.traced
        constants = [] if isinstance(traced, Exception) else traced.consts
        if not self.has_tried_whole:
            self.has_tried_whole, self.whole = True, self._converted(step, traced, operands)
        if self.whole is None:
            self._run(step, operands)
        else:
            step.run(self.whole, [*constants, *operands])

    def _converted(self, step: Step, traced: Any, operands: Sequence[Any]) -> Converted | None:
        if isinstance(traced, Exception) or step.core.has_peers or not _is_self_contained(traced):
            return None
        jaxpr, constants = _jax.without_constants(traced)
        try:
            with self.body.surroundings():
                return step.convert(lambda cx, items: cx.inline(jaxpr, items), [*constants, *operands], ())
        except TilaxError:  # Its Python will raise that too, at the right point, if eager mode has the same limit.
            return None

    def _place(self, walk: Walk, point: tuple[int, ...]) -> str:
        if not self.body.is_kernel:
            return f"This happened at step {point} of a pipeline."
        places = [f"at grid point {point}"] if point or not walk.core.has_peers else []
        places += [f"on core {walk.core_index}"] * walk.core.has_peers
        places += [f"in element {', '.join(map(str, walk.batch))} of vmap"] * bool(walk.batch)
        return f"This happened in {walk.name}, {', '.join(places)}."


def _is_self_contained(traced: _jax.ClosedJaxpr) -> bool:
    """Whether it has nothing that `Step` refuses."""
    if any(isinstance(x, jax.core.Tracer | jax.Ref) for x in traced.consts):
        return False
    return not any(
        eqn.params.get("remote") or isinstance(eqn.params.get("memory_space"), Global) for eqn in all_equations(traced)
    )
