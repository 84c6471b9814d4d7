"""Both forms of `compute_on`: attributes, values, transformations and bad input."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import compute_on as peer

import tilax
from tilax.compute_on import compute_on, compute_on2

DEVICE, HOST = jax.memory.Space.Device, jax.memory.Space.Host
MARKS = {
    "device_host": '_xla_compute_type = "host"',
    "device": '_xla_compute_type = "dense"',
    "tpu_sparsecore": '_xla_compute_type = "sparseoffload"',
    "gpu_stream:1": '_xla_stream_annotation = "1", inlineable = "false"',
}
FORMS = {
    "scope": lambda f, where: compute_on(where)(f),
    "function": lambda f, where: compute_on(f, compute_type=where, out_memory_spaces=DEVICE),
}
X = np.linspace(0.2, 0.8, 4, dtype=np.float32)  # Where no derivative cancels, as a host and a GPU may round sin apart.
each_form = pytest.mark.parametrize("place", FORMS.values(), ids=FORMS)
each_type = pytest.mark.parametrize("where", MARKS)
each_platform = pytest.mark.parametrize("platform", ["cpu", "cuda"])


def lowered(f, platform="cuda"):
    return tilax.lower_as_mlir(f, X, platforms=[platform])


def attributes(text, op):
    """The frontend attributes of each op whose line matches."""
    lines = [line for line in text.splitlines() if re.search(op, line)]
    return [(re.findall(r"frontend_attributes = \{(.*?)\}\}", line) or [""])[0] for line in lines]


@each_type
@each_platform
def test_a_scope_marks_its_ops_and_no_others(where, platform):
    def f(x):
        with tilax.compute_on(where):
            x = jax.jit(lambda x: jnp.cos(x))(jnp.sin(x))
        return jnp.tanh(x)

    text = lowered(f, platform)
    assert attributes(text, r"\.sine|\.cosine|call @") == [MARKS[where]] * 3
    assert attributes(text, "tanh") == [""]


@each_type
@each_platform
@pytest.mark.parametrize("options", [None, {"Flag": True, "n": [1]}])
def test_a_function_lowers_as_jax_s_does(where, platform, options):
    arguments = {"compute_type": where, "out_memory_spaces": (DEVICE, HOST), "compiler_options": options}
    forms = compute_on, compute_on2, getattr(peer, "compute_on2", peer.compute_on)
    texts = [lowered(form(**arguments)(lambda x: (jnp.sin(x), jnp.cos(x))), platform) for form in forms]
    ours, second_name, theirs = (attributes(text, r"call @|\.sine|\.cosine") for text in texts)
    assert ours == second_name == theirs
    assert ours[-3:] == ['_xla_buffer_placement = "pinned_host"', MARKS[where], MARKS[where]]


TRANSFORMS = {
    "plain": lambda f: f,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x + 1])),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "transpose": lambda f: lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(x),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "checkpoint": lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum()),
    "hessian": lambda f: jax.hessian(lambda x: f(x).sum()),
    "scan": lambda f: jax.grad(lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0].sum()),
}


def work(x):
    return jnp.sin(x) * x


@each_form
@pytest.mark.parametrize("where", ["device_host", "gpu_stream:1"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations_keep_values_and_placement(place, where, transform):
    placed = transform(place(work, where))
    np.testing.assert_allclose(jax.jit(placed)(X), jax.jit(transform(work))(X), rtol=1e-6)
    assert set(attributes(lowered(placed), r"\.sine|\.cosine|\.multiply|call @compute_on")) == {MARKS[where]}


@each_form
@each_type
def test_values_and_gradients_with_and_without_jit(place, where):
    def both(f):
        return jax.value_and_grad(lambda x: f(x).sum())

    expected = np.hstack(both(work)(X))
    for f in (both(place(work, where)), jax.jit(both(place(work, where)))):
        np.testing.assert_allclose(np.hstack(f(X)), expected, rtol=1e-6)
    with jax.disable_jit():
        np.testing.assert_allclose(place(work, where)(X), work(X), rtol=1e-6)


def test_the_backward_pass_is_a_call_of_its_own():
    text = lowered(jax.value_and_grad(lambda x: FORMS["function"](work, "device_host")(x).sum()))
    assert attributes(text, "call @compute_on") == [MARKS["device_host"]] * 2


def test_keywords_captured_values_refs_keys_and_no_results():
    def f(x):
        total = jax.new_ref(x)
        place = compute_on(compute_type="device_host", out_memory_spaces=DEVICE)
        assert place(lambda ref, *, by: jax.ref.addupdate(ref, ..., by["a"] * x))(total, by={"a": 2}) is None
        return total[...], jax.random.key_data(place(jax.random.split)(jax.random.key(0)))

    for total, keys in (f(X), jax.jit(f)(X)):
        np.testing.assert_allclose(total, 3 * X, rtol=1e-6)
        np.testing.assert_array_equal(keys, jax.random.key_data(jax.random.split(jax.random.key(0))))


def test_results_and_their_derivatives_live_in_the_chosen_space():
    to_host = compute_on(work, compute_type="device_host", out_memory_spaces=HOST)
    mix = compute_on(jnp.multiply, compute_type="device_host", out_memory_spaces=DEVICE)
    assert to_host(X).sharding.memory_kind == "pinned_host"
    primal, tangent = jax.make_jaxpr(lambda x: jax.jvp(to_host, (x,), (x,)))(X).out_avals
    assert primal.memory_space == tangent.memory_space == HOST
    assert jax.jit(jax.grad(lambda x: mix(x, X).sum()))(to_host(X)).sharding.memory_kind == "pinned_host"
    gradient = jax.jit(jax.grad(lambda x: mix(to_host(x), x).sum()))
    np.testing.assert_allclose(gradient(X), jax.grad(lambda x: (work(x) * x).sum())(X), rtol=1e-6)


@each_form
def test_inside_shard_map(place):
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(place(work, "device_host"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    expected = jax.grad(lambda x: work(x).sum())(X)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: mapped(x).sum()))(X), expected, rtol=1e-6)


@each_form
@pytest.mark.parametrize(
    ("where", "error"),
    [(3, TypeError), (None, TypeError), (b"device", TypeError), ("host", ValueError), ("", ValueError)]
    + [(f"gpu_stream{rest}", ValueError) for rest in ("", ":", ":x", ":-1", ":1:2", ":1\n", ":²")],
)
def test_bad_types(place, where, error):
    with pytest.raises(error, match=r"(?s)test_compute_on\.py.*Cause:.*Fix:"):
        place(work, where)(X)


@each_form
@pytest.mark.parametrize("inner", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("types", [("device", "device_host"), ("gpu_stream:1", "gpu_stream:2")])
def test_different_types_do_not_nest(place, inner, types):
    jitted = jax.jit(inner(work, types[1]))
    jitted(X)
    with pytest.raises(NotImplementedError, match=f"asks for '{types[1]}', inside work that is placed on '{types[0]}'"):
        place(jitted, types[0])(X)
    assert attributes(lowered(work), "sine") == [""]


def test_equal_types_nest_unless_both_are_functions():
    scope, function = FORMS.values()
    for outer, inner in ((scope, scope), (scope, function), (function, scope)):
        np.testing.assert_allclose(outer(inner(work, "device_host"), "device_host")(X), work(X), rtol=1e-6)
    with pytest.raises(ValueError, match="Nesting"):
        function(function(work, "device"), "device")(X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"out_memory_spaces": (DEVICE, HOST)}, ValueError, "not a pytree prefix"),
        ({"out_memory_spaces": None}, ValueError, "not a pytree prefix"),
        ({"out_memory_spaces": "pinned_host"}, TypeError, "cannot put a result in 'pinned_host'"),
        ({"out_memory_spaces": HOST, "compiler_options": {"a": {1}}}, TypeError, "JSON"),
        ({}, TypeError, "neither form"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        compute_on(work, compute_type="device", **arguments)(X)


@pytest.mark.parametrize("how", ["install", "run"])
def test_the_alias(how, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        ("import tilax; tilax.install()\n" if how == "install" else "")
        + "from jax.experimental.compute_on import compute_on, compute_on2\n"
        "from jax.experimental import compute_on as module, pallas\n"
        "import tilax\n"
        "assert module is tilax.compute_on and compute_on is module.compute_on\n"
        "assert pallas.pallas_call is tilax.pallas_call\n"
    )
    command = [sys.executable, *(["-m", "tilax_hook"] if how == "run" else []), script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
