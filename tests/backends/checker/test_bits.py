"""Words of which only some bits were written."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.checker.screening import outcome

import tilax as pl
from tilax import tpu as pltpu

WORDS = jax.ShapeDtypeStruct((2, 8), np.uint32)
HIGH = np.uint32(0xFFFF0000)


def is_reported(kernel):
    call = pl.pallas_call(kernel, WORDS, scratch_shapes=[pltpu.VMEM(WORDS.shape, WORDS.dtype)])
    found = outcome(lambda: [call()], screened=False)[0]
    assert not isinstance(found, str) or "Unwritten memory" in found
    return isinstance(found, str)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8, jnp.uint4])
@pytest.mark.parametrize("missing", [0, 1])
def test_words_are_defined_once_a_narrower_view_has_written_each_part(dtype, missing):
    def kernel(out_ref, scratch):
        view = scratch.bitcast(dtype)
        for row in range(missing, view.shape[0]):
            view[row] = jnp.ones(8, dtype)
        pltpu.sync_copy(scratch, out_ref)

    assert is_reported(kernel) == bool(missing)


USES = {
    "the written half": (False, lambda x: x & 0xFFFF),
    "one bit more": (True, lambda x: x & 0x1FFFF),
    "the rest set": (False, lambda x: x | HIGH),
    "shifted out": (False, lambda x: x << 16),
    "not shifted far enough": (True, lambda x: x << 15),
    "shifted in": (True, lambda x: (x >> 1) & 0xFFFF),
    "truncated": (False, lambda x: x.astype(np.uint16)),
    "moved first": (False, lambda x: jnp.flip(x.reshape(8, 2), 0).reshape(2, 8) & 0xFFFF),
    "a sign spread": (True, lambda x: (x >> 8).astype(np.int16).astype(np.uint32) >> 16),
    "after arithmetic": (True, lambda x: (x // 3) & 0xFFFF),
    "as a count": (True, lambda x: (np.uint32(1) << x) & 0xFFFF),
    "as a condition": (True, lambda x: jnp.where(x > 9, x << 1, 0) & 0xFFFF),
    "as an index": (True, lambda x: (lambda row: (x << 1)[row])(x[0, 0] % 2) & jnp.full_like(x, 0xFFFF)),
}


def on_half_written(use):
    def kernel(out_ref, scratch):
        scratch[...] = (scratch[...] & HIGH) | 0x1234
        out_ref[...] = use(scratch[...]).astype(np.uint32)

    return kernel


@pytest.mark.parametrize("name", USES)
def test_only_the_unwritten_bits_of_a_word_are_reported(name):
    expected, use = USES[name]
    assert is_reported(on_half_written(use)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_random_masks_and_shifts_are_reported_just_if_the_unwritten_bits_matter(seed):
    rng = random.Random(seed)
    for _ in range(8):
        steps = [rng.choice(["<<", ">>", "&", "|"]) for _ in range(3)]
        operands = [rng.randrange(24) if len(x) == 2 else (2**32 - 1) >> rng.randrange(32) for x in steps]
        use = eval("lambda x: (((x" + "".join(f" {x} np.uint32({n}))" for x, n in zip(steps, operands, strict=True)))
        matters = use(np.uint32(0x1234)) != use(HIGH | 0x1234)
        assert is_reported(on_half_written(use)) == matters, (steps, operands)
