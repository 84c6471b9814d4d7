"""Tilax takes the calls that the installed JAX's Pallas takes, and its objects have the same members and containers."""

import dataclasses
import enum
import importlib
import inspect

import jax
import numpy as np
import pytest

import tilax as pl
from tilax import fuser
from tilax import tpu as pltpu
from tilax.errors import SpecError
from tilax.language.refusals import Refused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of the names that JAX is retiring.

X = np.arange(16, dtype=np.float32).reshape(4, 4)
ROWS = pl.BlockSpec((2, 4), lambda i: (i, 0))

# These serve JAX's own lowering, or a scheduler that Tilax does not have.
INTERNAL = {
    "BlockSpec": {"to_block_mapping"},
    "TensorCoreMesh": {"check_is_compatible_with", "discharges_effect", "tracing_context"},
}
# Of the scalar types only `dtype` is used, and of the base of buffers only `isinstance`.
OPAQUE = {"semaphore", "dma_semaphore", "BufferedRefBase"}
# Release 0.1.0 fixed these otherwise. Each default means what JAX's does.
OTHER_DEFAULTS = {"input_output_aliases", "device_id_type", "input_output.buffer_count"}
OTHER_ORDER = {"CompilerParams"}


def parameters(function):
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def call_faults(name, theirs, ours):
    wanted, offered = parameters(theirs), parameters(ours)
    takes_any = {x.kind for x in offered.values()}
    for position, x in enumerate(wanted.values()):
        if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD, x.POSITIONAL_ONLY):
            continue
        if (y := offered.get(x.name)) is None:
            if x.VAR_KEYWORD not in takes_any:
                yield f"{name} lacks {x.name}"
            continue
        if x.kind is x.POSITIONAL_OR_KEYWORD and list(offered).index(x.name) != position and name not in OTHER_ORDER:
            yield f"{name} has {x.name} elsewhere"
        is_plain = isinstance(x.default, int | str | tuple | enum.Enum | None)
        is_excused = {x.name, f"{name}.{x.name}"} & OTHER_DEFAULTS
        if x.default is not x.empty and y.default is y.empty:
            yield f"{name} requires {x.name}"
        elif is_plain and not is_excused and str(x.default) != str(y.default):
            yield f"{name} has {x.name}={y.default}"


def members(owner):
    names = {name for base in owner.__mro__ for name in vars(base)} | set(getattr(owner, "__dataclass_fields__", ()))
    return {name for name in names if not name.startswith("_")}


def faults(name, theirs, ours):
    if not isinstance(theirs, enum.EnumType):
        yield from call_faults(name, theirs, ours)
    if isinstance(theirs, type) and name not in OPAQUE:
        yield from member_faults(name, theirs, ours)


def member_faults(name, theirs, ours):
    yield from (f"{name} lacks {x}" for x in members(theirs) - members(ours) - INTERNAL.get(name, set()))
    for member in members(theirs) & members(ours):
        if inspect.isroutine(getattr(theirs, member, None)):
            yield from call_faults(member, getattr(theirs, member), getattr(ours, member, None))


@pytest.mark.parametrize("module", ["", ".tpu", ".triton", ".fuser"])
def test_signatures_defaults_and_members_are_those_of_pallas(module):
    theirs, ours = (importlib.import_module(root + module) for root in ("jax.experimental.pallas", "tilax"))
    assert theirs is not ours
    found = []
    for name, thing in vars(theirs).items():
        if not (name.startswith("_") or inspect.ismodule(thing) or isinstance(getattr(ours, name), Refused)):
            found += faults(name, thing, getattr(ours, name))
    assert found == []


@pytest.mark.parametrize(
    "look",
    [
        lambda pl, tpu: [pl.BlockSpec((2,), f).index_map(1) for f in (lambda i: i, lambda i: [i], lambda i: (i,))],
        lambda pl, tpu: pl.BlockSpec((2,), abs) == pl.BlockSpec((2,), abs),
        lambda pl, tpu: vars(pl.GridSpec(2, [None, [None]], [None], [1])),
        lambda pl, tpu: vars(tpu.PrefetchScalarGridSpec(1, (("a", 2), ("b", 3)), [None], None, [[1]])),
        lambda pl, tpu: tpu.CompilerParams(dimension_semantics=iter(["parallel"])).dimension_semantics,
        lambda pl, tpu: tpu.VMEM([2, 4], np.int8).get_ref_aval().shape,
        lambda pl, tpu: [(x.is_input, x.is_output) for x in (tpu.BufferType.OUTPUT, tpu.BufferType.MANUAL)],
        lambda pl, tpu: [str(tpu.CoreType.TC), *(x.shape for x in tpu.Tiling)],
        lambda pl, tpu: tpu.InterpretParams(num_cores_or_threads=2).get_vector_clock_size(3),
        lambda pl, tpu: tpu.BufferedRef.input(pl.BlockSpec((None, 4), abs), np.int8, 3).window_ref.shape,
        lambda pl, tpu: tpu.BufferedRef.input(pl.BlockSpec((2, 4), abs), np.int8, 3).window_ref.shape,
        lambda pl, tpu: tpu.BufferedRef.output(pl.BlockSpec((2,)), np.int8, source_memory_space=tpu.VMEM).is_buffered,
    ],
)
def test_values_and_containers_are_those_of_pallas(look):
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu

    assert look(pl, pltpu) == look(pallas, tpu)


