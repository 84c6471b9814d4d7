"""Random arithmetic on lane numbers, as PTX. It looks for what Triton's axis analysis gets wrong."""

import random

import numpy as np
import pytest
from rig import launcher

from tilax.backends.cuda.assemble import assemble
from tilax.backends.cuda.lower import lower
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Window, lane, to_text
from tilax.ir.dtypes import INT32, INT64, UINT32

NUMBERS = (0, 1, 2, 3, 4, 8, 16, 16, 32, 64, 128, 256, -1, -4, -16, -64, -128, 2**31 - 16, -(2**31))
DIVISORS = (1, 2, 4, 4, 8, 8, 16, 16, 32, 64, 12, -8)
NARROW = [np.dtype(name) for name in ("int8", "uint8", "int16")]
TABLE = np.arange(1024, dtype=np.int32) * 5 % 23


class Drawer:
    def __init__(self, seed, b, table):
        self.random, self.b, self.table = random.Random(seed), b, table
        self.dtype = self.random.choice([INT32, INT32, INT64, UINT32])

    def number(self, choices=NUMBERS):
        return self.b.convert(self.b.constant(self.random.choice(choices), INT32), self.dtype)

    def scalar(self):
        """A constant, or a multiple of one that only the run reveals."""
        if self.random.random() < 0.7:
            return self.number()
        loaded = self.b.load(self.table, Window((), (Affine.of(self.random.randrange(3)),)))
        return self.b.apply("mul", self.b.convert(loaded, self.dtype), self.number())

    def tile(self, shape, depth):
        if depth:
            forms = [self.shifted, self.scaled, self.mixed, self.chosen, self.narrowed, self.reshaped, self.carried]
            return self.random.choices(forms, [3, 5, 4, 2, 1, 4, 1])[0](shape, depth - 1)
        axis = self.random.randrange(len(shape))
        line = tuple(n if i == axis else 1 for i, n in enumerate(shape))
        start = self.random.choice([0, 0, 0, 16, 64, -64, 2])
        return self.b.index(lane(axis) + start, line, self.dtype)

    def whole(self, shape, depth):
        return self.b.broadcast(self.tile(shape, depth), shape)

    def shifted(self, shape, depth):
        operands = self.random.sample([self.tile(shape, depth), self.scalar()], 2)
        return self.b.apply(self.random.choice(["add", "add", "sub", "min", "max", "and", "or", "xor"]), *operands)

    def scaled(self, shape, depth):
        function = self.random.choice(["mul", "mul", "div", "rem", "rem", "shl", "sar"])
        by = self.number(range(5) if function in ("shl", "sar") else DIVISORS)
        return self.b.apply(function, self.tile(shape, depth), by)

    def mixed(self, shape, depth):
        function = self.random.choice(["add", "add", "add", "sub", "min", "max", "mul", "div", "rem", "shl"])
        return self.b.apply(function, self.tile(shape, depth), self.tile(shape, depth // 2))

    def compared(self, x):
        return self.b.apply(self.random.choice(["lt", "le"]), *self.random.sample([x, self.scalar()], 2))

    def chosen(self, shape, depth):
        condition = self.compared(self.tile(shape, depth // 2))
        return self.b.select(condition, self.tile(shape, depth), self.tile(shape, depth // 2))

    def narrowed(self, shape, depth):
        return self.b.convert(self.b.convert(self.tile(shape, depth), self.random.choice(NARROW)), self.dtype)

    def reshaped(self, shape, depth):
        if len(shape) == 1:
            return self.b.reshape(self.whole((shape[0] // 4, 4), depth), shape)
        match self.random.choice(["column", "column", "row", "transpose", "split"]):
            case "column" if shape[0] > 1:
                return self.b.reshape(self.whole(shape[:1], depth), (shape[0], 1))
            case "row":
                return self.b.reshape(self.whole(shape[1:], depth), (1, shape[1]))
            case "transpose" if shape[0] > 2:
                return self.b.transpose(self.whole(shape[::-1], depth), (1, 0))
        return self.b.reshape(self.whole((shape[0] * shape[1],), depth), shape)

    def carried(self, shape, depth):
        step, first = self.tile(shape, 0) if self.random.random() < 0.3 else self.scalar(), self.whole(shape, depth)
        return self.b.loop(0, 3, lambda _, x: [self.b.apply("add", x, step)], [first])[0]

    def result(self):
        """One of the things that Triton shortens if it takes lanes to be equal, or consecutive."""
        b, shape = self.b, self.random.choice([(1024,), (64, 16), (16, 64)])
        x = self.tile(shape, self.random.randint(1, 3))
        if len(shape) == 2 and self.random.random() < 0.6:
            x = b.apply("add", x, b.index(lane(1), (1, shape[1]), self.dtype))
        x = b.broadcast(x, shape)
        match self.random.randrange(4):
            case 0:
                return b.convert(self.compared(x), INT32)
            case 1:
                return b.reduce("add", b.convert(self.compared(x), INT32), [0])
            case 2:
                return b.apply("div", x, self.number(DIVISORS))
        index = Affine.of(x) + 256
        return b.load(self.table, Window(shape, (index,), (index, TABLE.size - 1 - index)))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 200))])
def test_random_index_arithmetic(kernel_of, seed):
    kernel = kernel_of(lambda b, table: [Drawer(f"{seed} {n}", b, table).result() for n in range(6)], [TABLE])
    module = lower(kernel, 90)
    binaries = [assemble(function, 90, 4, 2) for function in module.functions]
    results = zip(launcher.run(kernel, module, binaries, [TABLE]), interpret(kernel, [TABLE]), strict=True)
    for n, (got, want) in enumerate(results):
        np.testing.assert_array_equal(got, want, err_msg=f"output {n} of\n{to_text(kernel)}")
