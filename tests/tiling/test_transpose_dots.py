"""A chain of dots is computed the way round that it is used."""

import pytest
from support.tiled_kernels import F32, assert_same_results, build, find

from tilax.ir import lanes, ops
from tilax.tiling.transpose_dots import transpose_dots


def dots(kernel):
    return [(*dot.result.shape, dot.lhs.shape[-1]) for dot in find(kernel, ops.Dot)]


def transposed_chain(keep_scores=False, batch=()):
    order = (*range(len(batch)), len(batch) + 1, len(batch))

    def body(b, x, y, row, z, out, kept):
        scores = b.dot(b.load(x), b.load(y), F32, b.load(row))
        weights = b.select(b.holds(lanes(scores.shape)[-1] - 3, scores.shape), scores, b.load(row))
        b.store(out, None, b.dot(b.transpose(b.apply("mul", weights, scores), order), b.load(z), F32))
        b.store(kept, None, scores if keep_scores else b.constant(0, F32))

    inputs, outputs = [(6, 4), (4, 10), (1, 10), (6, 5)], [(10, 5), (6, 10)]
    return build(body, *([((*batch, *shape), F32) for shape in shapes] for shapes in (inputs, outputs)))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_chain_is_computed_the_way_round_that_it_is_used(batch):
    kernel = transposed_chain(batch=batch)
    changed = transpose_dots(kernel)
    assert dots(changed) == [(*batch, 10, 6, 4), (*batch, 10, 5, 6)]
    assert_same_results(kernel, changed)


def test_a_product_is_not_computed_both_ways_round():
    kernel = transposed_chain(keep_scores=True)
    assert transpose_dots(kernel) is kernel
