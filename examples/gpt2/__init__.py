"""GPT-2 on the kernels of `tilax.ops`, beside a twin in plain JAX. Run `python -m examples.gpt2 --help`."""
