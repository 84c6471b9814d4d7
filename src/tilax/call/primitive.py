"""The primitive that stands for a call in a jaxpr.

Its parameters are `program`, which transformations rewrite, and `backend`. It lowers to a launch of the program's IR.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir

from tilax import _jax
from tilax.call.fingerprint import fingerprint
from tilax.call.launch import KernelEffect, Launch, launch
from tilax.frontend import build_kernel
from tilax.ir import Kernel, to_text
from tilax.language.memory import array_type
from tilax.language.params import SideEffectType, side_effects
from tilax.language.program import Program

call_p = Primitive("tilax_call")
call_p.multiple_results = True

_launches: weakref.WeakKeyDictionary[Program, Launch] = weakref.WeakKeyDictionary()


def _prepare(program: Program) -> Launch:
    if program not in _launches:
        if program.debug:
            print(f"The jaxpr of {program.name}:\n{program.body}\n")
        kernel = build_kernel(program)
        if program.debug:
            print(f"The IR of {program.name}:\n{to_text(kernel)}\n")
        _launches[program] = Launch(
            kernel,
            fingerprint(kernel),
            result_types=tuple(output.dtype for output in program.outputs),
            has_side_effects=side_effects(program.compiler_params) is not SideEffectType.PURE,
            debug=program.debug,
        )
    return _launches[program]


@call_p.def_effectful_abstract_eval
def _result_types(*operands: _jax.Aval, program: Program, backend: str) -> tuple[list[_jax.Aval], set[KernelEffect]]:
    is_kept = side_effects(program.compiler_params) is SideEffectType.SIDE_EFFECTING
    return [array_type(output.shape, output.dtype) for output in program.outputs], {
        KernelEffect()
    } if is_kept else set()


@_jax.cache(1024)
def _jitted(prepared: Launch, backend: str) -> Callable[..., Any]:
    """Launches compare by content, so code that builds the same call again and again compiles it once."""
    return jax.jit(lambda *operands: launch(prepared, backend, operands))


@call_p.def_impl
def _run(*operands: Any, program: Program, backend: str) -> Any:
    with jax.disable_jit(False):
        return _jitted(_prepare(program), backend)(*operands)


def _lower(*operands: jax.Array, program: Program, backend: str) -> list[jax.Array]:
    return launch(_prepare(program), backend, operands)


mlir.register_lowering(call_p, mlir.lower_fun(_lower, multiple_results=True))


def trace_kernels(f: Callable[..., Any], *args: Any) -> list[Kernel]:
    """The IR, before any pass, of each `pallas_call` that `f(*args)` makes."""
    return [build_kernel(program) for program in _programs(jax.make_jaxpr(lambda *a: f(*a))(*args))]


def _programs(jaxpr: Any) -> Iterator[Program]:
    for eqn in _jax.open_jaxpr(jaxpr)[0].eqns:
        if eqn.primitive is call_p:
            yield eqn.params["program"]
        for inner in jaxprs_in_params(eqn.params):
            yield from _programs(inner)
