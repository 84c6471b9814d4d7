"""Calls, branches, loops, pipelines, and the place in the grid."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Literal

from tilax import _jax
from tilax.frontend.converter import EVERY_KIND, Closure, Converter, Equation, Item, rule
from tilax.frontend.grid import GridLoops
from tilax.frontend.transforms import views_and_values
from tilax.frontend.values import Array, assemble, part_types, parts
from tilax.frontend.views import Memory, View
from tilax.ir import Affine, Shape, Value, Window, dtypes, lanes, ops


@rule("tilax_program_id")
def _program_id(cx: Converter, eq: Equation) -> Value:
    return cx.point.ids[eq.params["axis"]]


@rule("tilax_num_programs")
def _num_programs(cx: Converter, eq: Equation) -> Value:
    return cx.point.sizes[eq.params["axis"]]


@rule("axis_index")
def _axis_index(cx: Converter, eq: Equation) -> Value:
    name = eq.params["axis_name"]
    if name not in cx.point.names:
        raise cx.unsupported(f"axis_index({name!r}), of an axis outside the grid,")
    return cx.point.ids[cx.point.names.index(name)]


@rule("jit remat2 call closed_call eval_jaxpr composite", kinds=EVERY_KIND, compact=True)
@rule("custom_jvp_call custom_vjp_call custom_vmap_call custom_partitioning", kinds=EVERY_KIND, compact=True)
def _call(cx: Converter, eq: Equation, *operands: Item) -> list[Item]:
    return cx.inline(next(eq.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eq.params), operands)


@rule("platform_index")
def _platform_index(cx: Converter, eq: Equation) -> Value:
    """One kernel serves every device, so it takes the default branch, or else the CPU's."""
    platforms = eq.params["platforms"]
    usable = [n for n, names in enumerate(platforms) if names is None or "cpu" in names]
    if not usable:
        raise cx.unsupported("`platform_dependent` without a default", "Give it a `default` branch.")
    return cx.constant(usable[-1], eq.output.dtype)


@rule("cond", kinds=EVERY_KIND, compact=True)
def _cond(cx: Converter, eq: Equation, index: Value, *operands: Item) -> list[Array]:
    branches = eq.params["branches"]

    def run(n: int) -> list[Value]:
        return cx.flatten(cx.inline(branches[n], operands), eq.outputs)

    def choose(first: int, last: int) -> Sequence[Value]:
        if first == last:
            return run(first)
        middle = (first + last) // 2
        return cx.branch(cx.apply("le", index, middle), lambda: choose(first, middle), lambda: choose(middle + 1, last))

    if (known := cx.known(index)) is not None:
        return assemble(eq.outputs, run(known if 0 <= known < len(branches) else -1))
    # `lax.cond` turns its predicate into an index, and `lax.switch` has clamped its own.
    source = cx.definitions.get(index)
    predicate = source.operands[0] if isinstance(source, ops.Elementwise) and source.function == "convert" else index
    if predicate.dtype == dtypes.BOOL and len(branches) == 2:
        return assemble(eq.outputs, cx.branch(predicate, lambda: run(1), lambda: run(0)))
    return assemble(eq.outputs, choose(0, len(branches) - 1))


@rule("while", kinds=EVERY_KIND, compact=True)
def _while(cx: Converter, eq: Equation, *operands: Item) -> list[Array]:
    test, body = eq.params["cond_jaxpr"], eq.params["body_jaxpr"]
    split, end = eq.params["cond_nconsts"], eq.params["cond_nconsts"] + eq.params["body_nconsts"]
    test_constants, body_constants, inits = operands[:split], operands[split:end], list(operands[end:])

    def holds(carried: Sequence[Array]) -> Value:
        return cx.flatten(cx.inline(test, [*test_constants, *carried]), test.out_avals)[0]

    def advance(carried: Sequence[Array]) -> list[Array]:
        return cx.inline(body, [*body_constants, *carried])

    if 0 in test.out_avals[0].shape:
        return inits
    if test.out_avals[0].shape:
        return _while_any(cx, eq.outputs, holds, advance, inits)
    if counted := _counted(test, body):
        position, limit = counted
        bound = cx.literal(limit.val, limit.aval) if isinstance(limit, Literal) else [*test_constants, *inits][limit]
        start = inits.pop(position)
        others = eq.outputs[:position] + eq.outputs[position + 1 :]

        def count(counter: Value, *values: Value) -> list[Value]:
            carried = assemble(others, values)
            carried.insert(position, cx.convert(cx.index(counter, (), dtypes.widened(start.dtype)), start.dtype))
            results = advance(carried)
            del results[position]
            return cx.flatten(results, others)

        assert isinstance(bound, Value)
        end = cx.apply("max", start, bound)
        # Between 64-bit bounds that are far apart and in the wrong order, the number of trips would wrap.
        upper = end if start.dtype == dtypes.INT64 else bound
        results = assemble(others, cx.loop(cx.affine(start), cx.affine(upper), count, cx.flatten(inits, others)))
        results.insert(position, end)
        return results

    def step(*values: Value) -> list[Value]:
        results = advance(assemble(eq.outputs, values))
        return [holds(results), *cx.flatten(results, eq.outputs)]

    return assemble(eq.outputs, cx.loop_while(holds(inits), step, cx.flatten(inits, eq.outputs)))


