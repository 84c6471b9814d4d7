"""A strict mock of NVIDIA's driver, on which JAX's real CUDA plugin and Tilax's handler run.

The C files are the driver. They call `kernels.py` for all that concerns code, and it runs that in `rig.ptx`.
Every stream is synchronous, so this shows nothing of overlap or speed.
"""
