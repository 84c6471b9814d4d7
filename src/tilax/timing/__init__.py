"""Timing kernels, and measuring what the machine can do."""
