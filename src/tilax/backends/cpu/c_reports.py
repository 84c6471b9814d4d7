"""Prints the C for printed lines and for the reports of faults."""

from collections.abc import Callable, Iterable

from tilax import errors, formats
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
        for part, spec in formats.with_specs(statement.text):
            if isinstance(part, Buffer):
                _put_tile(out, part, spec, 0)
            elif isinstance(part, Value):
                _put_number(out, out.name(part), part.dtype, spec)
            else:
                _put(out, part)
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
    wide, x = dtypes.widened(dtype), _widened(x, dtype)
    if dtypes.is_float(wide):
        return "%s", f"FLOAT_TEXT({x}, {int(wide == dtypes.FLOAT32)})"
    if wide == dtypes.BOOL:
        return "%s", f'{x} ? "True" : "False"'
    return ("%lld", f"(long long){x}") if dtypes.is_signed(wide) else ("%llu", f"(unsigned long long){x}")


def _widened(x: str, dtype: DType) -> str:
    wide = dtypes.widened(dtype)
    x = convert(x, dtype, wide, False)
    return f"widen_exactly({x})" if wide == dtypes.FLOAT32 else x


def _put(out: Writer, part: str | tuple[str, DType]) -> None:
    out.line(f"put(&t, {_printf_arguments([part])});")


def _put_number(out: Writer, x: str, dtype: DType, spec: str) -> None:
    """The user's spec reaches C only as numbers, and as a fill that is never a format."""
    if not spec:
        _put(out, (x, dtype))
        return
    layout, wide = formats.parse(spec), dtypes.widened(dtype)
    if layout is None:
        raise errors.InternalError(f"the frontend let the format spec {spec!r} by")
    letters = [ord(letter or "\0") for letter in (layout.align, layout.sign, layout.group, layout.kind)]
    precision = -1 if layout.precision is None else layout.precision
    numbers = [*letters, int(layout.drops_sign_of_zero), int(layout.is_alternate), layout.width, precision]
    start = f"&t, &(format_spec){{{string(layout.fill)}, {', '.join(map(str, numbers))}}}"
    x = f"({x} ? 1 : 0)" if wide == dtypes.BOOL else _widened(x, dtype)
    if dtypes.is_float(wide) or layout.kind not in ("", *"bdoxX"):
        out.line(f"put_float({start}, {x});")
    else:
        out.line(f"put_integer({start}, {x}, {int(dtypes.is_signed(wide))});")


def _put_tile(out: Writer, tile: Buffer, spec: str, axis: int) -> None:
    if axis == len(tile.shape):
        _put_number(out, f"{out.name(tile)}[{out.affine(linearize(lanes(tile.shape), tile.shape))}]", tile.dtype, spec)
        return
    gap = " " if axis == len(tile.shape) - 1 else "\n" * (len(tile.shape) - 1 - axis) + " " * (axis + 1)
    _put(out, "[")
    with out.braces(f"for (i64 i{axis} = 0; i{axis} < {tile.shape[axis]}; i{axis}++)"):
        out.line(f"if (i{axis}) put(&t, {string(gap)});")
        _put_tile(out, tile, spec, axis + 1)
    _put(out, "]")
