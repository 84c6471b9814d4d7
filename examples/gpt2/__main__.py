"""Continues a text with GPT-2, on the kernels of tilax.ops."""

import argparse
import sys
from functools import partial
from pathlib import Path

from tilax import ops

from . import checkpoint, jax_kernels, model, tilax_kernels

FORMATS = {
    "float32": lambda matrix: matrix,
    "int8": ops.quantize,
    "int4": partial(ops.quantize, dtype="int4", group_size=32),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.gpt2", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--weights", choices=FORMATS, default="float32")
    parser.add_argument("--twin", action="store_true", help="use plain JAX instead")
    parser.add_argument("--fine-tune", type=Path, metavar="FILE", help="first train on the text in this file")
    parser.add_argument("--steps", type=int, default=5, help="of fine-tuning")
    options = parser.parse_args(arguments)
    if options.twin and options.weights != "float32":
        parser.error("the twin takes only float32 weights")
    kernels = jax_kernels if options.twin else tilax_kernels
    try:
        config, weights, tokenizer = checkpoint.load(options.model)
        if options.fine_tune:
            text = tokenizer.encode(options.fine_tune.read_text(encoding="utf-8")).ids
            for step, result in enumerate(model.fine_tune(kernels, config, weights, text, options.steps)):
                loss, weights = result
                print(f"step {step}: loss {loss:.4f}", flush=True)
        weights = model.for_inference(weights, FORMATS[options.weights])
        prompt = list(tokenizer.encode(options.prompt).ids)
        print(tokenizer.decode([*prompt, *model.generate(kernels, config, weights, prompt, options.tokens)]))
    except (checkpoint.ModelError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
