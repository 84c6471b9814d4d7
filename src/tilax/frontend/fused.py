"""The operands of a fused call, as views that compute.

A producer is evaluated wherever the kernel reads, and a consumer wherever it writes. Blocks, edges, masks and copies
need no care, as they all come down to windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal

from tilax import _jax
from tilax.frontend.converter import Converter, Equation, Item
from tilax.frontend.rules.shapes import clamped
from tilax.frontend.views import Reshaped, View, bounds
from tilax.ir import Affine, Lane, Shape, Value, Window, dtypes
from tilax.ir.builder import extent
from tilax.ir.values import broadcast_shapes
from tilax.tracing.jaxprs import variables
from tilax.tracing.program import Fused, Program

Index: TypeAlias = tuple[Affine, ...]


def open_fused(program: Fused, arrays: Sequence[View]) -> tuple[Program, list[View]]:
    """The call within, and its operands and results as views of `arrays`."""
    graph = _Graph(program, arrays)
    call = graph.call
    inner: Program = call.params["program"]
    names = [*["a grid size"] * inner.num_scalars, *(operand.name for operand in inner.operands)]
    views: list[View] = []
    for n, (name, atom) in enumerate(zip(names, [*call.invars, *call.outvars], strict=True)):
        is_input, aval = n < len(call.invars), atom.aval
        if is_input and not isinstance(atom, Literal) and atom in graph.inputs:
            views.append(replace(graph.inputs[atom], name=name))
        elif not is_input and not graph.consumers(atom):
            views.append(replace(graph.outputs[atom], name=name))
        else:
            views.append((Produced if is_input else Consumed)(name, aval.shape, aval.dtype, graph, atom))
    return inner, views


class _Graph:
    def __init__(self, program: Fused, arrays: Sequence[View]) -> None:
        jaxpr, _ = _jax.open_jaxpr(program.graph)
        self.eqns = jaxpr.eqns
        self.call = next(eqn for eqn in jaxpr.eqns if "program" in eqn.params)
        self.inputs = dict(zip(jaxpr.invars, arrays, strict=False))
        self.outputs = dict(zip(jaxpr.outvars, arrays[len(jaxpr.invars) :], strict=True))
        self.definitions = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def consumers(self, result: Any) -> list[_jax.Eqn]:
        reached, found = {result}, []
        for eqn in self.eqns:
            if not reached.isdisjoint(variables(eqn.invars)):
                reached.update(eqn.outvars)
                found.append(eqn)
        return found


@dataclass(frozen=True)
class Produced(View):
    graph: _Graph
    atom: Any

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        value = _Evaluator(cx, self.graph, window.shape).at(self.atom, window.index)
        if not window.is_total:
            value = cx.select(cx.active(window), value, cx.constant(0, self.dtype))
        return cx.broadcast(value, window.shape)


@dataclass(frozen=True)
class Consumed(View):
    """It keeps nothing, so a block that the kernel reads back must be staged."""

    graph: _Graph
    atom: Any
    is_write_only = True

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        return cx.full(window.shape, 0, self.dtype)

    def write(self, cx: Converter, window: Window, value: Item) -> None:
        evaluator, places, reshaped = _Evaluator(cx, self.graph, window.shape), {self.atom: window.index}, set()
        values = evaluator.consumed
        values[self.atom] = value
        for eqn in self.graph.consumers(self.atom):
            (result,), source = eqn.outvars, next(x for x in variables(eqn.invars) if x in places)
            index, name = places[source], eqn.primitive.name
            if name == "transpose":
                index = tuple(index[axis] for axis in eqn.params["permutation"])
            elif name in RESHAPES:
                index = evaluator.reshaped(index, source.aval.shape, result.aval.shape)
            if name in RESHAPES or source in reshaped:
                reshaped.add(result)
            places[result] = index
            values[result] = values[source] if name in ("transpose", *RESHAPES) else evaluator.at(result, index)
        for var, index in places.items():
            if var in self.graph.outputs:
                place = window if var in reshaped else replace(window, index=index)
                self.graph.outputs[var].write(cx, place, values[var])


RESHAPES = ("reshape", "squeeze", "expand_dims", "broadcast_in_dim")  # The last only where it adds no element.


class _Evaluator:
    """Computes variables of the graph for the lanes of one access. Inactive lanes may hold anything."""

    def __init__(self, cx: Converter, graph: _Graph, shape: Shape) -> None:
        self.cx, self.graph, self.shape = cx, graph, shape
        self.consumed: dict[Any, Value] = {}  # What is being stored, and what has been made of it.
        self.known: dict[tuple[Any, Index], Value] = {}

    def at(self, atom: Any, index: Index) -> Value:
        if isinstance(atom, Literal):
            value = self.cx.literal(atom.val, atom.aval)
            assert isinstance(value, Value)
            return value
        if atom in self.consumed:
            return self.consumed[atom]
        index = tuple(x if n > 1 else Affine() for x, n in zip(index, atom.aval.shape, strict=False))
        if (atom, index) not in self.known:
            if atom in self.graph.inputs:
                self.known[atom, index] = self._load(self.graph.inputs[atom], index)
            else:
                eqn = self.graph.definitions[atom]
                with self.cx.at(_jax.equation_location(eqn, None)):
                    self.known[atom, index] = self._compute(eqn, index)
        return self.known[atom, index]

    def _load(self, array: View, index: Index) -> Value:
        """Only as many lanes as differ. They are read in the array's own order, as backends transpose quickly."""
        shape = broadcast_shapes(*(extent(x, self.shape) for x in index))
        order = list(dict.fromkeys(axis for x in index for axis in x.lanes))
        if order == sorted(order) or any(not x.without_lanes().is_scalar for x in index):
            order = list(range(len(shape)))
        index = tuple(x.substitute(lambda a: Lane(order.index(a.axis)) if isinstance(a, Lane) else a) for x in index)
        read = tuple(shape[axis] for axis in order)
        guards = tuple(guard for x, size in zip(index, array.shape, strict=True) for guard in bounds(x, size, read))
        return self.cx.broadcast(array.read(self.cx, Window(read, index, guards)), shape, order)

    def reshaped(self, index: Index, shape: Shape, other: Shape) -> Index:
        """Where the element at `index` of `shape` lies in the shape `other`."""
        view = Reshaped("", shape, dtypes.BOOL, View("", other, dtypes.BOOL))
        return view.on_parent(self.cx, Window(self.shape, index)).index

    def _compute(self, eqn: _jax.Eqn, index: Index) -> Value:
        cx, params, (result,) = self.cx, eqn.params, eqn.outvars
        match eqn.primitive.name:
            case "iota":
                position = index[params["dimension"]]
                return cx.convert(cx.index(position, extent(position, self.shape), dtypes.INT32), result.aval.dtype)
            case "broadcast_in_dim":
                index = tuple(index[axis] for axis in params["broadcast_dimensions"])
            case "transpose":
                index = tuple(index[params["permutation"].index(axis)] for axis in range(len(index)))
            case "rev":
                sizes = enumerate(zip(index, result.aval.shape, strict=True))
                index = tuple(n - 1 - x if axis in params["dimensions"] else x for axis, (x, n) in sizes)
            case "slice":
                steps = zip(index, params["start_indices"], params["strides"] or [1] * len(index), strict=True)
                index = tuple(x * stride + start for x, start, stride in steps)
            case "dynamic_slice":
                room = (n - m for n, m in zip(eqn.invars[0].aval.shape, result.aval.shape, strict=True))
                starts = (clamped(cx, self.at(x, ()), most) for x, most in zip(eqn.invars[1:], room, strict=True))
                index = tuple(x + start for x, start in zip(index, starts, strict=True))
            case "reshape" | "squeeze" | "expand_dims":
                index = self.reshaped(index, result.aval.shape, eqn.invars[0].aval.shape)
            case _:
                operands = [self.at(x, index) for x in eqn.invars]
                shape = broadcast_shapes(*(x.shape for x in operands))
                inputs, outputs = (
                    tuple(jax.core.ShapedArray(shape, x.aval.dtype) for x in xs) for xs in (eqn.invars, [result])
                )
                value: Value = cx.dispatch(Equation(eqn.primitive, params, inputs, outputs, True, True), operands)[0]
                return value
        return self.at(eqn.invars[0], index)
