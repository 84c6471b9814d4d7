"""A JAX trace that runs each primitive as soon as it is bound, by its frontend rule and the interpreter.

Arrays stay real arrays. Only Refs belong to the trace.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from tilax import _jax
from tilax.backends.interpreter.machine import Machine, Memory
from tilax.compat.patches import wrap
from tilax.errors import KernelError, Location, caller_location, is_user_code
from tilax.frontend.converter import Bounds, Converter, Equation, GridPoint, Item
from tilax.frontend.semaphores import assert_drained
from tilax.frontend.values import assemble, part_types
from tilax.frontend.views import View
from tilax.ir import Block, Buffer, DType, Value
from tilax.ir.numerics import Array
from tilax.ir.values import Space
from tilax.language.memory import holds_semaphores
from tilax.language.names import Named
from tilax.language.scoped import BarrierSpace, Global, end_scope_p
from tilax.language.semaphores import wait_p
from tilax.language.tpu.copies import copy_wait_p
from tilax.language.views import describe
from tilax.stepping import refusals
from tilax.stepping.arrays import from_parts, to_parts
from tilax.stepping.indices import allow_real_indices
from tilax.stepping.silence import is_silent


class Ref(jax.core.Tracer, Named):
    """A Ref of a body that runs eagerly. It keeps its memory, so it can be read after the kernel has failed."""

    def __init__(self, step: "Step", aval: _jax.Aval, view: View, machine: Machine) -> None:
        super().__init__(step, aval)
        self.name = view.name
        self._step, self._view, self._machine = step, view, machine
        self._is_read_only = False
        self._is_skipped = False  # Whether it is a buffer that a running pipeline does without.

    def __getitem__(self, index: Any) -> Any:
        with self._readable():
            return super().__getitem__(index)

    def _readable(self) -> Any:
        return _jax.tracing_with(self._step) if _jax.is_outside_traces() else nullcontext()

    def __repr__(self) -> str:
        return _shown(_best_name(self), self, self._step)

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)


def _best_name(ref: Ref) -> str:
    """A kernel that takes `*refs` gives them real names later, which are those of the user's variables."""
    for frame, _ in traceback.walk_stack(sys._getframe()) if ref.name.endswith("]") else ():
        if is_user_code(frame.f_code) and (names := [name for name, x in frame.f_locals.items() if x is ref]):
            return names[0]
    return ref.name


def _shown(name: str, view: Any, step: "Step") -> str:
    with _jax.tracing_with(step):
        try:
            contents = view[...]
        except KernelError as error:
            contents = str(error).partition("\n")[0]
    text = str(contents)
    return f"Ref {name}: {describe(view)} =" + ("\n" if "\n" in text else " ") + text


@functools.cache
def _teach_jax() -> None:
    def show_view(show: Callable[[Any], str], view: Any) -> str:
        ref, _ = _jax.split_view(view)
        return _shown(f"{_best_name(ref)}.at[...]", view, ref._step) if isinstance(ref, Ref) else show(view)

    wrap(_jax.TransformedRef, "__repr__", show_view)
    _jax.register_tracer(Ref)


@dataclass
class Core:
    """What lasts from one grid point to the next, beside the call's own buffers."""

    has_peers: bool = False
    buffers: dict[str, Buffer] = field(default_factory=dict)  # Those of `Converter.lasting_scalar`.
    memory: Memory = field(default_factory=dict)


class _Converter(Converter):
    def __init__(self, step: "Step", loc: Location | None) -> None:
        super().__init__(loc)
        self.point, self.bounds, self._core = step.point, step.bounds, step.core

    def lasting_scalar(self, name: str, dtype: DType, space: Space = "temporary") -> Buffer:
        if name not in self._core.buffers:
            self._core.buffers[name] = buffer = Buffer(name, (), dtype, space)
            self._core.memory[buffer] = np.zeros((), dtype)
        return self._core.buffers[name]


@dataclass(frozen=True)
class Converted:
    """A piece of IR. Its parameters are the parts of the arrays that it takes, and it yields those of its results."""

    block: Block
    types: Sequence[_jax.Aval]
    views: Sequence[View]  # The results that are Refs.


