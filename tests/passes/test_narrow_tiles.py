import pytest
from support.tiled_kernels import I32, assert_same_results, build, find

from tilax.ir import ops
from tilax.passes.narrow_tiles import narrow_tiles

SHAPE = (4, 8)


def narrowed(body):
    kernel = build(body, [(SHAPE, I32)], [(SHAPE, I32)])
    result = narrow_tiles(kernel)
    assert_same_results(kernel, result)
    return result


@pytest.mark.parametrize(
    "spread, shape",
    [
        (lambda b, top: top, (4, 1)),
        (lambda b, top: b.slice(b.concatenate([top, top], 1), (0, 3), SHAPE), (4, 1)),
        (lambda b, top: b.slice(b.reshape(b.broadcast(top, (4, 2, 8), (0, 2)), (4, 16)), (0, 3), SHAPE), (4, 1)),
        (lambda b, top: b.slice(b.concatenate([top, b.apply("neg", top)], 1), (0, 3), SHAPE), SHAPE),
        (lambda b, top: b.reshape(b.transpose(top, (1, 0)), SHAPE), SHAPE),
    ],
    ids=["as it is", "repeated", "tiled", "joined to another", "shuffled"],
)
def test_a_running_maximum_is_carried_as_a_column_while_its_lanes_agree(spread, shape):
    def body(b, x, out):
        def step(_, top):
            return [spread(b, b.apply("max", top, b.reduce("max", b.apply("add", b.load(x), top), [1])))]

        b.store(out, None, b.loop(0, 3, step, [b.full(SHAPE, 0, I32)])[0])

    assert [x.shape for x in find(narrowed(body), ops.For)[0].carried] == [shape]


def test_variation_reaches_a_tile_through_branches_and_later_steps():
    def body(b, x, out):
        def step(i, first, second, third, count):
            (chosen,) = b.branch(b.apply("eq", i, 1), lambda: [b.load(x)], lambda: [first])
            return [chosen, first, second, b.apply("add", count, 1)]

        *_, third, count = b.loop(0, 5, step, [b.full(SHAPE, n, I32) for n in range(4)])
        b.store(out, None, b.apply("add", third, count))

    assert [x.shape for x in find(narrowed(body), ops.For)[0].carried] == [SHAPE, SHAPE, SHAPE, (1, 1)]
