"""Whatever the analysis claims of an integer is checked against every value that it takes."""

import random

import numpy as np
import pytest

from tilax.analysis.facts import Facts
from tilax.analysis.points import Points
from tilax.analysis.windows import covers, disjoint
from tilax.ir import Affine, Block, Buffer, Builder, Value, Window, lane, ops
from tilax.ir.dtypes import INT32, UINT32

FUNCTIONS = ["add", "sub", "mul", "div", "rem", "min", "max", "and", "or", "xor", "shl", "shr", "sar"]


def triangle(body):
    """Facts and points inside `for i in 0..9: for j in -2..i`."""
    b = Builder()
    b.loop(0, 9, lambda i: b.loop(-2, i, lambda j: body(b, i, j)))
    facts = Facts()
    facts.learn_all(Block(ops=tuple(b.ops)))
    outer = b.ops[0]
    inner = outer.body.ops[0]
    return facts, Points(facts.definitions).enter(outer, outer.body).enter(inner, inner.body)


@pytest.mark.parametrize("dtype", [INT32, UINT32])
def test_claims_hold_at_every_point(dtype):
    proofs = 0
    for seed in range(60):
        rng, values = random.Random(seed), []

        def body(b, i, j, rng=rng, values=values):
            values += [b.convert(i, dtype), b.convert(j, dtype)]
            for _ in range(12):
                x, y = rng.choice(values), rng.choice([rng.choice(values), rng.choice([1, 2, 3, 4, 31, 2**30])])
                made = b.apply(rng.choice(FUNCTIONS), x, y)
                test = b.apply(rng.choice(["lt", "eq"]), x, rng.choice(values))
                values.append(b.select(test, made, x) if rng.random() < 0.2 else made)

        facts, points = triangle(body)
        for value in values:
            taken = points.value(value).astype(np.int64)
            low, high = facts.range_of(value)
            assert low <= taken.min() and taken.max() <= high
            assert np.all(points.expression(facts.form(value)) == taken)
            gap = facts.form(value) - facts.form(rng.choice(values)) * rng.randint(-2, 2)
            least = int(points.expression(gap).min())
            assert not facts.proves(gap - least - 1)
            proofs += facts.proves(gap - least)
    assert proofs > 100


def test_relations_between_counters_are_proven():
    goals = []

    def body(b, i, j):
        half = b.apply("div", b.index(i), 2)
        goals.extend([Affine.of(i) - j - 1, Affine.of(b.apply("min", b.index(i), b.index(j))) - j, 4 - Affine.of(half)])
        goals.append(Affine.of(i) - Affine.of(half) * 2)

    facts, _ = triangle(body)
    assert all(facts.proves(goal) and not facts.proves(goal - 1) for goal in goals)


def test_windows_are_compared_by_their_extents():
    def rows(start, count=4, step=1):
        return Window((count,), (lane(0) * step + start,))

    assert disjoint(rows(0), rows(4), Facts()) and not disjoint(rows(0), rows(3), Facts())
    buffer = Buffer("x", (4,), INT32)
    assert covers(rows(3, step=-1), buffer) and not covers(rows(0, 3), buffer) and not covers(rows(0, step=0), buffer)


def test_check_on_one_tile_says_nothing_of_the_lanes_of_a_longer_one():
    b, data = Builder(), Buffer("data", (8,), INT32)
    tile = b.apply("max", b.load(data), b.index(lane(0), (8,), INT32))
    limit = b.load(data, Window((), (Affine(),)))
    b.emit(ops.Assert(b.apply("le", tile, limit), None, "too large"))
    facts = Facts()
    facts.learn_all(Block(ops=tuple(b.ops)))
    assert facts.proves(Affine.of(limit) - tile, (8,))
    assert not facts.proves(Affine.of(limit) - lane(0), (16,))


def test_a_remembered_proof_serves_only_where_its_facts_hold():
    i, n = (Value((), INT32) for _ in range(2))
    goal = Affine.of(n) - i

    def proves(*assumed, bounds=()):
        facts = Facts()
        facts.declare(n)
        facts.declare(i, bounds=bounds)
        for guard in assumed:
            facts.assume(guard)
        return facts.proves(goal)

    for _ in range(2):
        assert proves(goal - 1) and proves(bounds=[goal]) and proves(Affine.of(n) - 5, 5 - Affine.of(i))
        assert not proves() and not proves(goal + 1) and not proves(Affine.of(n) - 5, 6 - Affine.of(i))
