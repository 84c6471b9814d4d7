"""Ready-made kernels. They are written against Tilax's public API alone, as yours are."""

from tilax.ops._attention import attention
from tilax.ops._cross_entropy import cross_entropy
from tilax.ops._grouped_matmul import grouped_matmul
from tilax.ops._matmul import matmul
from tilax.ops._normalise import layer_norm, rms_norm, softmax
from tilax.ops._paged_attention import paged_attention
from tilax.ops._quantized import Quantized, quantize, quantized_matmul

__all__ = [
    "Quantized",
    "attention",
    "cross_entropy",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "paged_attention",
    "quantize",
    "quantized_matmul",
    "rms_norm",
    "softmax",
]
