"""The primitives of JAX that work on each element alone."""

from tilax import _jax

_NAMES = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    fmuladd ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg
    nextafter not or polygamma polynomial population_count pow pvary real reduce_precision regularized_incomplete_beta
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor zeta
"""
_ELEMENTWISE = frozenset(_NAMES.split())


def is_elementwise(eqn: _jax.Eqn) -> bool:
    """Its operands are scalars, or have the result's rank and may stretch along axes of size 1."""
    if eqn.primitive.name == "bitcast_convert_type":
        return bool(eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape)
    return eqn.primitive.name in _ELEMENTWISE
