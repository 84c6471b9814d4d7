"""The costs of the JAX operations that the frontend expands into many ops, none of which the user wrote."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from tilax import _jax
from tilax.errors import Location
from tilax.ir.remarks import Cost

_KINDS = {
    "sort": (
        "makes many passes over each row",
        "use lax.top_k or argmax if only the largest are needed, or sort shorter rows",
    ),
    "top_k approx_top_k": ("makes a pass for each element that it picks, or sorts", "pick fewer, or from shorter rows"),
    "random_bits random_split random_fold_in threefry2x32 philox4x32 rng_bit_generator tilax_prng_draw": (
        "runs many rounds of a cipher for each number",
        "draw fewer numbers, or several narrow ones from each word",
    ),
    "random_gamma random_poisson": ("draws again until every lane accepts", "draw fewer numbers"),
    "lgamma digamma polygamma zeta igamma igammac regularized_incomplete_beta erf_inv bessel_i0e bessel_i1e": (
        "sums a long series for each element",
        "use it on fewer elements",
    ),
    "cholesky triangular_solve": ("takes a step for each row, in order", "use smaller blocks, and dots between them"),
}
_EXPANDED = {name: clauses for names, clauses in _KINDS.items() for name in names.split()}


def costly_operations(jaxpr: Any, enclosing: Location | None = None) -> Iterator[tuple[Location, Cost]]:
    for eqn in _jax.open_jaxpr(jaxpr)[0].eqns:
        name, is_pipeline = eqn.primitive.name, eqn.primitive.name == "tilax_nested"
        inner = [eqn.params["program"].body] if is_pipeline else list(jaxprs_in_params(eqn.params))
        loc = _jax.equation_location(eqn, enclosing) if inner or name in _EXPANDED else None
        if loc and name in _EXPANDED:
            text, fix = _EXPANDED[name]
            yield loc, Cost("operation", f"{name.removeprefix('tilax_')} {text}", fix)
        for part in inner:
            yield from costly_operations(part, loc)
