"""Draws the lines of a kernel that compute values.

Every result is exact in any order of evaluation. Integers wrap. Floats hold whole numbers, each with a known bound
that its type represents exactly, and are brought back into range before an op could pass it.
"""

import itertools
import math
from dataclasses import dataclass, replace

from hypothesis import strategies as st

EXACT_UP_TO = {"f32": 2**24, "bf16": 2**8, "f16": 2**11, "f64": 2**24, "f8": 2**4}
COMPUTED_AS = {"f8": "f32", "i4": "i32"}  # These are only stored.
SMALL = 8  # No float in an input is larger.


@dataclass(frozen=True)
class Tile:
    name: str
    shape: tuple
    dtype: str
    bound: int = 0  # Of a float's magnitude.

    def __str__(self):
        return self.name


@dataclass(frozen=True)
class Counter:
    """An int32 scalar in `range(limit)`."""

    name: str
    limit: int


def is_float(dtype):
    return dtype in EXACT_UP_TO


def listed(items):
    """The text of a tuple."""
    items = list(map(str, items))
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class Values:
    """`value(shape, dtype)` emits lines that make such a tile from what is in scope. First choices are the simplest."""

    def __init__(self, draw, dtypes, sizes, largest):
        self.draw, self.dtypes, self.sizes, self.largest = draw, dtypes, sizes, largest
        self.lines, self.indent, self.tiles, self.counters = [], 1, [], []
        self._serials = itertools.count()

    def number(self, low, high):
        return self.draw(st.integers(low, high)) if low < high else low

    def pick(self, options):
        return options[self.number(0, len(options) - 1)]

    def one_in(self, n):
        return self.number(1, n) == n

    def fresh(self, prefix):
        """The prefix must not be that of a dtype: a counter named `i8` would hide the type."""
        return f"{prefix}{next(self._serials)}"

    def emit(self, line):
        self.lines.append("    " * self.indent + line)

    def let(self, text, shape, dtype, bound=1):
        tile = Tile(self.fresh("v"), tuple(shape), dtype, bound if is_float(dtype) else 0)
        self.emit(f"{tile} = {text}")
        self.tiles.append(tile)
        return tile

    def dtype(self):
        dtype = self.pick(self.dtypes)
        return COMPUTED_AS.get(dtype, dtype)

    def size(self, beside=()):
        """The size of an axis to add to a shape."""
        return self.pick([n for n in self.sizes if n * math.prod(beside) <= self.largest] or [1])

    def shape(self, ranks=(2, 1, 2, 2, 3, 2, 1, 2, 3, 0)):
        shape = ()
        for _ in range(self.pick(ranks)):
            shape += (self.size(shape),)
        return shape

    def within(self, x, bound):
        if x.bound <= bound:
            return x
        n = min(bound, 13)
        clipped = f"jnp.minimum(jnp.maximum({x}, {x.dtype}({-n})), {x.dtype}({n}))"
        return self.let(self.pick([f"jnp.fmod({x}, {x.dtype}({n + 1}))", clipped]), x.shape, x.dtype, n)

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.dtype in COMPUTED_AS:
            wide = COMPUTED_AS[x.dtype]
            return self.cast(self.let(f"{x}.astype({wide})", x.shape, wide, x.bound), dtype)
        if dtype == "bool":
            return self.let(f"{x} > {x.dtype}({self.number(0, 3)})", x.shape, dtype)
        if dtype in COMPUTED_AS:
            x = self.cast(x, COMPUTED_AS[dtype])
        if is_float(dtype) and not is_float(x.dtype):
            small = x if x.dtype == "bool" else f"({x} % {x.dtype}(7))"
            return self.let(f"{small}.astype({dtype})", x.shape, dtype, 6)
        if is_float(x.dtype) and not is_float(dtype) and dtype != "i32":
            x = self.cast(x, "i32")
        x = self.within(x, EXACT_UP_TO.get(dtype, 2**24))
        return self.let(f"{x}.astype({dtype})", x.shape, dtype, x.bound)

    def index(self, limit):
        """The text of a scalar in `range(limit)`."""
        kind = self.pick(["constant", "counter", "counter", "counter", "counter", "data"]) if limit > 1 else "constant"
        if kind == "data":
            return f"{self.value((), 'i32', 0)} % {limit}"
        if kind == "constant" or not self.counters:
            return str(self.number(0, limit - 1))
        i, j = self.pick(self.counters[::-1]), self.pick(self.counters)
        options = [f"jnp.minimum({i.name}, i32({limit - 1}))", f"({i.name} + 2 * {j.name} + 1) % {limit}"]
        if i.limit <= limit:
            options = [i.name, f"{i.name} * {limit // i.limit}", f"{limit - 1} - {i.name}", f"{i.name} // 2", *options]
        return self.pick(options)

    def condition(self):
        if not self.counters or self.one_in(5):
            return str(self.value((), "bool", 1))
        i, j = self.pick(self.counters[::-1]), self.pick(self.counters)
        forms = ["{i} == 0", "{i} == {last}", "{i} <= {j}", "{i} > 0", "{i} < {last}", "{i} != 1", "{i} % 2 == 0"]
        forms += ["({i} == 0) & ({j} == 0)", "({i} == {last}) | ({j} < 1)", "2 * {i} + 1 >= 3 * {j}", "{i} == {j} + 1"]
        return self.pick(forms).format(i=i.name, j=j.name, last=i.limit - 1)

    def value(self, shape, dtype, depth=2):
        makers = [self.read, self._reuse, self.read, self._reuse, self._iota, self._constant]
        if depth:
            makers = [self.read, self._reuse, *[self._elementwise] * 5, self._select, self._reduce, self._reduce]
            makers += [self._dot] * 2 * (len(shape) <= 3)
            if shape:
                makers += [self._broadcast, self._transpose, self._slice, self._join, self._cumulative, self._take]
        return self.cast(self.pick(makers)(tuple(shape), COMPUTED_AS.get(dtype, dtype), depth - 1), dtype)

    def read(self, shape, dtype, depth):
        """A tile of `shape` and of any type, from memory."""
        raise NotImplementedError

    def stretched(self, x, shape, sizes):
        """`x`, reshaped to `sizes` and then broadcast."""
        return (
            x
            if x.shape == shape
            else self.let(f"jnp.broadcast_to({x}.reshape({sizes}), {shape})", shape, x.dtype, x.bound)
        )

    def _operand(self, shape, dtype, depth):
        """One that broadcasts to `shape`."""
        return self.value(self.pick([shape, shape, (), tuple(self.pick([n, 1]) for n in shape)]), dtype, depth)

    def _numeric(self, dtype):
        dtype = self.dtype() if self.one_in(4) else dtype
        return "i32" if dtype == "bool" else dtype

    def _reuse(self, shape, dtype, depth):
        known = [x for x in self.tiles[::-1] if x.shape == shape]
        return self.pick(known) if known else self.read(shape, dtype, depth)

    def _constant(self, shape, dtype, depth):
        n = self.number(0, 3)
        return self.let(f"jnp.full({shape}, {n}, {dtype})", shape, dtype, 3)

    def _iota(self, shape, dtype, depth):
        axis = self.number(0, len(shape) - 1)
        lanes = f"lax.broadcasted_iota(i32, {shape}, {axis})" if shape else "jnp.full((), 1, i32)"
        if dtype == "bool":
            return self.let(f"{lanes} {self.pick(['<', '>=', '=='])} {self.index(max(shape, default=2))}", shape, dtype)
        if shape and self.one_in(3):
            return self.divided_range(shape)
        return self.let(f"{lanes} * {self.pick([1, -1, 3, 2**30])} + {self.index(8)}", shape, "i32")

    def divided_range(self, shape):
        """The quotients or remainders, floored or truncated, of a range that starts below zero."""
        lanes = f"lax.broadcasted_iota(i32, {shape}, {len(shape) - 1 - self.number(0, len(shape) - 1)})"
        start = self.pick([64, 16, 32, 8, 3, 256, f"16 * ({self.index(4)})", f"64 * ({self.index(2)}) - 64"])
        x, divisor = f"({lanes}{self.pick(['', '', '', ' * 2'])} - {start})", self.pick([8, 4, 2, 16, 3, -4, 64])
        forms = ["{} // i32({})", "{} % i32({})", "lax.div({}, i32({}))", "lax.rem({}, i32({}))"]
        return self.let(self.pick(forms).format(x, divisor), shape, "i32")

    def _elementwise(self, shape, dtype, depth):
        if dtype == "bool":
            inner = self.dtype()
            signs = ["&", "|", "^"] if inner == "bool" else ["<", "<=", "==", "!=", ">"]
            x, y = self.value(shape, inner, depth), self._operand(shape, inner, depth)
            return self.let(f"{x} {self.pick(signs)} {y}", shape, dtype)
        t = self._numeric(dtype)
        forms = ["{x} + {y}", "{x} * {y}", "{x} - {y}", "jnp.maximum({x}, {y})", "jnp.minimum({y}, {x})", "{y} - {x}"]
        forms += ["-{x}", "jnp.abs({x})", "jnp.sign({x})"]
        if is_float(t):
            forms += ["jnp.floor({x} * {t}(0.25))", "jnp.rint({x} * {t}(0.5))"]
        else:
            forms += ["{x} ^ {y}", "{x} & ~{y}", "{x} << ({y} & {t}(7))", "{x} >> ({y} & {t}(7))", "{x} // {t}(3)"]
            forms += ["{x} // (({y} & {t}(7)) + {t}(1))", "{x} % (({y} & {t}(7)) + {t}(1))"]
        form, x = self.pick(forms), self.value(shape, t, depth)
        y = self._operand(shape, t, depth) if "{y}" in form else replace(x, bound=0)
        limit, combine = EXACT_UP_TO.get(t, 0), math.prod if form == "{x} * {y}" else sum
        if combine([x.bound, y.bound]) > limit:
            x, y = (self.within(z, math.isqrt(limit)) for z in (x, y))
        return self.let(form.format(x=x, y=y, t=t), shape, t, combine([x.bound, y.bound]))

    def _select(self, shape, dtype, depth):
        mask, x, y = (
            self._operand(shape, "bool", depth),
            self.value(shape, dtype, depth),
            self._operand(shape, dtype, 0),
        )
        return self.let(f"jnp.where({mask}, {x}, {y})", shape, dtype, max(x.bound, y.bound))

    def _summable(self, x, terms):
        if is_float(x.dtype) and terms * 2 > EXACT_UP_TO[x.dtype]:
            x = self.cast(x, "f32")
        return self.within(x, EXACT_UP_TO.get(x.dtype, 0) // terms)

    def _reduce(self, shape, dtype, depth):
        keeps = 1 in shape and self.one_in(2)
        axis, n = shape.index(1) if keeps else len(shape) - self.number(0, len(shape)), self.size(shape)
        whole, axes = (*shape[:axis], n, *shape[axis + keeps :]), axis
        if not keeps and self.one_in(4):
            whole, axes = (self.size(whole), *whole), (0, axis + 1)
        name = self.pick(["sum", "max", "sum", "min", *["argmax", "argmin"] * (axes == axis)])
        x, terms = self.value(whole, self._numeric(dtype), depth), math.prod(whole) // math.prod(shape)
        if name == "sum":
            x = self._summable(x, terms)
            return self.let(f"jnp.sum({x}, {axes}, {x.dtype}, keepdims={keeps})", shape, x.dtype, x.bound * terms)
        if name.startswith("arg"):
            return self.let(f"jnp.{name}({x}, {axes}, keepdims={keeps}).astype(i32)", shape, "i32")
        return self.let(f"jnp.{name}({x}, {axes}, keepdims={keeps})", shape, x.dtype, x.bound)

    def _dot(self, shape, dtype, depth):
        out = ["", "m", "mn", "bmn"][len(shape)]
        sizes = dict(zip(out, shape, strict=True))
        sizes["k"] = self.size((*shape[:-2], max(shape[-2:], default=1)))
        sides = [
            "".join(c for c in self.pick(forms) if c in sizes) for forms in (["bmk", "bmk", "bkm"], ["bkn", "bnk"])
        ]
        inner = self.pick([t for t in self.dtypes if t in ("f32", "bf16", "f16", "f64", "i8", "i32")] or ["f32"])
        x, y = (self.within(self.value([sizes[c] for c in side], inner, depth), 64) for side in sides)
        result = "f64" if inner == "f64" else "f32" if is_float(inner) else "i32"
        text = f"jnp.einsum('{','.join(sides)}->{out}', {x}, {y}, preferred_element_type={result})"
        return self.let(text, shape, result, x.bound * y.bound * sizes["k"])

    def _broadcast(self, shape, dtype, depth):
        sizes = tuple(self.pick([1, n]) for n in shape)
        return self.stretched(self.value(tuple(n for n in sizes if n > 1), dtype, depth), shape, sizes)

    def _transpose(self, shape, dtype, depth):
        order = self.pick(list(itertools.permutations(range(len(shape))))[::-1])
        x = self.value([shape[order.index(axis)] for axis in range(len(shape))], dtype, depth)
        forms = [f"{x}.transpose({order})", f"{x}.reshape({shape})", f"jnp.flip({x}.transpose({order}), -1)"]
        return self.let(self.pick([forms[0], *forms]), shape, dtype, x.bound)

    def _slice(self, shape, dtype, depth):
        axis, step, extra = self.number(0, len(shape) - 1), self.pick([1, 1, 2]), self.number(0, 3)
        n = shape[axis]
        x = self.value((*shape[:axis], n * step + extra, *shape[axis + 1 :]), dtype, depth)
        if self.one_in(2):
            starts = listed(f"i32(0) + {self.index(extra + 3)}" if a == axis else "i32(0)" for a in range(len(shape)))
            return self.let(f"lax.dynamic_slice({x}, {starts}, {shape})", shape, dtype, x.bound)
        start = self.number(0, extra)
        return self.let(f"{x}[{':, ' * axis}{start}:{start + n * step}:{step}]", shape, dtype, x.bound)

    def _join(self, shape, dtype, depth):
        axis = self.number(0, len(shape) - 1)
        if (n := shape[axis]) == 1:
            return self.value(shape, dtype, depth)
        cut, kind = self.number(1, n - 1), self.pick(["concatenate", "pad", "roll", "update"])
        x = y = self.value((*shape[:axis], n if kind == "roll" else cut, *shape[axis + 1 :]), dtype, depth)
        if kind == "concatenate":
            y = self.value((*shape[:axis], n - cut, *shape[axis + 1 :]), dtype, depth)
            text = f"jnp.concatenate([{x}, {y}], {axis})"
        elif kind == "update":
            y = self.value(shape, dtype, depth)
            starts = listed(f"i32(0) + {self.index(n)}" if a == axis else "i32(0)" for a in range(len(shape)))
            text = f"lax.dynamic_update_slice({y}, {x}, {starts})"
        elif kind == "pad":
            low = self.number(0, n - cut)
            text = f"jnp.pad({x}, {[(low, n - cut - low) if a == axis else (0, 0) for a in range(len(shape))]})"
        else:
            text = f"jnp.roll({x}, {cut}, {axis})"
        return self.let(text, shape, dtype, max(x.bound, y.bound))

    def _cumulative(self, shape, dtype, depth):
        axis, x = self.number(0, len(shape) - 1), self.value(shape, self._numeric(dtype), depth)
        if self.one_in(3):
            return self.let(f"lax.cummax({x}, {axis}, {self.one_in(2)})", shape, x.dtype, x.bound)
        x = self._summable(x, shape[axis])
        return self.let(f"jnp.cumsum({x}, {axis}, {x.dtype})", shape, x.dtype, x.bound * shape[axis])

    def _take(self, shape, dtype, depth):
        axis = self.number(0, len(shape) - 1)
        n = self.size(shape[:axis] + shape[axis + 1 :])
        x = self.value((*shape[:axis], n, *shape[axis + 1 :]), dtype, depth)
        name, indexed = self.pick([("take", shape[axis : axis + 1]), ("take_along_axis", shape)])
        return self.let(f"jnp.{name}({x}, {self.value(indexed, 'i32', 0)} % {n}, {axis})", shape, dtype, x.bound)
