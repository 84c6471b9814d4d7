"""Random kernels, full of the guards, scratch, revisited windows and wrapping integers that passes reason about."""

import random

import numpy as np

from tilax.ir import Affine, Buffer, Builder, Kernel, Order, Window, lane, ops
from tilax.ir.dtypes import BOOL, INT32

ROWS, WIDTH = 12, 4


def random_case(seed):
    maker = _Maker(random.Random(seed))
    kernel = maker.kernel()
    rng = np.random.default_rng(seed)
    return kernel, [rng.integers(-1, 6, buffer.shape).astype(np.int32) for buffer in kernel.inputs]


class _Maker:
    def __init__(self, rng):
        self.rng, self.b = rng, Builder()
        self.table = Buffer("table", (ROWS,), INT32)
        self.source = Buffer("x", (ROWS, WIDTH), INT32)
        self.outputs = [Buffer(f"out{n}", (ROWS, WIDTH), INT32) for n in range(2)]
        self.scratch, self.loops, self.tiles, self.scalars = [], [], [], []
        self.homes = {}
        self.wildness = rng.choice([0.0, 0.05, 0.3])

    def kernel(self):
        def body():
            for n in range(self.rng.randint(0, 2)):
                self.scratch.append(self.b.allocate(f"s{n}", (self.rng.choice([1, 2, 2, 4]), WIDTH), INT32))
            self.grid(0, self.rng.randint(1, 3))

        block = self.b.block((), body)
        return Kernel("random", (self.table, self.source, *self.outputs), tuple(self.outputs), block)

    def grid(self, axis, rank):
        if axis == rank:
            return self.statements(2, self.rng.randint(2, 6))
        self.loop(0, self.rng.randint(1, 4), lambda: self.grid(axis + 1, rank), grid_axis=axis)

    def loop(self, lower, upper, body, carries=0, grid_axis=None):
        def step(counter, *carried):
            self.loops.append((self.b.convert(counter, INT32), Affine.of(lower), Affine.of(upper)))
            with_carried = self.nested(body, carries, carried[:-1], carried[-1:])
            self.loops.pop()
            return (*with_carried, self.b.apply("add", carried[-1], self.rng.randint(-1, 2))) if carries else ()

        inits = [*(self.full_tile() for _ in range(carries)), self.scalar()] if carries else []
        results = self.b.loop(lower, upper, step, inits, Order.SEQUENTIAL, grid_axis)
        self.tiles += results[:-1]
        self.scalars += results[-1:]

    def nested(self, body, yields, tiles=(), scalars=()):
        saved = self.tiles, self.scalars, self.homes
        self.tiles, self.scalars, self.homes = [*self.tiles, *tiles], [*self.scalars, *scalars], dict(self.homes)
        body()
        found = [self.full_tile() for _ in range(yields)]
        self.tiles, self.scalars, self.homes = saved
        return found

    def scalar(self, depth=2):
        b, rng = self.b, self.rng
        pick = rng.random()
        if pick < 0.55 or not depth:
            options = [counter for counter, _, _ in self.loops] + self.scalars
            return rng.choice(options) if options and pick < 0.9 else b.constant(rng.randint(0, 3), INT32)
        if pick < 0.62:
            at = b.apply("min", b.apply("max", self.scalar(depth - 1), 0), ROWS - 1)
            return b.load(self.table, Window((), (Affine.of(at),)))
        if pick < 0.66:
            return b.select(self.condition(0), self.scalar(depth - 1), self.scalar(depth - 1))
        function = rng.choice(["add", "add", "sub", "mul", "div", "rem", "min", "max", "and", "shl", "sar"])
        number = rng.choice([2**31 - 1, -2, 0, 2**30]) if rng.random() < self.wildness else rng.randint(1, 3)
        return b.apply(function, self.scalar(depth - 1), rng.choice([number, self.scalar(depth - 1)]))

    def condition(self, depth=1):
        b, rng = self.b, self.rng
        pick = rng.random()
        if pick < 0.5 and self.loops:
            counter, lower, upper = rng.choice([self.loops[-1], *self.loops])
            return b.apply("eq", counter, b.index(rng.choice([lower, upper - 1]), (), INT32))
        if pick < 0.65 and depth:
            return b.apply(rng.choice(["and", "or"]), self.condition(depth - 1), self.condition(depth - 1))
        if pick < 0.7 and depth:
            return b.convert(b.convert(b.apply("not", self.condition(depth - 1)), INT32), BOOL)
        return b.apply(rng.choice(["lt", "le", "eq", "ne"]), self.scalar(depth), self.scalar(depth))

    def mask(self):
        axis = self.rng.randint(0, 1)
        size = (2, WIDTH)[axis]
        position = self.b.apply("add", self.b.index(lane(0), (size,), INT32), self.scalar(1))
        return self.b.broadcast(self.b.apply("lt", position, self.rng.randint(1, 6)), (2, WIDTH), [axis])

    def window(self, buffer):
        b, rng = self.b, self.rng
        if buffer in self.homes and rng.random() < 0.7:
            return self.homes[buffer]
        if buffer in self.scratch and rng.random() < 0.8:
            start = Affine.of(0 if buffer.shape[0] < 4 else rng.choice([0, 0, 1, 2]))
        else:
            start = Affine.of(self.scalar()) * rng.choice([1, 2, 2, 2])
        row = start + lane(0) * int(buffer.shape[0] > 1)
        guards = row, buffer.shape[0] - 1 - row
        window = Window((2, WIDTH), (row, lane(1)), guards, self.mask() if rng.random() < 0.15 else None)
        if rng.random() < 0.1:
            inside = b.active(Window(window.shape, (), guards))
            b.emit(ops.Assert(inside, window.mask, "out of range"))
        self.homes[buffer] = window
        return window

    def tile(self, depth=2):
        b, rng = self.b, self.rng
        pick = rng.random()
        if pick < 0.25 and self.tiles:
            return rng.choice(self.tiles[-3:])
        if pick < 0.6 or not depth:
            buffer = rng.choice([self.source, self.source, *self.scratch, *self.scratch, self.outputs[0]])
            return b.load(buffer, self.window(buffer), rng.choice([None, None, b.constant(7, INT32)]))
        if pick < 0.65:
            return b.broadcast(self.scalar(), (2, WIDTH))
        if pick < 0.7:
            return b.select(self.mask(), self.tile(depth - 1), self.tile(depth - 1))
        if pick < 0.75:
            row = b.slice(self.full_tile(depth - 1), (rng.randint(0, 1), 0), (1, WIDTH))
            return b.broadcast(row, (2, WIDTH))
        if pick < 0.8:
            return b.reduce(rng.choice(["max", "add"]), self.full_tile(depth - 1), [rng.randint(0, 1)])
        if pick < 0.85:
            square = b.slice(self.full_tile(depth - 1), (0, rng.randint(0, 2)), (2, 2))
            product = b.dot(b.transpose(square, (1, 0)), self.full_tile(depth - 1), INT32)
            return b.apply("add", self.tile(depth - 1), product)
        return b.apply(rng.choice(["add", "sub", "mul", "max"]), self.tile(depth - 1), self.tile(depth - 1))

    def full_tile(self, depth=1):
        return self.b.broadcast(self.tile(depth), (2, WIDTH))

    def statements(self, depth, count):
        for _ in range(count):
            self.statement(depth)

    def statement(self, depth):
        b, rng = self.b, self.rng
        pick = rng.random()

        def some():
            self.statements(depth - 1, rng.randint(1, 2))

        if pick < 0.3 and depth:
            count, both = rng.choice([0, 0, 0, 1]), rng.random() < 0.2
            otherwise = some if both else tuple
            self.tiles += b.branch(
                self.condition(), lambda: self.nested(some, count), lambda: self.nested(otherwise, count)
            )
        elif pick < 0.4 and depth:
            lower, upper = (b.apply("rem", self.scalar(1), 5) if rng.random() < 0.5 else n for n in (0, 3))
            self.loop(lower, upper, some, rng.choice([0, 0, 1, 2]))
        elif pick < 0.45:
            buffer = rng.choice(self.outputs)
            old = b.atomic(rng.choice(["add", "add", "max"]), buffer, self.window(buffer), self.tile(1))
            self.tiles += [old] * (rng.random() < 0.3)
        else:
            buffer = rng.choice([*self.outputs, *self.scratch, *self.scratch])
            window, value = self.window(buffer), self.tile()
            if rng.random() < 0.1:
                value = b.constant(0, INT32)
            elif rng.random() < 0.4:
                value = b.apply("add", b.apply("mul", b.load(buffer, window), 3), value)
            b.store(buffer, window, value)
            self.tiles.append(value)
