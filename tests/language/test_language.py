"""The names that a kernel calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import tpu, triton
from tilax.launch.options import use_backend


@pytest.fixture(autouse=True)
def _interpreted():
    with use_backend("interpreter"):
        yield


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def test_sizes():
    assert (pl.cdiv(7, 2), pl.cdiv(8, 2), pl.align_to(9, 4)) == (4, 4, 12)
    np.testing.assert_array_equal(pl.cdiv(jnp.arange(5), 2), [0, 1, 1, 2, 2])
    assert [pl.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, 1025)] == [1, 1, 2, 4, 1024, 2048]
    assert pl.strides_from_shape((2, 3, 4)) == (12, 4, 1)


def test_slices():
    assert (pl.ds(None), pl.ds(3), pl.dslice(1, 3, 2)) == (slice(None), pl.Slice(0, 3), pl.Slice(1, 3, 2))


def test_specs_and_params_are_values():
    assert pl.BlockSpec((2,)).replace(memory_space=tpu.SMEM) == pl.BlockSpec((2,), memory_space=tpu.SMEM)
    assert len({tpu.CompilerParams(["parallel"]), tpu.CompilerParams().replace(dimension_semantics=("parallel",))}) == 1
    assert tpu.VMEM.like(np.zeros((2, 3), np.int8)) == tpu.VMEM((2, 3), jnp.int8)


def test_shared_function_sees_the_size_of_each_grid():
    size = jax.jit(lambda: pl.num_programs(0))

    def kernel(o_ref):
        o_ref[...] = size()

    assert [pl.pallas_call(kernel, ints(), grid=(n,))() for n in (2, 3, jnp.int32(4))] == [2, 3, 4]


def test_named_axes():
    def kernel(o_ref):
        o_ref[lax.axis_index("i"), pl.program_id(1)] = lax.axis_size("j") * pl.program_id(0) + lax.axis_index("j")

    np.testing.assert_array_equal(pl.pallas_call(kernel, ints(2, 3), grid=(("i", 2), ("j", 3)))().ravel(), range(6))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("bounds", [(1, 4, 1), (1, 8, 3), (3, 0, -1), (9, 2, -4), (4, 4, 2), (5, 1, 2)])
def test_loop_follows_range(bounds, traced):
    def kernel(bounds_ref, o_ref):
        lower, upper, step = (bounds_ref[n] for n in range(3)) if traced else bounds

        @pl.loop(lower, upper, step=step, init_carry=0)
        def digits(i, carry):
            return 10 * carry + i

        o_ref[...] = digits

    assert pl.pallas_call(kernel, ints())(np.array(bounds, np.int32)) == int("0" + "".join(map(str, range(*bounds))))


def indices_of_loop(*bounds):
    """Those of the bounds that are NumPy scalars are traced."""

    def kernel(refs, o_ref):
        lower, upper, step = (x if ref is None else ref[...] for ref, x in zip(refs, bounds, strict=True))
        o_ref[...] = jnp.zeros_like(o_ref)

        @pl.loop(lower, upper, step=step, init_carry=np.int32(0))
        def count(i, n):
            o_ref[jnp.minimum(n + 1, 8)] = i.astype(np.float32)
            return n + 1

        o_ref[0] = count.astype(np.float32)

    out = pl.pallas_call(kernel, np.zeros(9, np.float32))([x if isinstance(x, np.generic) else None for x in bounds])
    return np.asarray(out)[1:][: int(out[0])].tolist()


@pytest.mark.parametrize(
    "bounds",
    [
        (np.int8(-100), np.int8(100), 50),
        (np.int8(127), np.int8(-128), np.int8(-128)),
        (np.uint8(253), 258, 1),
        (-2, np.uint8(3), 1),
        (np.uint8(9), np.uint8(2), -3),
        (np.uint32(3), -1, -1),
        (np.uint32(3 * 2**30), np.uint32(0), -(2**30)),
        (np.int32(-(2**31)), np.int32(2**31 - 1), 2**30),
        (np.int32(2**30), np.int32(-(2**31)), np.int32(-(2**30))),
        (np.int32(-1), np.int32(2**31 - 1), 2**30),
        (0, 2**31, 2**30),
    ],
    ids=str,
)
def test_loop_follows_range_where_its_types_would_wrap(bounds):
    assert indices_of_loop(*bounds) == np.float32(range(*map(int, bounds))).tolist()


def test_loop_over_the_whole_of_int64():
    with jax.enable_x64(True):
        assert indices_of_loop(np.int64(-(2**63)), np.int64(2**63 - 1), 2**62) == [-(2**63), -(2**62), 0, 2**62]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [((0, 2**32, 2**30), "does not fit"), ((0, 2.5, 1), "in integers"), ((0, 3, np.float32(0.5)), "in integers")],
)
def test_loop_refuses_what_it_cannot_count(bounds, message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*test_language\.py"):
        indices_of_loop(*bounds)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_helpers_do_not_wrap_in_narrow_types(dtype):
    most = np.iinfo(dtype).max
    assert pl.cdiv(jnp.array(most, dtype), 16) == (most + 1) // 16
    rolled = tpu.roll(jnp.tile(jnp.arange(300), (2, 1)), jnp.array(100, dtype), 1, stride=1, stride_axis=0)
    np.testing.assert_array_equal(rolled, [np.roll(np.arange(300), shift) for shift in (100, 101)])


def test_when():
    def kernel(o_ref):
        i = pl.program_id(0)
        o_ref[i] = 0
        pl.when(i)(lambda: o_ref.set(o_ref[i] + 1, i))
        pl.when(True)(lambda: o_ref.set(o_ref[i] + 10, i))
        pl.when(False)(lambda: pytest.fail("traced"))

    np.testing.assert_array_equal(pl.pallas_call(kernel, ints(3), grid=3)(), [10, 11, 11])


def test_dot_widens_and_transposes():
    def kernel(x_ref, o_ref):
        o_ref[...] = triton.dot(x_ref[...], x_ref[...], trans_a=True)

    x = np.arange(100, 106, dtype=np.int8).reshape(3, 2)
    np.testing.assert_array_equal(pl.pallas_call(kernel, ints(2, 2))(x), x.T.astype(int) @ x)


def test_masked_swap_and_local_refs():
    def kernel(o_ref):
        local = jax.new_ref(jnp.arange(4))
        o_ref[0] = pl.swap(local, ..., jnp.full(4, 9), mask=jnp.arange(4) > 1)
        o_ref[1] = jax.freeze(local)

    np.testing.assert_array_equal(pl.pallas_call(kernel, ints(2, 4))(), [[0, 0, 2, 3], [0, 1, 9, 9]])


@pytest.mark.parametrize(
    "mistake, report",
    [
        (lambda ref: pl.program_id(1), "axis that the grid lacks"),
        (lambda ref: pl.when(ref[...] > 0), "must be a scalar"),
        (lambda ref: pl.when(ref[0] > 0)(lambda: 1), "must return None"),
        (lambda ref: pl.loop(0, 4, step=0), "step of a loop is 0"),
        (lambda ref: pl.dot(ref[...], ref[...]), "two matrices"),
        (lambda ref: pl.load(ref, ..., mask=jnp.ones(3, bool)), "does not broadcast"),
        (lambda ref: triton.store(ref, jnp.ones(4)), "does not match the Ref"),
        (lambda ref: ref.set(1), "Invalid shape"),
        (lambda ref: ref.set(jnp.ones(4)), "Invalid dtype"),
        (lambda ref: ref[pl.ds(3, 2)], "out of bounds"),
        (lambda ref: tpu.VMEM((-1,), np.int32), "not a valid shape"),
        (lambda ref: pl.CostEstimate(1.5, 0, 0), "must be a Python int"),
    ],
)
def test_mistakes_name_the_line_the_cause_and_the_fix(mistake, report):
    with pytest.raises(ValueError, match=rf"(?s){report}.*test_language.py:\d+.*lambda ref.*Cause: .*Fix: "):
        pl.pallas_call(mistake, ints(4), grid=1)()


def test_program_id_outside_a_kernel():
    with pytest.raises(ValueError, match="outside a kernel"):
        pl.program_id(0)
