"""`tilax.ops.paged_attention`, against JAX's attention on the gathered pages."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.ops import paged_attention

LENGTHS, TABLE = np.int32([18, 7, 0, 1]), np.int32([[4, 0, 2], [1, 4, 0], [0, 0, 0], [3, 0, 0]])
PAGES = (5, 6, 2, 8)
op = partial(paged_attention, lengths=LENGTHS, page_indices=TABLE)


def reference(q, k, v):
    k, v = (pages[TABLE].reshape(len(q), -1, *pages.shape[2:]) for pages in (k, v))
    out = jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=LENGTHS)[:, 0]
    return jnp.where(LENGTHS[:, None, None] > 0, out, 0)


@pytest.mark.parametrize(("heads", "dtype"), [(2, "float32"), (6, "bfloat16")])
def test_values(backend, agree, heads, dtype):
    agree(op, reference, (4, heads, 8), PAGES, PAGES, dtype=dtype)


@pytest.mark.slow
def test_gradients(backend, agree):
    agree(op, reference, (4, 4, 8), PAGES, PAGES, gradients=True)


def test_nothing_beyond_the_lengths_is_read(agree):
    def spoilt(q, k, v):
        table = np.where(6 * np.arange(3) < LENGTHS[:, None], TABLE, 99)
        return paged_attention(q, k.at[3, 1:].set(jnp.nan), v.at[3, 1:].set(jnp.nan), LENGTHS, table)

    with tilax.checked():
        agree(spoilt, reference, (4, 4, 8), PAGES, PAGES)


def test_no_pages(agree):
    empty = (0, 6, 2, 8)
    agree(partial(op, page_indices=TABLE[:, :0]), lambda q, k, v: jnp.zeros_like(q), (4, 2, 8), empty, empty)


def test_a_page_that_does_not_exist():
    with pytest.raises(tilax.BoundsError), tilax.checked():
        op(np.ones((4, 2, 8)), np.ones(PAGES), np.ones(PAGES), page_indices=TABLE + 1)


def test_bad_arguments():
    q, pages = np.ones((4, 2, 8)), np.ones(PAGES)
    with pytest.raises(ValueError, match=r"key_pages of shape \[pages, page_size, K, 8\]"):
        op(q, pages[0], pages)
    with pytest.raises(ValueError, match=r"page_indices of shape \[4, pages_per_sequence\]"):
        op(q, pages, pages, page_indices=TABLE[:2])
    with pytest.raises(TypeError, match="integers for lengths"):
        op(q, pages, pages, lengths=LENGTHS / 2)
