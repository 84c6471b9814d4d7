"""The kernels of `tilax bench`: everyday work in both styles of Pallas, each with the same computation in plain JAX."""

from collections.abc import Callable

from tilax.timing.measure import Case
from tilax.tools.suite import attention, matmuls, offsets, rows, small_tiles, streams
from tilax.tools.suite.workload import SIZES, Workload

__all__ = ["KERNELS", "SIZES", "Workload"]

KERNELS: dict[str, Callable[[Workload], Case]] = {
    "matmul-tpu": matmuls.tpu_style,
    "matmul-triton": matmuls.triton_style,
    "matmul-int8": matmuls.quantised,
    "block-sparse": matmuls.block_sparse,
    "attention-tpu": attention.tpu_style,
    "attention-triton": attention.triton_style,
    "paged-decode": attention.paged_decode,
    "softmax": rows.softmax,
    "rms-norm": rows.rms_norm,
    "cross-entropy": rows.cross_entropy,
    "scan": streams.scan,
    "stencil": streams.stencil,
    "histogram": streams.histogram,
    "dequantise": offsets.dequantise,
    "ragged-softmax": offsets.ragged_softmax,
    "swiglu": offsets.swiglu,
    "n-body": small_tiles.n_body,
    "cholesky": small_tiles.cholesky,
}
