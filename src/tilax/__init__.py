"""Tilax: Pallas kernels, compiled for CPUs and NVIDIA GPUs."""
