"""Random kernels, full of couplings and updates in place, keep their results under any cut."""

import random

import pytest
from support.tiled_kernels import I32, assert_same_results, largest_tile

from tilax.ir import Affine, Buffer, Builder, Kernel, Order, Window, lane, lanes
from tilax.passes.simplify import simplify
from tilax.passes.target import Target
from tilax.tiling.cut import split_programs
from tilax.tiling.fit_tiles import Limits, fit_tiles
from tilax.tiling.merge_loops import merge_loops

PROGRAMS = 2


class RandomKernel:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sides = [rng.choice([4, 6, 7, 8, 12]) for _ in range(2)]
        self.coupling = rng.choice([0.02, 0.1, 0.4])
        self.b = Builder()
        self.source = Buffer("source", (32, 32), I32)
        self.outputs = [Buffer(f"out{n}", (PROGRAMS, *self.shape()), I32) for n in range(rng.randint(1, 3))]
        self.values, self.scratch, self.counters = [], [], []

    def kernel(self):
        def program(i):
            self.program = Affine.of(i)
            for _ in range(self.rng.randint(0, 2)):
                self.scratch.append(self.b.allocate("scratch", self.shape(), I32))
            self.statements(2)
            for output in self.outputs:
                self.b.store(output, self.window(output), self.tile(output.shape[1:], 3))

        body = self.b.block((), lambda: self.b.loop(0, PROGRAMS, program, order=Order.PARALLEL))
        return Kernel("random", (self.source, *self.outputs), tuple(self.outputs), body)

    def shape(self):
        return tuple(self.rng.choice(self.sides) for _ in range(2)) if self.couples() else tuple(self.sides)

    def couples(self):
        return self.rng.random() < self.coupling

    def window(self, buffer):
        shape = buffer.shape[-2:]
        index, guards = list(lanes(shape)), ()
        if self.couples():
            axis = self.rng.randrange(2)
            match self.rng.randrange(4):
                case 0:
                    index[axis] = shape[axis] - 1 - index[axis]
                case 1:
                    index[axis], guards = index[axis] + 1, (shape[axis] - 2 - index[axis],)
                case 2:
                    index[axis] = Affine.of(self.positions(shape, shape[axis]))
                case 3 if shape[0] == shape[1]:
                    index.reverse()
        return Window(shape, (*[self.program] * (len(buffer.shape) - 2), *index), guards)

    def positions(self, shape, extent):
        return self.b.apply("rem", self.b.apply("and", self.tile(shape, 0), 63), extent)

    def nested(self, make):
        count = len(self.values)
        result = make()
        del self.values[count:]
        return result

    def statements(self, depth):
        b, rng = self.b, self.rng
        for _ in range(rng.randint(0, 3)):
            buffer = rng.choice(self.outputs + self.scratch)
            shape = buffer.shape[-2:]
            match rng.randrange(7 if depth else 5):
                case 0:
                    self.values.append(b.load(buffer, self.window(buffer)))
                case 1 | 2:
                    b.store(buffer, self.window(buffer), self.tile(shape, 2))
                case 3 if self.couples():
                    self.values.append(b.atomic("add", buffer, self.window(buffer), self.tile(shape, 1)))
                case 5:
                    self.loop(depth, [self.shape() for _ in range(rng.randint(1, 2))])
                case 6:
                    condition = b.holds(rng.choice([self.program, *self.counters]) - 1)

                    def arm(shape=shape):
                        return self.nested(lambda: self.statements(depth - 1) or [self.tile(shape, 2)])

                    self.values += b.branch(condition, arm, arm)
                case _:
                    self.tile(shape, 3)

    def loop(self, depth, shapes):
        b = self.b

        def body(counter, *carried):
            self.values += carried
            self.counters.append(Affine.of(counter))
            self.statements(depth - 1)
            following = [self.tile(shape, 2) for shape in shapes]
            self.counters.pop()
            return following

        def while_body(counter, *carried):
            following = self.nested(lambda: body(counter, *carried))
            return [b.holds(-Affine.of(counter)), b.apply("add", counter, 1), *following]

        inits = [self.tile(shape, 1) for shape in shapes]
        if self.rng.random() < 0.3:
            self.values += b.loop_while(b.holds(self.program), while_body, [b.constant(0, I32), *inits])[1:]
        else:
            self.values += b.loop(0, 3, lambda *params: self.nested(lambda: body(*params)), inits)

    def tile(self, shape, depth):
        known = [value for value in self.values if value.shape == shape]
        if known and self.rng.random() < (0.3 if depth else 0.8):
            return self.rng.choice(known[-4:])
        make = self.leaf if not depth else self.coupled if self.couples() else self.aligned
        value = self.b.broadcast(make(shape, depth - 1), shape)
        self.values.append(value)
        return value

    def leaf(self, shape, _):
        if self.rng.random() < 0.3:
            return self.b.index(sum(x * self.rng.randint(0, 3) for x in lanes(shape)), shape, I32)
        start = self.rng.choice([self.program, *self.counters]) + self.rng.randrange(4)
        return self.b.load(self.source, Window(shape, tuple(x + start for x in lanes(shape))))

    def aligned(self, shape, depth):
        b, rng = self.b, self.rng
        match rng.randrange(6):
            case 0:
                return b.transpose(self.tile(shape[::-1], depth), (1, 0))
            case 1:
                k, acc = rng.choice([*self.sides, 40]), self.tile(shape, depth) if rng.random() < 0.5 else None
                if k == 40:
                    return b.dot(self.leaf_of((shape[0], k)), self.leaf_of((k, shape[1])), I32, acc)
                return b.dot(self.tile((shape[0], k), depth), self.tile((k, shape[1]), depth), I32, acc)
            case 2:
                return b.reduce(rng.choice(["add", "max", "min"]), self.tile(shape, depth), [1])
        return b.apply(rng.choice(["add", "sub", "mul", "max"]), self.tile(shape, depth), self.tile(shape, depth))

    def leaf_of(self, shape):
        return self.b.index(lane(0) - lane(1) + self.rng.randrange(9), shape, I32)

    def coupled(self, shape, depth):
        b, rng, axis = self.b, self.rng, self.rng.randrange(2)
        x, index = self.tile(shape, depth), list(lanes(shape))
        match rng.randrange(6):
            case 0:
                return b.cumulative(rng.choice(["add", "max"]), x, axis, rng.random() < 0.5)
            case 1:
                return b.reduce("add", x, rng.choice([[0], [0, 1]]))
            case 2:
                return b.reshape(self.tile(shape[::-1], depth), shape)
            case 3:
                flat = b.cumulative("add", b.reshape(x, (x.size,)), 0, rng.random() < 0.5)
                return b.reshape(flat, shape)
            case 4:
                head, tail = (tuple(size if n == axis else shape[n] for n in range(2)) for size in (1, shape[axis] - 1))
                return b.concatenate([b.slice(x, [n == axis for n in range(2)], tail), b.slice(x, [0, 0], head)], axis)
        index[axis] = Affine.of(self.positions(shape, shape[axis]))
        return b.reindex(x, Window(shape, tuple(index)))


SEEDS = [range(120), pytest.param(range(120, 1500), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS)
def test_any_cut_into_programs_keeps_the_results(seeds):
    cut = 0
    for seed in seeds:
        rng, kernel = random.Random(seed), RandomKernel(seed).kernel()

        def choose(program, rng=rng):
            return {dimension: rng.randint(1, dimension.extent - 1) for dimension in program.dimensions}

        split = split_programs(kernel, choose)
        cut += split.body.ops[0].body.ops != kernel.body.ops[0].body.ops
        print("seed", seed)
        assert_same_results(kernel, split)
    assert cut > len(seeds) / 2


@pytest.mark.parametrize("seeds", SEEDS)
def test_tiles_come_to_fit_any_limit(seeds):
    for seed in seeds:
        print("seed", seed)
        kernel, limit = RandomKernel(seed).kernel(), random.Random(seed).choice([32, 64, 128])
        fitted = fit_tiles(kernel, Limits(limit, 4 * limit))
        assert_same_results(kernel, fitted)
        assert largest_tile(fitted) <= limit
        assert largest_tile(merge_loops(simplify(fitted, Target(can_stop=True)))) <= limit
