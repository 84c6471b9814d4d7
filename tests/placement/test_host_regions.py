"""In a GPU program, no custom call is left in a host region, and a kernel there holds its CPU code."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir import ir

import tilax
from tilax.placement import host_regions

X = np.arange(16, dtype=np.float32).reshape(4, 4) / 16
FORMS = {
    "scope": tilax.compute_on("device_host"),
    "function": tilax.compute_on(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device),
}
each_form = pytest.mark.parametrize("place", FORMS.values(), ids=FORMS)


def double(x):
    return tilax.pallas_call(lambda x, out: out.set(2 * x[...]), jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def cut_on_cpu(f):
    """A CPU program that is cut as a GPU's would be. It can run here, and can hold callbacks."""
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(f).trace(X).lower()
    with lowered.compiler_ir().context:
        host_regions._HostSplitter(lowered.compiler_ir()).run()
    return lowered


def survey(f, platforms=("cuda",)):
    return reached_ops(jax.jit(f).trace(X).lower(lowering_platforms=platforms))


def reached_ops(lowered):
    """Each op that the program reaches, as its name or target, and whether it is in a host region."""
    module = lowered.compiler_ir()
    assert module.operation.verify()
    functions, found = ir.SymbolTable(module.operation), []

    def visit(op, on_host):
        entries = {name: op.attributes[name] for name in op.attributes}
        on_host |= '_xla_compute_type = "host"' in str(entries.get("mhlo.frontend_attributes"))
        is_custom = op.name == "stablehlo.custom_call"
        assert not (is_custom and on_host), str(op)
        found.append((entries["call_target_name"].value if is_custom else op.name.partition(".")[2], on_host))
        if op.name == "func.call":
            visit(functions[entries["callee"].value].operation, on_host)
        for inner in (inner for region in op.regions for block in region for inner in block):
            visit(inner.operation, on_host)

    visit(functions["main"].operation, False)
    return found


def places(found, name):
    return [on_host for other, on_host in found if other == name]


AROUND = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c[1] < 2, lambda c: (f(c[0]), c[1] + 1), (x, 0))[0],
    "cond": lambda f: lambda x: lax.cond(x[0, 1] > 0, f, lambda x: x, x),
    "checkpoint": jax.checkpoint,
}
each_nesting = pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)


def between(f):
    return lambda x: jnp.cos(f(jnp.sin(x) * 3) + x.sum(0)) - x


@each_form
@each_nesting
def test_a_kernel_is_cut_out_and_its_neighbours_stay(place, around):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = survey(lambda x: jnp.tanh(place(around(between(double)))(x)))
    assert places(found, "tilax_cuda_host") == places(found, "tanh") == [False]
    assert places(found, "sine") == places(found, "cosine") == [True]


@each_form
@each_nesting
def test_a_cut_program_computes_the_same(place, around):
    f = around(between(double))
    expected = jax.jit(f)(X)
    lowered = cut_on_cpu(place(f))
    assert places(reached_ops(lowered), "tilax_cpu") == [False]
    np.testing.assert_allclose(lowered.compile()(X), expected, rtol=1e-6, atol=1e-6)


def test_the_ops_on_each_side_of_a_kernel_are_one_call():
    text = tilax.lower_as_mlir(FORMS["function"](between(double)), X, platforms=["cuda"])
    calls = [line for line in text.splitlines() if "call @on_host" in line]
    assert len(calls) == 2 and all('_xla_compute_type = "host"' in line for line in calls)


@each_form
def test_one_jitted_kernel_gets_the_code_of_each_place(place):
    pytest.importorskip("triton")
    jitted = jax.jit(double)
    text = tilax.lower_as_mlir(lambda x: jitted(place(jitted)(x)), X, platforms=["cuda"])
    (on_host,) = (line for line in text.splitlines() if "@tilax_cuda_host(" in line)
    (on_gpu,) = (line for line in text.splitlines() if "@tilax_cuda(" in line)
    assert "TILAXCPU" in on_host and "TILAXGPU" in on_gpu


