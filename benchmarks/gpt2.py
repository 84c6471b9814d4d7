"""The GPT-2 example beside its plain-JAX twin: whether they agree, and how fast they are.

python benchmarks/gpt2.py [model] [rounds]
"""

import sys
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from tilax import ops
from tilax.timing import measure

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from examples.gpt2 import checkpoint, jax_kernels, model, tilax_kernels  # noqa: E402

PROMPT, CONTEXT, NEW, TRAINED, STEPS = 1024, 128, 32, 256, 5


def fastest(timers, rounds):
    """The least time of each. They take turns, after one round to compile."""
    return np.array(measure.take_turns(timers, 0, least=rounds + 1))[:, 1:].min(axis=1)


def time_prompt(kernels, config, weights, tokens):
    return measure.time_call(lambda: model.read_prompt(kernels, config, weights, tokens, len(tokens)))


def time_decoding(kernels, config, weights, tokens):
    """The mean time of a token, after the first."""
    stream = model.generate(kernels, config._replace(end_token=None), weights, tokens, NEW + 1)
    next(stream)
    return measure.time_call(lambda: list(stream)) / NEW


def report(name, ours, theirs):
    print(f"{name:<34}{ours * 1e3:10.1f}{theirs * 1e3:10.1f}{theirs / ours:7.2f}x", flush=True)


def main(name="distilbert/distilgpt2", rounds=15):
    config, trainable, tokenizer = checkpoint.load(name)
    tokens = list(tokenizer.encode((ROOT / "LICENSE").read_text()).ids)[:PROMPT]
    weights, both = model.for_inference(trainable), (tilax_kernels, jax_kernels)
    print(f"{name}, {measure.machine()}")

    ours, theirs = (model.read_prompt(k, config, weights, jnp.array(tokens), PROMPT, last=PROMPT)[0] for k in both)
    error = float(abs(ours - theirs).max())
    print(f"The logits of {len(tokens)} tokens differ by at most {error:.1e}")
    prompt = list(tokenizer.encode("The best way to learn a new language is").ids)
    texts = [list(model.generate(k, config, weights, prompt, 64)) for k in both]
    print(f"The greedy text of {len(texts[0])} tokens is {'the same' if texts[0] == texts[1] else 'DIFFERENT'}")
    losses = [[loss for loss, _ in model.fine_tune(k, config, trainable, tokens[:TRAINED], STEPS)] for k in both]
    for label, row in zip(("Tilax", "twin"), losses, strict=True):
        print(f"Fine-tuning loss, {label:<6}" + "".join(f"{loss:9.5f}" for loss in row))

    print(f"{'':<34}{'Tilax ms':>10}{'twin ms':>10}{'speed':>8}")
    timers = [partial(time_prompt, k, config, weights, jnp.array(tokens)) for k in both]
    report(f"prompt of {len(tokens)} tokens", *fastest(timers, int(rounds)))
    formats = {
        "float32": weights,
        "int8": model.for_inference(trainable, ops.quantize),
        "int4": model.for_inference(trainable, partial(ops.quantize, dtype="int4", group_size=32)),
    }
    rivals = [(jax_kernels, weights), *((tilax_kernels, w) for w in formats.values())]
    twin, *times = fastest([partial(time_decoding, k, config, w, tokens[:CONTEXT]) for k, w in rivals], int(rounds))
    for label, seconds in zip(formats, times, strict=True):
        report(f"a token after {CONTEXT}, {label}", seconds, twin)
    return 0 if error < 1e-3 and texts[0] == texts[1] and np.allclose(*losses, rtol=1e-3) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
