"""Telling `jax.debug_key_reuse` what a call does with random keys.

Left to itself, it takes every key that goes into or comes out of an unknown primitive for one that has been used.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from tilax import _jax
from tilax.tracing.jaxprs import all_equations
from tilax.tracing.program import Program

_USES = {"random_bits", "random_split", "random_gamma"}
_DERIVES = {"random_fold_in", "random_clone", "random_wrap", "random_seed"}


def fresh_keys(values: Iterable[Any]) -> list[Any]:
    """`values`, with each key replaced by a clone, which the checker does not connect with it."""
    if not _jax.option("jax_debug_key_reuse"):
        return list(values)
    return [jax.random.clone(x) if _jax.is_key(x) else x for x in values]


def operand_keys(program: Program, operands: Sequence[Any]) -> list[Any]:
    """A key counts as used up if the kernel draws from a key and has no other."""
    if _jax.option("jax_debug_key_reuse") and sum(x.size for x in operands if _jax.is_key(x)) == 1:
        names = {eqn.primitive.name for eqn in all_equations(program.body)}
        if names & _USES and not names & _DERIVES:
            return list(operands)
    return fresh_keys(operands)
