"""Canaries for the names of JAX that Tilax matches as strings, where a rename would otherwise go unnoticed."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config, hijax
from jax.experimental import io_callback
from jax.experimental.xla_metadata import set_xla_metadata

import tilax as pl
from tilax import _jax
from tilax.tracing.jaxprs import all_equations, called_jaxpr

X = np.ones((2, 2), np.float32)
# Options that some supported versions lack, with the first version that must have them.
LATER_OPTIONS = {"jax_custom_jvp3": (0, 11, 2)}


def equations(f, *args):
    return list(all_equations(jax.make_jaxpr(f)(*args)))


def test_options_exist():
    sources = "".join(path.read_text() for path in Path(pl.__file__).parent.rglob("*.py"))
    names = {*re.findall(r'(?:option\(|\(|values\[)"(jax_\w+)"', sources), *_jax._RUN_OPTIONS}
    names = {name for name in names if not name.startswith("jax_pallas_")}  # JAX's own Pallas defines those.
    assert len(names) > 20
    absent = names - {*config.config_states, *jax.config.values}
    assert {name for name in absent if jax.__version_info__ >= LATER_OPTIONS.get(name, ())} == set()


def custom_jvp(x):
    f = jax.custom_jvp(lambda x: -x)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return f(x)


def custom_vjp(x):
    f = jax.custom_vjp(lambda x: -x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return f(x)


@pytest.mark.parametrize("call", [jax.jit(lambda x: -x), jax.checkpoint(lambda x: -x), custom_jvp, custom_vjp])
def test_calls_are_known_as_calls(call):
    (eqn,) = _jax.trace(call, [jax.typeof(X)]).eqns
    while called := called_jaxpr(eqn):
        (eqn,) = called.eqns
    assert eqn.primitive is lax.neg_p


def use_refs(x):
    ref = jax.new_ref(x)
    ref[0] = jax.empty_ref(jax.typeof(x))[1]
    jax.ref.addupdate(ref, 0, x[0])
    return jax.freeze(ref)


def draw(seed):
    key = jax.random.clone(jax.random.fold_in(jax.random.split(jax.random.key(seed))[0], 1))
    return jax.random.gamma(jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32)), 1.0)


def loop_and_branch(x):
    x = lax.while_loop(lambda x: x[0, 0] < 0, lambda x: -x, x)
    return lax.cond(x[0, 0] < 0, lambda: lax.map(jnp.negative, x), lambda: x)


def report(x):
    jax.debug.print("{}", x)
    jax.debug.callback(print, x)


@pytest.mark.parametrize(
    ("f", "argument", "names"),
    [
        (use_refs, X, "new_ref empty_ref get swap addupdate freeze"),
        (draw, 0, "random_seed random_split random_fold_in random_clone random_bits random_wrap random_gamma"),
        (loop_and_branch, X, "while cond scan"),
        (report, X, "debug_print debug_callback"),
        (lambda x: x.at[np.int32([0])].max(2).at[np.int32([0])].min(2), X, "scatter-max scatter-min"),
    ],
)
def test_primitives_keep_their_names(f, argument, names):
    assert set(names.split()) <= {eqn.primitive.name for eqn in equations(f, argument)}


def test_a_cast_to_varying_keeps_its_name():
    mesh = jax.make_mesh((1,), ("d",))
    vary = jax.shard_map(lambda x: lax.pcast(x, "d", to="varying"), mesh=mesh, in_specs=jax.P(), out_specs=jax.P("d"))
    assert [eqn.primitive.name for eqn in equations(vary, X)] == ["shard_map", "pvary"]


def test_the_parameters_of_a_scan():
    (scan,) = jax.make_jaxpr(lambda c, a, b, x: lax.scan(lambda s, y: ((s[1] * c, s[0]), y), (a, b), x))(*[X] * 4).eqns
    assert _jax.scan_counts(scan.params) == (1, 2)


def test_the_transforms_of_a_view_keep_their_names():
    def body(x_ref, _out_ref):
        _, transforms = _jax.split_view(x_ref.at[0].reshape(1, 2).transpose((1, 0)).bitcast(np.int32))
        names.extend(type(transform).__name__ for transform in transforms)

    names = []
    jax.make_jaxpr(pl.pallas_call(body, X))(X)
    assert names == ["NDIndexer", "ReshapeTransform", "TransposeTransform", "BitcastTransform"]


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_that_reach_the_host(ordered):
    for f in lambda: jax.debug.print("a", ordered=ordered), lambda: io_callback(print, None, ordered=ordered):
        assert _jax.reaches_host(jax.make_jaxpr(f)())
    assert not _jax.reaches_host(jax.make_jaxpr(use_refs)(X))


def test_effects_on_axes_and_refs():
    assert _jax.axis_names(_jax.trace(lambda: lax.axis_index("a"), [], [("a", 2)])) == {"a"}
    source, destination = jax.new_ref(X), jax.new_ref(X)
    jaxpr, _ = _jax.open_jaxpr(_jax.trace(lambda: jax.ref.set(destination, (), source[...]), []))
    assert _jax.written_refs(jaxpr) == {jaxpr.eqns[-1].invars[0]}


def test_a_traceback_is_cut_where_its_jaxpr_began():
    def inner(x):
        return -x

    (eqn,) = equations(inner, X)
    assert [code.co_name for code, _ in _jax.user_frames(eqn)] == ["inner"]


def test_what_an_equation_records_of_its_context():
    def f(x):
        with set_xla_metadata(a="b"), jax.threefry_partitionable(False), jax.named_scope("c"), jax.named_scope("d"):
            return lax.neg(x)

    (eqn,) = equations(f, X)
    assert (_jax.metadata_of(eqn), _jax.random_stream_of(eqn), _jax.scope_names(eqn)) == ({"a": "b"}, False, "c/d")


def test_the_functions_of_jax_are_told_from_the_users():
    ours, theirs = jax.make_jaxpr(lambda key: (jax.jit(lambda: -X)(), jax.random.normal(key)))(jax.random.key(0)).eqns
    assert _jax.is_from_jax(called_jaxpr(theirs))
    assert not _jax.is_from_jax(called_jaxpr(ours))


def test_scalings_that_are_hijax_primitives_keep_their_names():
    eqns = equations(lambda x: jnp.ldexp(*jnp.frexp(x)), X)
    found = {type(eqn.params["_prim"]).__name__ for eqn in eqns if _jax._is_high(eqn) and "jaxpr" not in eqn.params}
    assert found - {"CustomJVPTraced"} in (set(), set(_jax._SCALINGS))


def test_a_batched_hijax_primitive_is_seen_through():
    with _jax.using((("jax_custom_vjp3", True),)):
        (eqn,) = jax.make_jaxpr(jax.vmap(custom_vjp))(X).eqns
    assert isinstance(_jax.hi_primitive(eqn), hijax.CustomVJPTraced)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Sums have no order before JAX 0.12")
def test_the_orders_of_a_sum_keep_their_names():
    from jax._src import reduction_order

    assert hasattr(reduction_order, "Unordered")
    assert {"linear", "unordered"} <= set(map(repr, reduction_order.ReductionOrder))
