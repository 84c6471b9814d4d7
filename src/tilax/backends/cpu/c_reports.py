"""Prints the C for printed lines and for the reports of faults."""

from collections.abc import Callable

from tilax import errors
from tilax.backends.cpu.c_elementwise import convert
from tilax.backends.cpu.c_writer import Writer, string
from tilax.backends.cpu.statements import Show
from tilax.ir import Buffer, DType, Value, dtypes, lanes, linearize, ops


def fail(out: Writer, op: ops.Assert, name: Callable[[Value], str]) -> None:
    before, after = errors.report_around(op.summary, op.loc, op.fix, has_cause=bool(op.cause))
    out.line("text t = {0};")
    for part in (before, *op.cause, after):
        _put(out, part, name)
    out.line("return fail_with(call, &t);")


def show(out: Writer, statement: Show) -> None:
    with out.braces():
        out.line("text t = {0};")
        for part in statement.text:
            if isinstance(part, Buffer):
                _put_tile(out, part, 0)
            else:
                _put(out, part, out.name)
        out.line("print_text(call, &t);")


def _put(out: Writer, part: str | Value, name: Callable[[Value], str]) -> None:
    if isinstance(part, Value):
        _put_number(out, name(part), part.dtype)
    elif part:
        visible = part.replace("\0", "\\0")
        out.line(f"put_string(&t, {string(visible)});")


def _put_number(out: Writer, x: str, dtype: DType) -> None:
    wide = dtypes.widened(dtype)
    x = convert(x, dtype, wide, False)
    if dtypes.is_float(wide):
        out.line(f"put_float(&t, {x}, {int(wide == dtypes.FLOAT32)});")
    else:
        out.line(
            f"put_{'bool' if wide == dtypes.BOOL else 'signed' if dtypes.is_signed(wide) else 'unsigned'}(&t, {x});"
        )


def _put_tile(out: Writer, tile: Buffer, axis: int) -> None:
    if axis == len(tile.shape):
        _put_number(out, f"{out.name(tile)}[{out.affine(linearize(lanes(tile.shape), tile.shape))}]", tile.dtype)
        return
    gap = " " if axis == len(tile.shape) - 1 else "\n" * (len(tile.shape) - 1 - axis) + " " * (axis + 1)
    out.line('put_string(&t, "[");')
    with out.braces(f"for (i64 i{axis} = 0; i{axis} < {tile.shape[axis]}; i{axis}++)"):
        out.line(f"if (i{axis}) put_string(&t, {string(gap)});")
        _put_tile(out, tile, axis + 1)
    out.line('put_string(&t, "]");')
