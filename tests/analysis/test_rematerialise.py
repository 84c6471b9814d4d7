"""A window of a tile, computed again, equals that window of the tile."""

from dataclasses import replace

import numpy as np
import pytest
from support.passes import build, find

from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Block, Window, lane, ops, traverse, verify
from tilax.ir.dtypes import INT32
from tilax.passes.remove_dead_code import remove_dead_code

SQUARE, PART = (6, 6), (2, 3)
X = np.random.default_rng(0).integers(0, 6, SQUARE, np.int32)
TILES = {
    "arithmetic": lambda b, x: b.apply("mul", b.load(x), b.index(lane(0) * 7 + lane(1), SQUARE, INT32)),
    "a transpose": lambda b, x: b.apply("sub", b.load(x), b.transpose(b.load(x), [1, 0])),
    "a stretched row": lambda b, x: b.apply("add", b.load(x), b.load(x, Window((1, 6), (Affine.of(2), lane(1))))),
    "a gather": lambda b, x: b.reindex(b.load(x), Window(SQUARE, (Affine.of(b.load(x)), lane(1)))),
    "a masked load": lambda b, x: b.load(
        x,
        Window(SQUARE, (lane(0) + 2, lane(1)), (3 - lane(0),), b.apply("lt", b.load(x), 4)),
        b.apply("neg", b.load(x)),
    ),
}


def computed_twice(tile, is_unchanged=True):
    def body(b, x, direct, again):
        value, window = tile(b, x), Window(PART, (4 - lane(0), lane(1) * 2 + 1))
        b.store(direct, None, b.reindex(value, window))
        definitions = traverse.definitions(Block(ops=tuple(b.ops)))
        part = Rematerialiser(b, definitions, {x} if is_unchanged else set(), lambda *_: False).value(value, window)
        b.store(again, None, part)

    return build(body, SQUARE, PART, PART, outputs=2)


@pytest.mark.parametrize("name", TILES)
def test_a_window_is_computed_with_no_whole_tile(name):
    kernel = computed_twice(TILES[name])
    verify(kernel)
    direct, again = interpret(kernel, [X, np.zeros(PART, np.int32), np.zeros(PART, np.int32)])
    np.testing.assert_array_equal(again, direct)
    alone = remove_dead_code(replace(kernel, outputs=kernel.outputs[1:]))
    assert all(op.result.size <= 6 for op in find(alone, (*ops.PURE, ops.Load)))


@pytest.mark.parametrize(
    ("tile", "is_unchanged"),
    [
        (lambda b, x: b.load(x), False),
        (lambda b, x: b.load(x, volatile=True), True),
        (lambda b, x: b.cumulative("add", b.load(x), 0), True),
        (lambda b, x: b.reindex(b.load(x), Window(SQUARE, (lane(0) + 2, lane(1)), (3 - lane(0),))), True),
    ],
    ids=["memory changes", "volatile", "mixes lanes", "has inactive lanes"],
)
def test_what_cannot_be_repeated_is_refused(tile, is_unchanged):
    with pytest.raises(CannotRematerialise):
        computed_twice(tile, is_unchanged)
