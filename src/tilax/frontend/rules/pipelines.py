"""A grid within a kernel."""

from dataclasses import replace

from tilax.frontend.converter import EVERY_KIND, Closure, Converter, Equation, Item, rule
from tilax.frontend.grid import GridLoops
from tilax.frontend.transforms import views_and_values
from tilax.ir import Value


@rule("tilax_nested", kinds=EVERY_KIND, compact=True)
def _nested(cx: Converter, eq: Equation, *leaves: Item) -> None:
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
