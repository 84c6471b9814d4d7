"""Each rule of the verifier, broken once."""

import ml_dtypes
import numpy as np
import pytest

from tilax.errors import InternalError
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Order, Value, Window, lane, ops, verify
from tilax.ir.dtypes import BFLOAT16, BOOL, FLOAT32, INT32

X, OUT = Buffer("x", (2, 3), FLOAT32), Buffer("out", (2, 3), FLOAT32)
PACKED = Buffer("packed", (2,), np.dtype(ml_dtypes.int4))
WHOLE = Window.whole((2, 3))


def new(shape=(2, 3), dtype=FLOAT32):
    return Value(shape, dtype)


def true(b):
    return b.constant(True, BOOL)


def escape(b, make):
    """What `make` defines inside a branch."""
    made = []
    b.branch(true(b), lambda: made.append(make()))
    return made[0]


def check(build):
    b = Builder()
    if isinstance(op := build(b, b.load(X)), ops.Op):
        b.emit(op)
    verify(Kernel("k", (X,), (OUT, PACKED), Block(ops=tuple(b.ops))))


BROKEN = {
    "defined once": lambda b, x: ops.Load(x, X, WHOLE),
    "no empty axis": lambda b, x: b.allocate("s", (0,), FLOAT32),
    "defined before use": lambda b, x: b.store(OUT, None, escape(b, lambda: b.load(X))),
    "allocated before use": lambda b, x: b.load(escape(b, lambda: b.allocate("s", (), FLOAT32))),
    "read-only\nstore @x": lambda b, x: b.store(X, None, x),
    "read-only\nstore @packed": lambda b, x: b.store(PACKED, None, b.load(PACKED)),
    "yielded values are defined": lambda b, x: b.loop(0, 1, lambda i, c: [new()], [x]),
    "a constant is a scalar": lambda b, x: ops.Constant(new(), 1.0),
    "32- or 64-bit": lambda b, x: b.index(1, (), FLOAT32),
    "lanes are axes": lambda b, x: b.index(lane(1), (4,)),
    "can index": lambda b, x: b.index(x, (2, 3)),
    "one index for each axis": lambda b, x: b.load(X, Window((2,), (lane(0),))),
    "stretches to bool": lambda b, x: b.load(X, Window((2, 3), WHOLE.index, mask=x)),
    "stretches to float32": lambda b, x: b.store(OUT, None, b.transpose(x, (1, 0))),
    "matches the window": lambda b, x: ops.Load(new((3, 2)), X, WHOLE),
    "known function": lambda b, x: ops.Elementwise(new(), "frob", (x,)),
    "neg applies to bfloat16": lambda b, x: ops.Elementwise(new(dtype=BFLOAT16), "neg", (b.convert(x, BFLOAT16),)),
    "xor applies to float32": lambda b, x: b.reduce("xor", x, [0]),
    "operands stretch": lambda b, x: ops.Elementwise(new((3,)), "neg", (x,)),
    "no larger": lambda b, x: ops.Elementwise(new(), "not", (true(b),)),
    "share a type": lambda b, x: ops.Elementwise(new(), "add", (x, b.constant(1, INT32))),
    "the right type": lambda b, x: ops.Elementwise(new(), "lt", (x, x)),
    "select takes": lambda b, x: b.select(x, x, x),
    "keeps the width": lambda b, x: b.bitcast(x, BFLOAT16),
    "elements are kept": lambda b, x: b.reshape(x, (5,)),
    "fill the result": lambda b, x: ops.Concatenate(new((4, 6)), (x, x), 0),
    "reduced axes": lambda b, x: ops.Reduce(new((2,)), "add", x, (1,)),
    "a scan keeps": lambda b, x: b.cumulative("add", x, 2),
    "contracted axes agree": lambda b, x: b.dot(x, x, FLOAT32),
    "types agree": lambda b, x: b.dot(x, b.transpose(x, (1, 0)), INT32),
    "only cas": lambda b, x: b.atomic("add", OUT, WHOLE, x, x),
    "keep their types": lambda b, x: b.loop(0, 1, lambda i, c: [i], [x]),
    "carries nothing": lambda b, x: b.loop(0, 1, lambda i, c: [c], [x], Order.PARALLEL),
    r"stretches to bool\[\]": lambda b, x: b.branch(b.apply("lt", x, 0), tuple),
    "both branches": lambda b, x: b.branch(true(b), lambda: [x]),
    "share a rank": lambda b, x: ops.Assert(b.apply("lt", x, 0), b.full((3,), True, BOOL), "bad"),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named(rule):
    with pytest.raises(InternalError, match=f"invalid IR in kernel 'k': .*{rule}"):
        check(BROKEN[rule])


def test_what_the_builder_makes_is_valid():
    def build(b, x):
        narrow = b.apply("mul", b.convert(x, BFLOAT16), 2)
        square = b.dot(narrow, b.transpose(narrow, (1, 0)), FLOAT32, b.reduce("max", x, [1]))
        b.loop_while(true(b), lambda c: [b.holds(Affine.of(-1)), b.cumulative("add", c, 0)], [square])
        b.atomic("cas", OUT, WHOLE, b.reshape(b.concatenate([b.slice(x, (1, 0), (1, 3))] * 2, 1), (2, 3)), x)

    check(build)
