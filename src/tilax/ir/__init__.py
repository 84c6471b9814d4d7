"""The tile IR. `ops.py` defines it, and `verifier.py` holds its rules. Nothing here knows of JAX."""

from tilax.ir.affine import Affine, Atom, Indexable, Lane, Window, lane, lanes, linearize
from tilax.ir.builder import Builder
from tilax.ir.dtypes import DType
from tilax.ir.ops import Block, Kernel, Op, Order
from tilax.ir.printer import to_text
from tilax.ir.values import Buffer, Shape, Value, broadcast_shapes
from tilax.ir.verifier import verify

__all__ = [
    "Affine",
    "Atom",
    "Block",
    "Buffer",
    "Builder",
    "DType",
    "Indexable",
    "Kernel",
    "Lane",
    "Op",
    "Order",
    "Shape",
    "Value",
    "Window",
    "broadcast_shapes",
    "lane",
    "lanes",
    "linearize",
    "to_text",
    "verify",
]
