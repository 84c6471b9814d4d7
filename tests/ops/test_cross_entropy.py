"""`tilax.ops.cross_entropy`, against a log-softmax of all the logits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.ops import cross_entropy


def reference(x, weights, labels):
    chosen = jnp.take_along_axis(jax.nn.log_softmax(x @ weights), labels[..., None], -1)[..., 0]
    return jnp.where(labels < 0, 0, -chosen)


def check(agree, tokens, depth, words, **options):
    labels = np.asarray(np.random.default_rng(0).integers(-words // 4 + 1, words, tokens))
    functions = (partial(f, labels=labels) for f in (cross_entropy, reference))
    agree(*functions, (*tokens, depth), (depth, words), result_dtype="float32", **options)


@pytest.mark.parametrize("gradients", [False, True])
def test_ragged_blocks(backend, agree, gradients):
    check(agree, (2, 150), 12, 1100, gradients=gradients)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types(backend, agree, dtype):
    check(agree, (300,), 12, 1100, dtype=dtype, gradients=True)


@pytest.mark.parametrize(("tokens", "depth", "words"), [((300,), 4, 600), ((), 1, 1), ((0,), 3, 5), ((3,), 0, 5)])
def test_it_relies_on_no_padding(agree, tokens, depth, words):
    with tilax.checked():
        check(agree, tokens, depth, words, gradients=True)


def test_labels_outside_the_vocabulary():
    loss = cross_entropy(np.ones((3, 2)), np.ones((2, 4)), np.array([-100, 3, 4]))
    np.testing.assert_allclose(loss, [0, np.log(4), np.nan], rtol=1e-5)


def test_the_logits_are_never_stored():
    x, weights = jax.ShapeDtypeStruct((2048, 16), "float32"), jax.ShapeDtypeStruct((16, 8192), "float32")
    step = jax.jit(jax.grad(lambda x, weights: cross_entropy(x, weights, np.arange(2048)).sum(), (0, 1)))
    assert step.lower(x, weights).compile().memory_analysis().temp_size_in_bytes < 2048 * 8192


def test_bad_arguments():
    x, weights, labels = np.ones((3, 2)), np.ones((2, 4)), np.arange(3)
    with pytest.raises(ValueError, match=r"weights of shape \[2, vocab\], not \[4, 2\]"):
        cross_entropy(x, weights.T, labels)
    with pytest.raises(ValueError, match=r"labels of shape \[3\]"):
        cross_entropy(x, weights, labels[:2])
    with pytest.raises(TypeError, match="integers for labels"):
        cross_entropy(x, weights, labels / 2)
