"""Counting the work in a function, for `cost_estimate=`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from tilax import _jax
from tilax.language.params import CostEstimate

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "max", "min", "floor", "ceil", "round"}
_TRANSCENDENTAL = {"exp", "log", "sqrt", "logistic", "sin", "cos", "tan", "sinh", "cosh", "tanh"}
_TRANSCENDENTAL |= {"asin", "acos", "atan"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def estimate_cost(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> CostEstimate:
    """What `fun` costs on arrays with the shapes and dtypes of `args`. The keywords are static.

    It counts products, basic arithmetic and transcendental functions, but not reductions, loops or branches.
    """
    traced = jax.make_jaxpr(lambda *arrays: fun(*arrays, **kwargs))(*args)
    equations = list(_equations(traced))
    return CostEstimate(
        flops=sum(map(_flops, equations)),
        transcendentals=sum(_size(eqn) for eqn in equations if eqn.primitive.name in _TRANSCENDENTAL),
        bytes_accessed=sum(math.prod(x.shape) * x.dtype.itemsize for x in (*traced.in_avals, *traced.out_avals)),
    )


def _equations(jaxpr: Any) -> Iterator[_jax.Eqn]:
    for eqn in _jax.open_jaxpr(jaxpr)[0].eqns:
        if eqn.primitive.name in _CALLS:
            yield from _equations(eqn.params[_CALLS[eqn.primitive.name]])
        else:
            yield eqn


def _size(eqn: _jax.Eqn) -> int:
    return math.prod(eqn.outvars[0].aval.shape)


def _flops(eqn: _jax.Eqn) -> int:
    match eqn.primitive.name:
        case "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            return 2 * _size(eqn) * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
        case "integer_pow":
            exponent = abs(eqn.params["y"])
            return _size(eqn) * (max(exponent.bit_length() - 1, 0) + exponent.bit_count()) if exponent > 1 else 0
    return _size(eqn) if eqn.primitive.name in _ARITHMETIC else 0