def test_objects_that_calls_return_have_the_members_of_pallas():
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu

    def objects(pl, tpu):
        mesh = tpu.TensorCoreMesh if hasattr(tpu, "TensorCoreMesh") else tpu.create_tensorcore_mesh
        cores, chip = mesh(axis_name="core", num_cores=2), tpu.get_tpu_info_for_chip(tpu.ChipVersion.TPU_V6E, 1)
        found = [cores, tpu.VMEM @ cores, chip, chip.sparse_core]

        def kernel(x_ref, out_ref, sem):
            found.append(tpu.async_copy(x_ref, out_ref, sem))

        jax.eval_shape(pl.pallas_call(kernel, X, scratch_shapes=[tpu.SemaphoreType.DMA]), X)
        return found

    for theirs, ours in zip(objects(pallas, tpu), objects(pl, pltpu), strict=True):
        assert list(member_faults(type(ours).__name__, type(theirs), type(ours))) == []


def test_a_parameter_keeps_its_former_name():
    assert pl.empty_like(tree=X).shape == pl.empty_like(x=X).shape == X.shape
    with pl.enable_debug_checks(value=True), pl.pallas_export_experimental(value=True):
        assert pl.debug_checks_enabled() and pl.pallas_export_experimental.value
        with pl.enable_debug_checks(new_val=False), pl.pallas_export_experimental(dynamic_shapes=False):
            assert not pl.debug_checks_enabled() and not pl.pallas_export_experimental.value
    spec = pl.BlockSpec((1,), lambda i, ref: (i, ref))
    assert fuser.block_spec_with_prefetch(specs=spec, refs=[7]).index_map(1) == (1, 7)
    assert pltpu.VMEM.like(x=X) == pltpu.VMEM.from_type(aval=jax.typeof(X)) == pltpu.VMEM(X.shape, X.dtype)
    assert [pltpu.CoreType(number) for number in range(3)] == list(pltpu.CoreType)
    with pytest.raises(TypeError, match="both x and tree"):
        pl.empty_like(x=X, tree=X)


def test_a_grid_spec_moves_the_names_out_of_its_grid():
    spec = dataclasses.replace(pltpu.PrefetchScalarGridSpec(0, (("row", 1),), out_specs=ROWS), grid=2)
    assert (spec.grid, spec.grid_names) == ((2,), ("row",))

    def kernel(out_ref):
        out_ref[...] = X[0, 1] * jax.lax.full((2, 4), jax.lax.axis_index("row"), np.float32)

    np.testing.assert_array_equal(pl.pallas_call(kernel, X, grid_spec=spec)()[:, 0], [0, 0, 1, 1])
    with pytest.raises(SpecError, match="grid_names does not match"):
        pl.pallas_call(kernel, X, grid_spec=dataclasses.replace(spec, grid=(2, 2)))


def test_a_mesh_has_the_cores_of_the_device_by_default():
    mesh = pltpu.TensorCoreMesh(axis_name="core")
    assert mesh == pltpu.create_tensorcore_mesh("core")
    assert mesh.num_cores == pltpu.get_tpu_info().num_cores
    three = dataclasses.replace(mesh, num_cores=3)
    assert three == pltpu.TensorCoreMesh(axis_name="core", num_cores=3)
    assert [core.id for core in three.devices] == [0, 1, 2]


def test_a_slice_may_start_at_an_array_of_one_element():
    def kernel(starts_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(starts_ref[pl.ds(1, 1)], 2), :]

    np.testing.assert_array_equal(pl.pallas_call(kernel, X[:2])(np.int32([0, 1]), X), X[1:3])


def test_a_tracer_serves_as_the_type_of_an_output():
    def copy(x):
        x = pl.pallas_call(pltpu.sync_copy, x)(x)
        return pl.kernel(pltpu.sync_copy, x, mesh=pltpu.TensorCoreMesh(axis_name="core"))(x)

    assert jax.eval_shape(copy, X).shape == X.shape
