"""Pulling and pushing block specs, without a kernel."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import fuser

X = jax.ShapeDtypeStruct((32, 32), jnp.float32)
TILES = pl.BlockSpec((8, 16), lambda i, j, *_: (i, j))


def block_of(x, spec, ids):
    index = []
    for dim, n in zip(spec.block_shape, spec.index_map(*ids), strict=True):
        size, start = (dim.block_size, n) if isinstance(dim, pl.Element) else (dim or 1, n * (dim or 1))
        index.append(n if dim is None else slice(start, start + size))
    return x[tuple(index)]


def test_pull_gives_a_spec_for_each_input():
    def f(x, unused, *, row, scale):
        return x.T * row * scale

    row, scalar = jax.ShapeDtypeStruct((32,), jnp.float32), jax.ShapeDtypeStruct((), jnp.float32)
    _, (x, unused), kwargs = fuser.pull_block_spec(f, TILES, grid_len=2)(X, X, row=row, scale=scalar)
    assert (x.block_shape, x.index_map(3, 1)) == ((16, 8), (1, 3))
    assert (kwargs["row"].block_shape, kwargs["row"].index_map(3, 1)) == ((16,), (1,))
    assert unused is kwargs["scale"] is pl.no_block_spec
    assert fuser.filter_no_block_specs((1, 2), (x, unused)) == ((1, None), (x, None))


def test_every_reshape_that_is_pulled_is_right():
    shapes, accepted = [(24,), (4, 6), (6, 4), (2, 1, 12), (2, 3, 4)], 0
    for old, new in itertools.permutations(shapes, 2):
        x = np.arange(24.0, dtype=np.float32).reshape(old)
        for dims in itertools.product(*([None, *range(2, n + 1, 2)] for n in new)):
            spec = pl.BlockSpec(dims, lambda *ids: ids)
            try:
                _, (pulled,), _ = fuser.pull_block_spec(lambda v, new=new: v.reshape(new), spec)(x)
            except ValueError:
                continue
            accepted += 1
            for ids in np.ndindex(*(pl.cdiv(n, dim or 1) for n, dim in zip(new, dims, strict=True))):
                wanted = block_of(x.reshape(new), spec, ids).ravel()
                np.testing.assert_array_equal(block_of(x, pulled, ids).ravel(), wanted)
    assert accepted > 50


def test_scalars_reach_the_index_map():
    x = jnp.arange(64.0 * 32).reshape(64, 32)

    def sliced(start):
        fn, values, scalars = fuser.get_fusion_values(lambda: lax.dynamic_slice(x, (start, 0), (32, 32)))
        handler = fuser.make_scalar_prefetch_handler(1)
        _, (specs,), _ = fuser.pull_block_spec(fn, TILES, scalar_prefetch_handler=handler, grid_len=2)(values)
        (spec,) = fuser.block_spec_with_prefetch(specs, (None, [s[None] for s in scalars]))
        assert spec.block_shape == (pl.Element(8), 16)
        return spec.index_map(2, 1), fn(values)

    index, whole = jax.jit(sliced)(5)
    assert index == (21, 1)
    np.testing.assert_array_equal(whole, x[5:37])


def test_different_blocks_of_one_input_are_refused():
    square = pl.BlockSpec((8, 8), lambda i, j: (i, j))
    with pytest.raises(ValueError, match="different blocks of one input"):
        fuser.pull_block_spec(lambda a: a + a.T, square)(X)
    assert fuser.pull_block_spec(lambda a: a + a.T, square, strict_mode=False)(X)[1][0].block_shape == (8, 8)
    twin = pl.BlockSpec((8, 8), lambda i, j: (i, j))
    assert fuser.pull_block_spec(lambda a: (a, -a), (square, twin))(X)[1][0].index_map(1, 2) == (1, 2)


def test_push_skips_side_inputs():
    push = fuser.push_block_spec(lambda b, y: ((y + b).T, b), pl.no_block_spec, TILES, return_out_type=True)
    (spec, side), (out, _) = push(X, X)
    assert (spec.block_shape, spec.index_map(3, 1), side, out.shape) == ((16, 8), (1, 3), pl.no_block_spec, (32, 32))


def test_refusals():
    with pytest.raises(NotImplementedError, match="sort cannot be fused"):
        fuser.pull_block_spec(jnp.sort, TILES)(X)
    ref = jax.new_ref(jnp.ones(4))
    with pytest.raises(ValueError, match="uses a Ref"):
        fuser.get_fusion_values(lambda: ref[...])
    with pytest.raises(NotImplementedError, match="no loops"):
        fuser.evaluate(lambda x: lax.fori_loop(0, 2, lambda _, v: -v, x))(1.0)
    with pytest.raises(ValueError, match="allow_transpose"):
        fuser.evaluate(jnp.transpose, allow_transpose=False)(jnp.ones((2, 3)))
    assert fuser.evaluate(jnp.transpose)(jnp.ones((2, 3))).shape == (3, 2)


def test_a_spec_that_goes_through_two_fusions_keeps_the_scalars_of_each():
    x = jnp.zeros((128, 32))

    def pulled(spec, start, rows, position):
        fn, values, scalars = fuser.get_fusion_values(lambda: lax.dynamic_slice(x, (start, 0), (rows, 32)))
        handler = fuser.make_scalar_prefetch_handler(position)
        _, ((source,),), _ = fuser.pull_block_spec(fn, spec, scalar_prefetch_handler=handler, grid_len=2)(values)
        return source, [scalar[None] for scalar in scalars]

    def index(first, second):
        spec, first_scalars = pulled(TILES, first, 32, 0)
        spec, second_scalars = pulled(spec, second, 128 - 8, 1)
        return spec.index_map(2, 1, first_scalars, second_scalars)

    assert jax.jit(index)(5, 3) == (16 + 5 + 3, 1)
