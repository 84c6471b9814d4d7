"""The TPU dialect's array operations, random numbers, queries and refusals."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax.language.tpu.random import KEY_IMPL

WORDS = np.random.default_rng(0).integers(0, 2**32, (4, 6), np.uint32)


def in_kernel(function, *args):
    """`function(*args)`, which returns a list, as one kernel."""

    def kernel(*refs):
        for ref, value in zip(refs[len(args) :], function(*(ref[...] for ref in refs[: len(args)])), strict=True):
            ref[...] = value

    def traced_in_kernel():
        shapes = []
        probe = pl.pallas_call(lambda *refs: shapes.extend(map(jax.typeof, function(*(r[...] for r in refs)))), ())
        jax.eval_shape(probe, *args)
        return shapes

    return [np.asarray(x) for x in pl.pallas_call(kernel, traced_in_kernel())(*args)]


def assert_all_equal(results, expected):
    for n, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_array_equal(result, wanted, err_msg=f"result {n}")


def test_moves(backend):
    def moves(x, shift):
        return [
            pltpu.roll(x, 2, 1),
            pltpu.roll(x, shift, 0),
            pltpu.roll(x, shift, 1, stride=2, stride_axis=0),
            pltpu.repeat(x, 2, 1),
            pltpu.einshape("a(bc)->c(ab)", x, b=2),
        ]

    x = WORDS
    skewed = [np.roll(row, 7 + 2 * n) for n, row in enumerate(x)]
    expected = [np.roll(x, 2, 1), np.roll(x, 7, 0), skewed, np.hstack([x, x]), x.reshape(8, 3).T]
    assert_all_equal(in_kernel(moves, x, np.int32(7)), expected)


def test_bits(backend):
    def bits(x):
        halves, signed = pltpu.bitcast(x, jnp.uint16), x.astype(jnp.int32)
        floats = [signed.astype(jnp.float32), -x.astype(jnp.float32)]
        packed = pltpu.pack_elementwise(floats, packed_dtype=jnp.bfloat16)
        return [
            halves,
            pltpu.bitcast(halves, jnp.uint32),
            pltpu.bitcast(x, jnp.int8, dim=-1),
            pltpu.bitcast(pltpu.bitcast(x, jnp.int4), jnp.uint32),
            pltpu.pack_elementwise([signed, signed >> 16], packed_dtype=jnp.int16),
            pltpu.unpack_elementwise(x, index=1, packed_dtype=jnp.int8, unpacked_dtype=jnp.int32),
            pltpu.unpack_elementwise(packed, index=1, packed_dtype=jnp.bfloat16, unpacked_dtype=jnp.float32),
            pltpu.unpack_fp6(*pltpu.pack_fp6(x.astype(jnp.uint8))),
            pltpu.split_bits(x.astype(jnp.uint8), (2, 4))[1].astype(jnp.int32),
        ]

    x = WORDS
    halves = np.stack([x & 0xFFFF, x >> 16], axis=1).reshape(8, 6)
    rounded = (-x.astype(np.float32)).astype(jnp.bfloat16).astype(np.float32)
    field = (x << 26).view(np.int32) >> 28
    expected = [halves, x, x.view(np.int8), x, x, (x >> 8).astype(np.int8), rounded, x & 63, field]
    assert_all_equal(in_kernel(bits, x), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2fnuz])
def test_stochastic_rounding_has_no_bias_and_keeps_exact_values(dtype):
    values = np.float32([1.0, 0.0, -0.375, 1.003, -3.3, 1.99999, -1e-6, np.nan])
    x = np.repeat(values[:, None], 4096, 1)
    evenly = np.broadcast_to(np.arange(4096, dtype=np.uint32) << 20, x.shape)
    (rounded,) = in_kernel(lambda x, bits: [pltpu.stochastic_round(x, bits, target_dtype=dtype)], x, evenly)
    rounded = rounded.astype(np.float64)
    gaps = np.ptp(rounded[:-1], axis=1)
    assert np.isnan(rounded[-1]).all()
    assert (gaps > 0).tolist() == [False] * 3 + [True] * 4
    assert (abs(rounded[:-1].mean(1) - values[:-1]) <= gaps / 4096).all()


def test_convolution(backend):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 5, 6, 4), (2, 3, 2, 6)))
    numbers = {"dimension_numbers": ("NHWC", "HWIO", "NCHW")}
    grouped = {"window_strides": (2, 1), "padding": ((1, 0), (-1, 2)), "lhs_dilation": (1, 2), "rhs_dilation": (2, 1)}
    grouped |= numbers | {"feature_group_count": 2}

    def convolutions(x, w):
        flipped = pltpu.conv(x[..., :2], w, window_reversal=(True, False), batch_group_count=2, **numbers)
        return [pltpu.conv(x, w, jnp.float32(1), **grouped), flipped]

    flipped = lax.conv_general_dilated(x[..., :2], w[::-1], (1, 1), "VALID", batch_group_count=2, **numbers)
    assert_all_equal(in_kernel(convolutions, x, w), [1 + lax.conv_general_dilated(x, w, **grouped), flipped])


def draws(seed_at, params=None):
    def kernel(out_ref):
        seed_at(pl.program_id(0))
        out_ref[0] = pltpu.prng_random_bits((5, 9))
        out_ref[1] = pltpu.prng_random_bits((5, 9))

    spec = pl.BlockSpec((None, 2, 5, 9), lambda i: (i, 0, 0, 0))
    shape = jax.ShapeDtypeStruct((4, 2, 5, 9), np.int32)
    return np.asarray(pl.pallas_call(kernel, shape, grid=4, out_specs=spec, compiler_params=params)())


def test_the_generator_lasts_across_the_grid_and_equal_seeds_give_equal_streams(backend):
    once = draws(lambda i: pl.when(i == 0)(lambda: pltpu.prng_seed(3, 0)))
    each = draws(lambda i: pltpu.prng_seed(3, i % 3), pltpu.CompilerParams(dimension_semantics=["parallel"]))
    assert len(np.unique(once)) == once.size
    assert len(np.unique(each)) == each[:3].size
    assert_all_equal([each[0], each[3]], [once[0], once[0]])
    # The stream is the same everywhere: draw n is that of the seeds, and then n, folded into a key of zeros.
    key = jax.random.wrap_key_data(np.zeros((1, 2), np.uint32), impl=KEY_IMPL)
    for word in (3, 0, 5):
        key = jax.random.fold_in(key, word)
    np.testing.assert_array_equal(once[2, 1].view(np.uint32), jax.random.bits(key, (5, 9), np.uint32))


def test_stateful_samplers():
    def samples(key):
        pltpu.prng_seed(key)
        shape = (64, 64)
        uniform = pltpu.stateful_uniform(shape, jnp.float32, minval=2.0, maxval=4.0)
        return [uniform, pltpu.stateful_normal(shape, jnp.float32), pltpu.stateful_bernoulli(0.25, shape)]

    uniform, normal, coins = in_kernel(samples, pltpu.to_pallas_key(jax.random.key(1)))
    assert 2 <= uniform.min() <= uniform.max() < 4
    np.testing.assert_allclose([uniform.mean(), normal.mean(), normal.std(), coins.mean()], [3, 0, 1, 0.25], atol=0.05)


def test_sample_block_ignores_the_block_size(backend):
    key = pltpu.to_pallas_key(jax.random.key(2))

    def kernel(key_ref, out_ref):
        out_ref[...] = pltpu.sample_block(jax.random.uniform, key_ref[...], (4, 8), (2, 4), (8, 16))

    whole = pltpu.sample_block(jax.random.uniform, key, (8, 16), (2, 4), (8, 16), (0, 0))
    specs = {"in_specs": [pl.BlockSpec(memory_space=pltpu.SMEM)], "out_specs": pl.BlockSpec((4, 8), lambda *ids: ids)}
    np.testing.assert_array_equal(pl.pallas_call(kernel, whole, grid=(2, 2), **specs)(key), whole)
    assert len(np.unique(whole)) == whole.size


def test_pallas_keys_batch_and_do_not_split():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    data = jax.random.key_data(pltpu.to_pallas_key(keys))
    assert data.shape == (3, 1, 2)
    np.testing.assert_array_equal(data, jax.random.key_data(jax.vmap(pltpu.to_pallas_key)(keys)))
    with pytest.raises(NotImplementedError, match="fold_in"):
        jax.random.split(pltpu.to_pallas_key(keys[0]))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: pltpu.roll(x, -1, 0), "negative"),
        (lambda x: pltpu.roll(x, 1, -1), "has 2 axes"),
        (lambda x: pltpu.roll(x, 1, 0, stride=1), "together"),
        (lambda x: pltpu.roll(x, 1, 0, stride=1, stride_axis=0), "differ"),
        (lambda x: pltpu.bitcast(x[0], jnp.uint16), "last two axes"),
        (lambda x: pltpu.bitcast(x[:3].astype(jnp.uint8), jnp.uint16), "whole number"),
        (lambda x: pltpu.einshape("a(bc)->abc", x), "unknown"),
        (lambda x: pltpu.einshape("a(bc)->abc", x, b=4), "do not make 6"),
        (lambda x: pltpu.einshape("ab->aa", x), "same axes"),
        (lambda x: pltpu.einshape("a(b->ab", x), "arrow"),
        (lambda x: pltpu.pack_elementwise([x], packed_dtype=jnp.int8), "ratio"),
        (lambda x: pltpu.unpack_elementwise(x, index=4, packed_dtype=jnp.int8, unpacked_dtype=jnp.int32), "4 fields"),
        (lambda x: pltpu.split_bits(x, (4,)), "8-bit"),
        (lambda x: pltpu.join_bits(), "neither"),
        (lambda x: pltpu.prng_seed(x), "scalars"),
        (lambda x: pltpu.InterpretParams(on_race="ignore"), "'warn'"),
        (lambda x: pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V6E, 2), "2 cores"),
    ],
)
def test_bad_arguments_name_their_line(misuse, message):
    with pytest.raises(ValueError, match=message) as caught:
        misuse(WORDS)
    assert caught.value.loc.file == __file__


def test_device_queries():
    info = pltpu.get_tpu_info()
    assert (info.generation, info.num_cores, info.vmem_capacity_bytes, info.sparse_core) == (6, 1, 2**27, None)
    assert not pltpu.is_tpu_device()
    device = jax.sharding.AbstractDevice("TPU v5", 2, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        assert pltpu.is_tpu_device()
        assert (pltpu.get_tpu_info().chip_version, pltpu.get_tpu_info().is_megacore) == (
            pltpu.ChipVersion.TPU_V5P,
            True,
        )


def test_the_matrix_unit_is_refused():
    with pytest.raises(NotImplementedError, match=r"jnp\.dot"):
        pl.pallas_call(lambda *refs: None, (), scratch_shapes=[pltpu.ACC((8, 128), jnp.float32)])()


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_interpret_mode_selects_the_interpreter(backend):
    def is_compiled(**options):
        call = pl.pallas_call(lambda ref: ref.set(np.int32(1)), np.int32(0), **options)
        return "tilax_cpu" in jax.jit(call).lower().as_text()

    assert not is_compiled(interpret=pltpu.InterpretParams())
    with pltpu.force_tpu_interpret_mode():
        assert not is_compiled()
    pltpu.set_tpu_interpret_mode()
    try:
        assert not is_compiled()
    finally:
        pltpu.set_tpu_interpret_mode(None)
    assert is_compiled()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dialect", ["tpu", "triton"])
def test_every_name_of_the_installed_pallas_exists(dialect):
    theirs = importlib.import_module(f"jax.experimental.pallas.{dialect}")
    assert {name for name in dir(theirs) if name[0] != "_"} - set(getattr(pl, dialect).__all__) == set()
