"""`jax.random`, with JAX's bits. A key's own generator is traced, down to the hash functions here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.frontend.converter import Converter, Equation, Item, expansion, rule
from tilax.frontend.rules.bits import multiply_high
from tilax.frontend.rules.reductions import for_each
from tilax.frontend.values import Bundle
from tilax.ir import Buffer, DType, Shape, Value, dtypes, lanes, linearize

_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PHILOX_FACTORS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_PHILOX_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_GENERATOR = ("generator key 0", "generator key 1", "generator count")


@expansion("threefry2x32")
def threefry2x32(k1: jax.Array, k2: jax.Array, x1: jax.Array, x2: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry with 20 rounds, from "Parallel random numbers: as easy as 1, 2, 3". All are uint32, and broadcast."""
    keys = (k1, k2, k1 ^ k2 ^ _THREEFRY_PARITY)
    x1, x2 = x1 + k1, x2 + k2
    for n in range(5):
        for distance in _THREEFRY_ROTATIONS[n % 2]:
            x1 = x1 + x2
            x2 = x1 ^ ((x2 << distance) | (x2 >> (32 - distance)))
        x1, x2 = x1 + keys[(n + 1) % 3], x2 + (keys[(n + 2) % 3] + (n + 1))
    return x1, x2


@expansion("philox4x32")
def _philox4x32(k1: jax.Array, k2: jax.Array, *counter: jax.Array) -> list[jax.Array]:
    """Philox with 10 rounds, from the same paper."""
    (a, b, c, d), (m, n) = counter, _PHILOX_FACTORS
    for _ in range(10):
        a, b, c, d = multiply_high(c, n) ^ b ^ k1, c * n, multiply_high(a, m) ^ d ^ k2, a * m
        k1, k2 = k1 + _PHILOX_KEY_STEPS[0], k2 + _PHILOX_KEY_STEPS[1]
    return [a, b, c, d]


@expansion("philox2x32")
def _philox2x32(key: jax.Array, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    factor = np.uint32(0xD256D193)
    for _ in range(10):
        a, b, key = multiply_high(a, factor) ^ b ^ key, a * factor, key + _PHILOX_KEY_STEPS[0]
    return a, b


@rule("rng_bit_generator", kinds=["plain", "empty"])
def _rng_bit_generator(cx: Converter, eq: Equation, state: Value) -> list[Item]:
    if eq.params["algorithm"] == lax.RandomAlgorithm.RNG_THREE_FRY:
        return cx.leave_to_host(eq, [state], "with RNG_THREE_FRY")
    return cx.expand(_philox_stream, eq.inputs, [state], shape=eq.outputs[1].shape, dtype=eq.outputs[1].dtype)


def _philox_stream(state: jax.Array, *, shape: Shape, dtype: DType) -> tuple[jax.Array, jax.Array]:
    """XLA's generator. The first half of the state is both the key and the high half of the counter."""
    key, low = lax.bitcast_convert_type(state.reshape(2, -1), np.uint64).reshape(2)
    count = math.prod(shape) * (2 if dtype.itemsize == 8 else 1)
    blocks = -(-count // 4)
    lows = low + lax.iota(np.uint64, blocks)
    halves = [(x >> shift).astype(np.uint32) for x in (key, lows, key + (lows < low)) for shift in (0, 32)]
    words = jnp.stack(_philox4x32(*halves), 1).reshape(-1)[:count]
    bits = lax.bitcast_convert_type(words.reshape(-1, 2), dtype) if dtype.itemsize == 8 else words.astype(dtype)
    following = lax.bitcast_convert_type(jnp.stack([key, low + blocks]), state.dtype)
    return following.reshape(state.shape), bits.reshape(shape)


@rule("iota_2x32_shape")
def _counters(cx: Converter, eq: Equation) -> tuple[Value, Value]:
    shape = eq.output.shape
    position = linearize(lanes(shape), shape)
    high = cx.constant(0, dtypes.UINT32)
    if math.prod(shape) > 2**32:
        high = cx.convert(cx.apply("shr", cx.index(position, shape), 32), dtypes.UINT32)
    return high, cx.index(position, shape, dtypes.UINT32)


@rule("random_wrap", kinds=["key"])
def _wrap(cx: Converter, eq: Equation, data: Value) -> Bundle:
    return Bundle((data,))


@rule("random_unwrap", kinds=["key"])
def _unwrap(cx: Converter, eq: Equation, keys: Bundle) -> Value:
    return keys.parts[0]


@expansion("random_seed", kinds=["key"])
def _seed(seeds: jax.Array, *, impl: Any, **_: Any) -> jax.Array:
    return jax.random.wrap_key_data(for_each(impl.seed, seeds.shape)(seeds), impl=impl)


@expansion("random_split", kinds=["key"])
def _split(keys: jax.Array, *, shape: Shape, **_: Any) -> jax.Array:
    impl = _jax.key_impl(keys.dtype)
    data = for_each(lambda key: impl.split(key, shape), keys.shape)(jax.random.key_data(keys))
    return jax.random.wrap_key_data(data, impl=impl)


@expansion("random_fold_in", kinds=["key"])
def _fold_in(keys: jax.Array, messages: jax.Array, **_: Any) -> jax.Array:
    impl, shape = _jax.key_impl(keys.dtype), jnp.broadcast_shapes(keys.shape, messages.shape)
    data = jnp.broadcast_to(jax.random.key_data(keys), (*shape, *impl.key_shape))
    return jax.random.wrap_key_data(for_each(impl.fold_in, shape)(data, jnp.broadcast_to(messages, shape)), impl=impl)


@expansion("random_gamma", kinds=["key"])
def _gamma(keys: jax.Array, a: jax.Array, *, log_space: bool, **_: Any) -> jax.Array:
    return _jax.sampler("gamma")(keys, a, log_space=log_space, use_vmap=True)


@expansion("random_poisson", kinds=["key"])
def _poisson(keys: jax.Array, rate: jax.Array, *, dtype: DType, **_: Any) -> jax.Array:
    with jax.enable_x64(rate.dtype == dtypes.FLOAT64 or dtype.itemsize == 8):
        return _jax.sampler("poisson")(keys, rate, dtype=dtype)


@rule("random_bits", kinds=["key"])
def _random_bits(cx: Converter, eq: Equation, keys: Bundle) -> list[Item]:
    if eq.params.get("num_streams", 1) != 1:
        return cx.leave_to_host(eq, [keys], "with several streams")
    return cx.expand(_bits, eq.inputs, [keys], bit_width=eq.params["bit_width"], shape=eq.params["shape"])


def _bits(keys: jax.Array, *, bit_width: int, shape: Shape) -> jax.Array:
    impl = _jax.key_impl(keys.dtype)
    return for_each(lambda key: impl.random_bits(key, bit_width, shape), keys.shape)(jax.random.key_data(keys))


def _generator(cx: Converter) -> list[Buffer]:
    """The state of the TPU dialect's generator. A kernel that seeds at each grid point gets it privatised."""
    return [cx.lasting_scalar(name, dtypes.UINT32) for name in _GENERATOR]


@rule("tilax_prng_seed")
def _seed_generator(cx: Converter, eq: Equation, *key: Value) -> None:
    for buffer, word in zip(_generator(cx), (*key, cx.constant(0, dtypes.UINT32)), strict=True):
        cx.store(buffer, None, word)


@rule("tilax_prng_draw")
def _draw(cx: Converter, eq: Equation) -> list[Value]:
    buffers = _generator(cx)
    state = [cx.load(buffer) for buffer in buffers]
    cx.store(buffers[-1], None, cx.apply("add", state[-1], 1))
    return state
