"""Programs that differ in anything that reaches the code have different digests, or none."""

import contextlib
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import fuser
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.launch.options import compiler_choices
from tilax.launch.primitive import call_p
from tilax.launch.program_digest import program_digest
from tilax.tracing.jaxprs import all_equations

X = np.ones((4, 4), np.float32)


def digest(body=lambda x, _out: None, *, x=X, around=lambda f: f, scope=None, **options):
    with scope or contextlib.nullcontext():
        jaxpr = jax.make_jaxpr(around(pl.pallas_call(body, X, **options)))(x)
    return program_digest(next(eqn for eqn in all_equations(jaxpr) if eqn.primitive is call_p).params["program"])


def of_value(function, **options):
    return digest(lambda x, out: out.set(function(x[...]).astype(np.float32)), **options)


def of_pipeline(step):
    spec = pl.BlockSpec((2, 4), lambda i: (i * step, 0))
    run = pltpu.emit_pipeline(lambda x, out: out.set(x[...]), grid=2, in_specs=[spec], out_specs=[spec])
    return digest(lambda x, out: run(x, out))


def of_custom_rule(factor):
    scaled = jax.custom_jvp(lambda x: x * factor)
    scaled.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return of_value(scaled)


def nan(payload):
    return np.uint32(0x7FC00000 + payload).view(np.float32)


# Each is a function of one thing, and values of that thing. All else, the source lines too, stays the same.
NEAR_MISSES = {
    "literal": (lambda c: of_value(lambda x: x * c), [0.0, -0.0, 1.0, 1 + 2**-23, nan(0), nan(1)]),
    "primitive": (lambda f: of_value(lambda x: f(x, x)), [lax.add, lax.sub]),
    "order of operands": (lambda n: of_value(lambda x: lax.sub(*[x, x * x][::n])), [1, -1]),
    "parameter": (lambda axis: of_value(lambda x: lax.cumsum(x, axis)), [0, 1]),
    "enum": (lambda p: of_value(lambda x: jnp.dot(x, x, precision=p)), [None, "default", "highest"]),
    "dtype within": (lambda t: of_value(lambda x: x.astype(t)), [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4]),
    "fill value": (lambda c: of_value(lambda x: x.at[x[0].astype(int)].get(mode="fill", fill_value=c)), [0.0, -0.0]),
    "constant of a jit": (
        lambda c: of_value(jax.jit(lambda x: x + np.float32([*[0] * 999, c, *[0] * 1000]).reshape(-1, 4)[248:252].T)),
        [1, 2],
    ),
    "result of a jit": (lambda n: of_value(jax.jit(lambda x: [x + 1, x + 2][n])), [0, 1]),
    "body of a custom rule": (of_custom_rule, [2, 3]),
    "trips": (lambda n: of_value(lambda x: lax.fori_loop(0, n, lambda _, y: y + y, x)), [2, 3]),
    "direction": (lambda r: of_value(lambda x: lax.scan(lambda c, y: (y, c), x[0], x, reverse=r)[1]), [False, True]),
    "branch": (lambda c: of_value(lambda x: lax.cond(x[0, 0] > 0, lambda: x, lambda: x * c)), [2, 3]),
    "slice": (lambda s: digest(lambda x, out: out.at[:2].set(x[s])), [np.s_[:2], np.s_[1:3], np.s_[::2]]),
    "view": (lambda t: digest(lambda x, out: out.set(x.bitcast(t)[...].astype(np.float32))), [np.int32, np.uint32]),
    "print": (lambda c: digest(lambda x, out: jax.debug.print("{}", c)), [1, 1.0, True, "1"]),
    "key": (
        lambda k: of_value(lambda x: jax.random.bits(jax.random.key(0, impl=k), x.shape)),
        ["threefry2x32", "rbg", "unsafe_rbg"],
    ),
    "random stream": (
        lambda on: of_value(jax.threefry_partitionable(on)(lambda x: jax.random.bits(jax.random.key(0), x.shape))),
        [False, True],
    ),
    "pipeline": (of_pipeline, [0, 1]),
    "operand": (lambda x: digest(x=x), [X, X[:2], X.astype(np.int32)]),
    "grid": (lambda n: digest(grid=n), [1, 2, (2, 1)]),
    "block": (lambda n: digest(in_specs=[pl.BlockSpec((n, 4))]), [1, None, pl.Element(1), pl.Element(1, (1, 0))]),
    "index map": (lambda n: digest(grid=2, in_specs=[pl.BlockSpec((1, 4), lambda i: (i + n, 0))]), [1, 2]),
    "memory space": (lambda space: digest(in_specs=[pl.BlockSpec(memory_space=space)]), [pl.ANY, pltpu.VMEM]),
    "scratch": (
        lambda s: digest(lambda x, _out, scratch: None, scratch_shapes=[s]),
        [pltpu.VMEM((), np.int32), pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR],
    ),
    "aliases": (lambda pairs: digest(input_output_aliases=pairs), [{}, {0: 0}]),
    "semantics": (lambda p: digest(grid=2, compiler_params=p), [None, plgpu.CompilerParams(), pltpu.CompilerParams()]),
    "name": (lambda name: digest(name=name), ["a", "b"]),
    "batch": (lambda axis: digest(x=np.stack([X] * 4), around=lambda f: jax.vmap(f, axis)), [0, 1]),
    "fusion": (lambda c: of_value(jnp.sin, around=lambda f: fuser.fuse(lambda x: f(x) * c)), [2, 3]),
    "setting": (lambda on: digest(scope=jax.threefry_partitionable(on)), [False, True]),
    "poison": (lambda on: digest(scope=pl.enable_poison_buffers(on)), [False, True]),
    "choices": (lambda n: digest(scope=compiler_choices((("dot_depth", n),))), [128, 256]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_differ_and_repeats_agree(name):
    function, values = NEAR_MISSES[name]
    digests = [function(value) for value in values * 2]
    assert None not in digests
    assert len(set(digests)) == len(values)
    assert digests[: len(values)] == digests[len(values) :]


def test_the_source_that_reports_quote_counts(tmp_path):
    def of_source(comment, blank_lines):
        path, names = tmp_path / "kernel.py", {}
        path.write_text("\n" * blank_lines + f"def body(x, out):\n    out[...] = x[...]  # {comment}\n")
        linecache.clearcache()
        exec(compile(path.read_text(), path, "exec"), names)
        return digest(names["body"])

    first, again, *others = (of_source(*case) for case in [("a", 0), ("a", 0), ("b", 0), ("a", 1)])
    assert first == again
    assert len({first, *others}) == 3


class Label:
    def __repr__(self):
        return "the same for all"


def of_own_generator():
    impl = jax.extend.random.define_prng_impl(
        key_shape=(2,), seed=lambda n: jnp.zeros(2, np.uint32), split=None, random_bits=None, fold_in=None, tag="fry"
    )
    return of_value(lambda x: x + jax.random.key_data(jax.random.key(0, impl=impl))[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda: of_value(lambda x: jax.pure_callback(lambda y: y, x, x)),
        lambda: digest(grid=((Label(), 2),)),
        of_own_generator,
    ],
)
def test_a_function_or_an_object_of_the_users_leaves_no_digest(function):
    assert function() is None
