"""Pallas's fuser, which moves the JAX ops around a kernel into it."""

from tilax.fuser._custom import BlockIndexTransform, custom_fusion
from tilax.fuser._fuse import fuse
from tilax.fuser._fusible import Fusion, fusible
from tilax.fuser._specs import (
    block_spec_with_prefetch,
    filter_no_block_specs,
    make_scalar_prefetch_handler,
    pull_block_spec,
    push_block_spec,
    push_pull_block_spec,
)
from tilax.fuser._values import (
    evaluate,
    get_fusion_values,
    get_stateful_input_fusion_values,
    get_stateful_output_fusion_values,
)

__all__ = [
    "BlockIndexTransform",
    "Fusion",
    "block_spec_with_prefetch",
    "custom_fusion",
    "evaluate",
    "filter_no_block_specs",
    "fuse",
    "fusible",
    "get_fusion_values",
    "get_stateful_input_fusion_values",
    "get_stateful_output_fusion_values",
    "make_scalar_prefetch_handler",
    "pull_block_spec",
    "push_block_spec",
    "push_pull_block_spec",
]
