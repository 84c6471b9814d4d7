"""Prints the C for printed lines and for the reports of faults."""

from collections.abc import Callable, Iterable

from tilax import errors
from tilax.backends.cpu.c_elementwise import convert
from tilax.backends.cpu.c_writer import Writer, string
from tilax.backends.cpu.statements import Show
from tilax.ir import Buffer, DType, Value, dtypes, lanes, linearize, ops


def fail(out: Writer, op: ops.Assert, name: Callable[[Value], str]) -> None:
    before, after = errors.report_around(op.summary, op.loc, op.fix, has_cause=bool(op.cause))

    def arguments(parts: ops.Cause) -> str:
        return _printf_arguments((name(part), part.dtype) if isinstance(part, Value) else str(part) for part in parts)

    if any(isinstance(part, tuple) for part in op.cause):
        out.line("text t = {0};")
        for part in before, *op.cause, after:
            condition, *pieces = part if isinstance(part, tuple) else (None, part)
            test = f"if ({name(condition)}) " if isinstance(condition, Value) else ""
            out.line(f"{test}put(&t, {arguments(tuple(pieces))});")
        out.line('fail(call, "%.*s", (int)t.size, t.data ? t.data : "");')
        out.line("free(t.data);")
    else:
        out.line(f"fail(call, {arguments((before, *op.cause, after))});")
    out.line("return 1;")


def show(out: Writer, statement: Show) -> None:
    with out.braces():
        out.line("text t = {0};")
        for part in statement.text:
            if isinstance(part, Buffer):
                _put_tile(out, part, 0)
            else:
                _put(out, part if isinstance(part, str) else (out.name(part), part.dtype))
        out.line("print_text(call, &t);")


def _printf_arguments(parts: Iterable[str | tuple[str, DType]]) -> str:
    """A format and its values. Each part is plain text, or an expression with its type."""
    template, values = "", []
    for part in parts:
        if isinstance(part, str):
            template += part.replace("\0", "\\0").replace("%", "%%")
        else:
            conversion, value = _conversion(*part)
            template += conversion
            values.append(value)
    return ", ".join([string(template), *values])


def _conversion(x: str, dtype: DType) -> tuple[str, str]:
    wide = dtypes.widened(dtype)
    x = convert(x, dtype, wide, False)
    if dtypes.is_float(wide):
        return "%s", f"FLOAT_TEXT({x}, {int(wide == dtypes.FLOAT32)})"
    if wide == dtypes.BOOL:
        return "%s", f'{x} ? "True" : "False"'
    return ("%lld", f"(long long){x}") if dtypes.is_signed(wide) else ("%llu", f"(unsigned long long){x}")


def _put(out: Writer, part: str | tuple[str, DType]) -> None:
    out.line(f"put(&t, {_printf_arguments([part])});")


def _put_tile(out: Writer, tile: Buffer, axis: int) -> None:
    if axis == len(tile.shape):
        _put(out, (f"{out.name(tile)}[{out.affine(linearize(lanes(tile.shape), tile.shape))}]", tile.dtype))
        return
    gap = " " if axis == len(tile.shape) - 1 else "\n" * (len(tile.shape) - 1 - axis) + " " * (axis + 1)
    _put(out, "[")
    with out.braces(f"for (i64 i{axis} = 0; i{axis} < {tile.shape[axis]}; i{axis}++)"):
        out.line(f"if (i{axis}) put(&t, {string(gap)});")
        _put_tile(out, tile, axis + 1)
    _put(out, "]")