@each_form
def test_a_backward_kernel_runs_on_the_host_too(place):
    f = jax.custom_vjp(double)
    f.defvjp(lambda x: (double(x), None), lambda _, g: (double(g),))
    gradient = jax.grad(lambda x: (place(f)(x) ** 2).sum())
    assert places(survey(gradient), "tilax_cuda_host") == [False, False]
    np.testing.assert_array_equal(jax.jit(gradient)(X), 8 * X)
    np.testing.assert_array_equal(gradient(X), 8 * X)


@each_form
def test_a_batched_kernel_for_two_platforms(place):
    found = survey(jax.vmap(place(between(double))), ("cpu", "cuda"))
    assert places(found, "tilax_cuda_host") == places(found, "tilax_cpu") == [False]


LIBRARY_CALLS = {
    "getrf": lambda x: lax.linalg.lu(x)[0],
    "my_target": lambda x: jax.ffi.ffi_call("my_target", jax.ShapeDtypeStruct(x.shape, x.dtype))(x),
    "top_k": lambda x: lax.top_k(x, 4)[0],
}


@each_form
@each_nesting
@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_a_library_call_stays_on_the_gpu_with_a_warning(place, around, name):
    with pytest.warns(tilax.TilaxWarning, match="will run on the GPU"):
        found = survey(place(around(between(LIBRARY_CALLS[name]))))
    assert [on_host for other, on_host in found if name in other] == [False]
    assert places(found, "sine") == places(found, "cosine") == [True]


def printing(x):
    jax.debug.print("{}", x, ordered=True)
    return x


@each_form
@pytest.mark.parametrize("f", [printing, lambda x: jax.pure_callback(np.negative, X, x)], ids=["print", "pure"])
def test_callbacks_are_cut_out(place, f):
    found = reached_ops(cut_on_cpu(place(AROUND["scan"](between(f)))))
    assert [on_host for name, on_host in found if "callback" in name] == [False]


@each_form
def test_collectives_are_cut_out(place):
    mesh = jax.sharding.AbstractMesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    f = between(lambda x: lax.ppermute(double(x), "i", [(0, 1), (1, 0)]))
    found = survey(jax.shard_map(place(f), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))
    assert places(found, "collective_permute") == places(found, "tilax_cuda_host") == [False]
    assert places(found, "sine") == [True]


@each_form
def test_the_host_runs_several_cores(place):
    def f(x):
        ref = jax.new_ref(x)

        @tilax.core_map(tilax.tpu.create_tensorcore_mesh("core", num_cores=2))
        def _():
            ref[lax.axis_index("core")] += 1

        return ref[...]

    assert places(survey(place(f)), "tilax_cuda_host") == [False]


@each_form
def test_the_host_refuses_copies_between_devices(place):
    def swap(x, out, sent, received):
        tilax.tpu.async_remote_copy(x, out, sent, received, device_id=(1 - lax.axis_index("i"),)).wait()

    call = tilax.pallas_call(swap, X[:2], scratch_shapes=[tilax.tpu.SemaphoreType.DMA] * 2)
    mesh = jax.sharding.AbstractMesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    with pytest.raises(tilax.UnsupportedError, match="swap cannot run on the host of a GPU program"):
        survey(jax.shard_map(place(call), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))


@each_form
@pytest.mark.parametrize("backend", ["cpu", "interpreter"], indirect=True)
def test_a_placed_kernel_runs(place, backend):
    for f in (place(double), jax.jit(place(double))):
        np.testing.assert_array_equal(f(X), 2 * X)


if jax.default_backend() == "gpu":

    @each_form
    @each_nesting
    def test_the_host_of_a_gpu_runs_a_kernel(place, around):
        f = around(between(double))
        np.testing.assert_allclose(jax.jit(place(f))(X), jax.jit(f)(X), rtol=1e-4, atol=1e-4)