def _while_any(
    cx: Converter,
    avals: Sequence[_jax.Aval],
    test: Callable[[Sequence[Array]], Value],
    advance: Callable[[Sequence[Array]], list[Array]],
    inits: Sequence[Array],
) -> list[Array]:
    """A loop under `vmap`: each batch element keeps its values once its own test fails."""

    def any_of(runs: Value) -> Value:
        return cx.reshape(cx.reduce("or", runs, range(len(runs.shape))), ())

    def step(runs: Value, *values: Value) -> list[Value]:
        results = cx.flatten(advance(assemble(avals, values)), avals)
        kept = [cx.select(cx.broadcast(runs, old.shape), new, old) for new, old in zip(results, values, strict=True)]
        runs = test(assemble(avals, kept))
        return [any_of(runs), runs, *kept]

    first = test(inits)
    return assemble(avals, cx.loop_while(any_of(first), step, [first, *cx.flatten(inits, avals)])[1:])


def _counted(closed_test: _jax.ClosedJaxpr, closed_body: _jax.ClosedJaxpr) -> tuple[int, Any] | None:
    """Recognise `while i < n: ...; i += 1`, where nothing changes `n`.

    Returns the position of `i` among the carried values, and `n`: a literal, or a position among the test's operands.
    """
    test, body = _jax.open_jaxpr(closed_test)[0], _jax.open_jaxpr(closed_body)[0]
    if [eqn.primitive.name for eqn in test.eqns] != ["lt"] or test.outvars[0] is not test.eqns[0].outvars[0]:
        return None
    counter, limit = test.eqns[0].invars
    count = len(body.outvars)
    tested, before = test.invars[len(test.invars) - count :], body.invars[len(body.invars) - count :]
    dtype = counter.aval.dtype
    if counter not in tested or not dtypes.is_integer(dtype) or dtype == dtypes.UINT64 or limit in test.constvars:
        return None
    if limit in tested and body.outvars[tested.index(limit)] is not before[tested.index(limit)]:
        return None
    position = tested.index(counter)
    for eqn in body.eqns:
        if eqn.primitive.name == "add" and eqn.outvars[0] is body.outvars[position]:
            steps = [atom for atom in eqn.invars if atom is not before[position]]
            if len(steps) == 1 and isinstance(steps[0], Literal) and steps[0].val == 1:
                return position, limit if isinstance(limit, Literal) else test.invars.index(limit)
    return None


@rule("scan", kinds=EVERY_KIND, compact=True)
def _scan(cx: Converter, eq: Equation, *operands: Item) -> list[Array]:
    body, length = eq.params["jaxpr"], eq.params["length"]
    split, count = _jax.scan_counts(eq.params)
    constants, inits, scanned = operands[:split], operands[split : split + count], operands[split + count :]
    carried_types, stacked_types = eq.outputs[:count], eq.outputs[count:]
    if length == 0:
        return [*inits, *assemble(stacked_types, ())]
    if any(isinstance(x, View) for x in scanned):
        raise cx.unsupported("Scanning over a Ref", "Scan over jnp.arange(n), and index the Ref in the body.")
    stacks = [
        Memory.allocate(cx, "stacked", shape, dtype, zeroed=False)
        for aval in stacked_types
        for shape, dtype in part_types(aval)
    ]

    def step(counter: Value, *values: Value) -> list[Value]:
        row = length - 1 - Affine.of(counter) if eq.params["reverse"] else Affine.of(counter)
        rows = [cx.reindex(part, _row(part.shape, row)) if part.shape else part for x in scanned for part in parts(x)]
        arguments = [*constants, *assemble(carried_types, values), *assemble(body.in_avals[split + count :], rows)]
        results = cx.inline(body, arguments)
        for stack, value in zip(stacks, (part for y in results[count:] for part in parts(y)), strict=True):
            stack.write(cx, _row(stack.shape, row), value)
        return cx.flatten(results[:count], carried_types)

    last = cx.loop(0, length, step, cx.flatten(inits, carried_types))
    return assemble(eq.outputs, [*last, *(stack.read(cx, stack.whole()) for stack in stacks)])


def _row(shape: Shape, position: Affine) -> Window:
    return Window(shape[1:], (position if shape[0] > 1 else Affine(), *lanes(shape[1:])))


@rule("tilax_nested", kinds=EVERY_KIND, compact=True)
def _nested(cx: Converter, eq: Equation, *leaves: Item) -> None:
    """A pipeline: a grid within a kernel."""
    views, values = views_and_values(cx, eq, leaves)
    sizes, starts, lengths, outer_indices, outer_sizes, captured, captured_by_maps = values
    program, count = eq.params["program"], len(eq.params["program"].inputs)
    operands = tuple(
        replace(operand, name=view.name, index_map=Closure(operand.index_map, items))
        for operand, view, items in zip(program.operands, views, captured_by_maps, strict=True)
    )
    # An input in the memory of an output is staged as an aliased input of a call is.
    outputs = {view.buffer_below: n for n, view in enumerate(views[count:]) if view.buffer_below}
    aliases = tuple(
        (n, outputs[view.buffer_below]) for n, view in enumerate(views[:count]) if view.buffer_below in outputs
    )
    program = replace(
        program,
        body=Closure(program.body, captured),
        inputs=operands[:count],
        outputs=operands[count:],
        aliases=aliases,
    )
    outer = cx.point
    # A `GridLoops` keeps named axes in view, so the enclosing grid goes in under names that no user can give.
    named = {(_enclosing, "index", axis): x for axis, x in enumerate(outer_indices)}
    named |= {(_enclosing, "size", axis): x for axis, x in enumerate(outer_sizes)}
    cx.point = replace(outer, ids=(*outer.ids, *named.values()), names=(*outer.names, *named))
    nest = GridLoops(cx, program, views, lengths, starts)
    cx.point = replace(cx.point, sizes=tuple(sizes))
    nest.emit()
    cx.point = outer


@rule("tilax_enclosing_grid")
def _enclosing(cx: Converter, eq: Equation) -> Value:
    return cx.point.ids[cx.point.names.index((_enclosing, eq.params["what"], eq.params["axis"]))]
