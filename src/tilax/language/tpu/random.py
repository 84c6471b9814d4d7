"""The TPU dialect's random numbers: one Threefry stream, the same on every backend and for any number of threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Effect, Primitive
from jax.extend.random import define_prng_impl, threefry2x32_p
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError
from tilax.language.grid import program_id

_WORD = jax.core.ShapedArray((), np.uint32)


@dataclass(frozen=True)
class _GeneratorEffect(Effect):
    """Reads or writes the core's generator, which is a key of two words and a count of its draws."""


_jax.allow_effect(_GeneratorEffect)
seed_p = Primitive("tilax_prng_seed")  # Takes the key, and resets the count.
draw_p = Primitive("tilax_prng_draw")  # Returns the key and the count, and advances the count.
seed_p.multiple_results = draw_p.multiple_results = True
seed_p.def_effectful_abstract_eval(lambda *_: ([], {_GeneratorEffect()}))
draw_p.def_effectful_abstract_eval(lambda: ([_WORD] * 3, {_GeneratorEffect()}))


def _hash(key: Sequence[Any], counter: Sequence[Any]) -> list[jax.Array]:
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*(jnp.asarray(x, np.uint32) for x in (*key, *counter))))


def _fold(key: Sequence[Any], value: Any) -> list[jax.Array]:
    """A new key. The counter's first word is all ones, where that of a draw is zero."""
    word = jnp.asarray(value, np.uint32)
    return _hash(key, (word | ~word, word))  # Under vmap, XLA's Threefry needs both words batched alike.


def _words(data: jax.Array) -> list[jax.Array]:
    return [data[0, 0], data[0, 1]]


def _data(words: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(words).reshape(1, 2)


def _random_bits(data: jax.Array, bit_width: int, shape: Sequence[int]) -> jax.Array:
    if bit_width != 32:
        raise SpecError.here(
            f"A Pallas key cannot draw {bit_width}-bit values.",
            cause="Its draws are 32 bits wide.",
            fix="Draw float32 or uint32, and convert.",
        )
    place = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        place = place * size + lax.broadcasted_iota(np.uint32, shape, axis)
    high, low = _hash(_words(data), (0, place))
    return high ^ low


def _split(data: jax.Array, shape: Sequence[int]) -> jax.Array:
    cause, fix = "The TPU dialect's keys have no split.", "Use jax.random.fold_in, or split before to_pallas_key."
    raise UnsupportedError.here("A Pallas key cannot be split.", cause=cause, fix=fix)


KEY_IMPL = define_prng_impl(
    key_shape=(1, 2),
    seed=lambda seed: _data(_fold((0, 0), seed)),
    split=_split,
    random_bits=_random_bits,
    fold_in=lambda data, value: _data(_fold(_words(data), value)),
    name="pallas_tpu",
    tag="pl",
)


def to_pallas_key(key: jax.Array) -> jax.Array:
    """Turn a JAX key, or an array of them, into keys of the "pallas_tpu" kind."""
    if not _jax.is_key(key):
        key = jax.random.wrap_key_data(key)
    # Some generators draw other bits under vmap, so the words of the key itself are hashed.
    data = jax.random.key_data(key).reshape(*key.shape, -1)
    words = _mixed([data[..., n] for n in range(data.shape[-1])])
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1)[..., None, :], impl=KEY_IMPL)


def prng_seed(*seeds: ArrayLike) -> None:
    """Start the core's generator from integer scalars or a key. Its state lasts from one grid point to the next."""
    words: list[jax.Array] = []
    for seed in seeds:
        aval = jax.typeof(seed)
        if aval.shape or not (_jax.is_key(seed) or jnp.issubdtype(aval.dtype, jnp.integer)):
            raise SpecError.here(
                "prng_seed takes integer scalars or a key.",
                cause=f"It was given {aval.str_short()}.",
                fix="Pass each element as an argument of its own, as in prng_seed(seed_ref[0], seed_ref[1]).",
            )
        if _jax.is_key(seed):
            words += list(jax.random.key_data(seed).ravel())
        else:
            words.append(jnp.asarray(np.uint32(seed % 2**32) if isinstance(seed, int) else seed))
    seed_p.bind(*_mixed(words or [jnp.uint32(0)]))


def prng_random_bits(shape: Sequence[int]) -> jax.Array:
    """Random int32 values from the core's generator."""
    return lax.bitcast_convert_type(_random_bits(_next_data(), 32, tuple(shape)), np.int32)


def _stateful(sampler: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def sample(*args: Any, **kwargs: Any) -> jax.Array:
        return sampler(jax.random.wrap_key_data(_next_data(), impl=KEY_IMPL), *args, **kwargs)

    sample.__name__ = sample.__qualname__ = f"stateful_{sampler.__name__}"
    sample.__doc__ = f"`jax.random.{sampler.__name__}` without the key. It draws from the core's generator."
    return sample


stateful_bits = _stateful(jax.random.bits)
stateful_uniform = _stateful(jax.random.uniform)
stateful_normal = _stateful(jax.random.normal)
stateful_bernoulli = _stateful(jax.random.bernoulli)


def sample_block(
    sampler_fn: Callable[..., jax.Array],
    global_key: jax.Array,
    block_size: Sequence[int],
    tile_size: Sequence[int],
    total_size: Sequence[int],
    block_index: Sequence[ArrayLike] | None = None,
    **kwargs: Any,
) -> jax.Array:
    """One block of a random array of shape `total_size`. `block_index` defaults to the program ids.

    A tile depends only on the key and on its place in the array, so any block size gives the same array.
    """
    rank = len(block_size)
    index = [program_id(axis) for axis in range(rank)] if block_index is None else block_index
    same_ranks = len(tile_size) == len(total_size) == len(index) == rank
    if not same_ranks or any(tile < 1 or block % tile for block, tile in zip(block_size, tile_size, strict=True)):
        raise SpecError.here(
            "The sizes of sample_block do not fit together.",
            cause=f"It has blocks of {block_size}, tiles of {tile_size}, {total_size} in all and {len(index)} indices.",
            fix="Give each an entry for every axis, and make the tile divide the block.",
        )
    counts = [block // tile for block, tile in zip(block_size, tile_size, strict=True)]
    places = jnp.zeros(counts, np.uint32)
    for axis in range(rank):
        first = jnp.asarray(index[axis], np.uint32) * counts[axis]
        places *= -(-total_size[axis] // tile_size[axis])
        places += first + lax.broadcasted_iota(np.uint32, counts, axis)

    def tile(place: jax.Array) -> jax.Array:
        return sampler_fn(jax.random.fold_in(global_key, place), shape=tuple(tile_size), **kwargs)

    tiles = jax.vmap(tile)(places.reshape(math.prod(counts))).reshape(*counts, *tile_size)
    return tiles.transpose([n for axis in range(rank) for n in (axis, rank + axis)]).reshape(block_size)


def _mixed(words: Sequence[jax.Array]) -> list[jax.Array]:
    key: list[Any] = [0, 0]
    for word in words:
        key = _fold(key, word)
    return key


def _next_data() -> jax.Array:
    *key, count = draw_p.bind()
    return _data(_fold(key, count))