class Step(_jax.Trace):
    """The trace of one run of a body. `machine` holds the values of `point`."""

    def __init__(self, machine: Any, point: GridPoint, bounds: Bounds, known: dict[Hashable, Converted]) -> None:
        super().__init__()
        _teach_jax()
        allow_real_indices()
        self.machine, self.point, self.bounds, self.known = machine, point, bounds, known
        self.core: Core = machine.core

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        with _jax.tracing_with(None):
            return from_parts(to_parts(value, jax.typeof(value)), jax.typeof(value))

    def process_call(self, primitive: Primitive, function: Any, operands: Sequence[Any], params: Any) -> Any:
        return self._call(function, operands)

    def process_custom_jvp_call(self, primitive: Primitive, function: Any, jvp: Any, operands: Any, **_: Any) -> Any:
        return self._call(function, operands)

    def process_custom_vjp_call(self, primitive: Primitive, function: Any, *rest: Any, **_: Any) -> Any:
        return self._call(function, rest[-1])

    def _call(self, function: Any, operands: Sequence[Any]) -> Any:
        with _jax.tracing_with(self):
            return function.call_wrapped(*map(self.stage_value, operands))

    def process_primitive(self, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        if primitive.name == "debug_callback":  # Such as `jax.debug.breakpoint`, which passes it Refs too.
            with _jax.tracing_with(self):
                return [] if is_silent.get() else list(params["callback"](*operands))
        with _jax.tracing_with(None):
            results = self._apply(primitive, operands, params)
        return results if primitive.multiple_results else results[0]

    def _apply(self, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        inputs = tuple(map(jax.typeof, operands))
        found, effects = primitive.abstract_eval(*inputs, **params)
        outputs = tuple(found) if primitive.multiple_results else (found,)
        self._refuse(primitive, operands, params, outputs, effects)
        eq = Equation(primitive, params, inputs, outputs, is_used=True, is_pure=not effects)

        def convert(cx: Converter, items: list[Item]) -> Sequence[Item]:
            if primitive is end_scope_p:  # Its rule looks for the signals in the IR before it.
                assert_drained(cx, operands[0].name, items[0].read(cx, items[0].whole()), None)
            return cx.dispatch(eq, items)

        key = _key(eq)
        converted = self.known.get(key) or self.convert(convert, operands, outputs)
        if key is not None:
            self.known[key] = converted
        try:
            return self.run(converted, operands)
        except KernelError:
            if self.core.has_peers and primitive in (wait_p, copy_wait_p):
                raise refusals.cores_meet(caller_location(), "This wait needs a signal from another core.") from None
            raise

    def _refuse(self, primitive: Primitive, operands: Sequence[Any], params: Any, outputs: Any, effects: Any) -> None:
        for x in operands:
            if isinstance(x, jax.core.Tracer | jax.Ref) and not isinstance(x, Ref):
                raise refusals.hidden_operand(caller_location())
            if isinstance(x, Ref) and x._is_skipped:
                raise refusals.skipped_buffer(x.name, caller_location())
        if params.get("remote"):
            raise refusals.cores_meet(caller_location(), "This reaches another core or device.")
        if any(isinstance(getattr(aval, "memory_space", None), Global) for aval in outputs):
            raise refusals.global_ref(caller_location())
        if self.core.has_peers and primitive.name == "get" and not is_silent.get() and _is_semaphore(operands[0]):
            raise refusals.cores_meet(caller_location(), "This reads a semaphore, which another core may signal.")
        for position in _jax.written_operands(effects):
            if operands[position]._is_read_only:
                raise refusals.written_alias(operands[position].name, caller_location())

    def convert(
        self, emit: Callable[[Converter, list[Item]], Sequence[Item]], operands: Sequence[Any], types: Sequence[Any]
    ) -> Converted:
        """The IR that `emit` makes of these Refs, and of any arrays like the other operands."""
        cx = _Converter(self, caller_location())
        params: list[Value] = []
        items: list[Item] = []
        for x in operands:
            if isinstance(x, Ref):
                items.append(replace(x._view, name=x.name))
            else:
                own = [Value(*part) for part in part_types(jax.typeof(x))]
                items += assemble([jax.typeof(x)], own)
                params += own
        results = list(zip(emit(cx, items), types, strict=False))
        arrays = [(item, aval) for item, aval in results if not isinstance(item, View)]
        yields = cx.flatten([item for item, _ in arrays], [aval for _, aval in arrays])
        views = [item for item, _ in results if isinstance(item, View)]
        return Converted(Block(params=tuple(params), ops=tuple(cx.ops), yields=tuple(yields)), types, views)

    def run(self, converted: Converted, operands: Sequence[Any]) -> list[Any]:
        machine = self.machine.joined([x._machine for x in operands if isinstance(x, Ref)])
        given = [part for x in operands if not isinstance(x, Ref) for part in to_parts(x, jax.typeof(x))]
        parts, views = iter(machine.run(converted.block, given)), iter(converted.views)

        def result(aval: _jax.Aval) -> Any:
            if isinstance(aval, jax.ref.AbstractRef):
                return Ref(self, aval, next(views), machine)
            own: list[Array] = [next(parts) for _ in part_types(aval)]
            return from_parts(own, aval)

        return list(map(result, converted.types))


def _key(eq: Equation) -> Hashable:
    """What decides the IR of a pure equation on arrays. None if that is not known."""
    if not eq.is_pure or any(isinstance(aval, jax.ref.AbstractRef) for aval in eq.inputs + eq.outputs):
        return None
    key = eq.primitive, tuple(eq.params.items()), eq.inputs, _jax.current_settings()
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _is_semaphore(ref: Ref) -> bool:
    aval: _jax.Aval = ref.aval
    return holds_semaphores(aval.memory_space) or isinstance(aval.memory_space, BarrierSpace)
