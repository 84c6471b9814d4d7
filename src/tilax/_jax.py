"""Every private JAX name that Tilax uses, and every difference between JAX's versions."""

import functools
import importlib.metadata
import importlib.util
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.extend.core
import numpy as np
from jax._src import (
    ad_checkpoint,
    callback,
    config,
    core,
    custom_partitioning,
    debugging,
    dispatch,
    hardware_utils,
    hijax,
    pretty_printer,
    sharding_impls,
    traceback_util,
    util,
    xla_bridge,
    xla_metadata_lib,
)
from jax._src.core import extend_axis_env_nd
from jax._src.dtypes import check_and_canonicalize_user_dtype
from jax._src.effects import custom_derivatives_allowed_effects, remat_allowed_effects
from jax._src.export.shape_poly import _DimExpr
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval, pxla
from jax._src.random import prng
from jax._src.state import types as state_types
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import BitcastTransform, ReadEffect, ReshapeTransform, TransposeTransform, WriteEffect
from jax.custom_derivatives import SymbolicZero
from jax.experimental.hijax import TransformedRef, control_flow_allowed_effects
from jax.extend import source_info_util
from jax.interpreters import ad, mlir
from jaxlib import xla_client

from tilax import errors
from tilax.errors import JAX_FOLDER, ArgumentTypeError, Location, UnsupportedError, is_user_code, is_user_file, locate

__all__ = ["BitcastTransform", "NDIndexer", "ReadEffect", "ReshapeTransform", "TransposeTransform", "WriteEffect"]

# JAX gives these no stable public type.
Aval: TypeAlias = Any
ClosedJaxpr: TypeAlias = Any
Eqn: TypeAlias = Any
LoweringContext: TypeAlias = Any
MemorySpace: TypeAlias = Any
SymbolicSize: TypeAlias = _DimExpr

KeyType = prng.KeyTy  # The class of the dtypes of random keys.
MemorySpaceCast: Any = getattr(state_types, "MemorySpaceCastTransform", type(None))  # A transform since 0.12.
SHOWS_GPU_TRANSFORMS = jax.__version_info__ < (0, 12)  # Whether a Ref allocated with some is a view that has them.

# Settings.

Settings: TypeAlias = tuple[tuple[str, Any], ...]  # Values of JAX's options, by name.

# What `trace` sets, whatever surrounds the call.
_KERNEL_SETTINGS: Settings = (
    ("check_vma", False),
    ("jax_disable_jit", False),
    ("jax_mutable_array_checks", False),  # JAX would not let a loop carry a Ref, or a jitted function take one twice.
    ("eager_constant_folding", False),  # It would make each `jnp.zeros` a captured array.
    ("jax_scan3", False),  # That loop ignores `reverse`, and does not declare its body's writes to Refs.
    *([("jax_remat3", False)] if jax.__version_info__ < (0, 11) else []),  # Nor does that checkpoint, at first.
    ("jax_debug_key_reuse", False),  # It takes any key that is read from a Ref for one that has been used.
)
# These say where and how a program runs, and not what it computes.
_RUN_OPTIONS = {"jax_default_device", "jax_no_execution", *dict(_KERNEL_SETTINGS)}


def current_settings() -> Settings:
    """Each option that JAX says a trace may depend on."""
    names = (name for name in config.trace_context_names() if name not in _RUN_OPTIONS)
    return tuple((name, config.config_states[name].value) for name in names if name in config.config_states)


@contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Set options in a `with` block. Those that this version lacks are left out."""
    with ExitStack() as stack:
        for name, value in settings:
            state = config.config_states.get(name)
            if state is not None and state.value != value:
                stack.enter_context(state(value))
        yield


def random_stream_of(eqn: Eqn) -> bool:
    """`threefry_partitionable`, as it was where `eqn` was traced."""
    return _random_stream_in(eqn.ctx)


@functools.lru_cache(64)
def _random_stream_in(context: Any) -> bool:
    with context.manager:
        return config.threefry_partitionable.value


def stated_dtype(dtype: Any) -> Any:
    """The dtype of an array that is asked to have `dtype`. 64 bits become 32, unless an option keeps them."""
    if config.explicit_x64_dtypes.value == config.ExplicitX64Mode.ALLOW and dtype is not None:
        return check_and_canonicalize_user_dtype(dtype)
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def checks_varying_axes() -> bool:
    """Whether this is a `shard_map` whose types say how values vary."""
    return config._check_vma.value


def is_unknown(x: Any) -> bool:
    """Whether it stands for a value of a linear map that is being recorded, as a tangent does under `grad`."""
    return isinstance(x, partial_eval.JaxprTracer)


def has_64_bits(aval: Aval) -> bool:
    """Whether an array or a Ref has a dtype that needs `enable_x64`."""
    return str(getattr(aval, "dtype", None)) in ("float64", "int64", "uint64", "complex128")


# Tracing.


def trace(
    function: Callable[..., Any], avals: Sequence[Aval], axes: Sequence[tuple[Hashable, Any]] = ()
) -> ClosedJaxpr:
    """Trace `function` afresh, for one device, whatever surrounds the call. Hijax primitives on arrays are expanded."""
    with using(_KERNEL_SETTINGS), extend_axis_env_nd(axes), off_explicit_mesh():
        # A new lambda, because JAX caches traces by function.
        return _expand_within(jax.make_jaxpr(lambda *args: function(*args))(*avals), {})


def off_explicit_mesh() -> AbstractContextManager[Any]:
    """In a kernel, new arrays would lie on the mesh and Refs would not, and some of JAX's rules refuse to mix them."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or not mesh.explicit_axes:
        return nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=mesh.abstract_device))


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def trace_closure(function: Callable[[], Any], axes: Sequence[tuple[Hashable, Any]]) -> tuple[ClosedJaxpr, list[Any]]:
    """A jaxpr that takes what `function` closes over, and those values."""
    closed = trace(function, [], axes)
    with extend_axis_env_nd(axes):
        return without_constants(closed)


def trust_inner_jaxpr(primitive: jax.extend.core.Primitive) -> None:
    """`jax_enable_checks` would check its jaxpr again, outside the named axis that the primitive binds."""
    core.custom_typechecks[primitive] = lambda _, *atoms, **params: primitive.abstract_eval(
        *(atom.aval for atom in atoms), **params
    )


def allocating_primitive(name: str) -> jax.extend.core.Primitive:
    """A primitive that, like `empty_ref`, makes a new Ref. Its parameter `aval` is the type of that."""
    primitive = jax.extend.core.Primitive(name)
    primitive.ref_primitive = primitive.ref_allocating = True
    primitive.def_effectful_abstract_eval(lambda *, aval, **params: (aval, {core.internal_mutable_array_effect}))
    return primitive


def run_jaxpr(closed: ClosedJaxpr, constants: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Evaluate a jaxpr with other constants than its own."""
    return jax.core.eval_jaxpr(closed.jaxpr, list(constants), *args)


def bind_equation(eqn: Eqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation to other operands, as if at its own line. `changes` replace parameters."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def bind_varied(eqn: Eqn, operands: Sequence[Any], varied: dict[int, Any]) -> list[Any]:
    """`bind_equation` as a function of some operands, to differentiate in those. `varied` has them by position."""
    return bind_equation(eqn, [varied.get(n, x) for n, x in enumerate(operands)])


def inlined_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A `jit` that leaves its equations, rather than a call, in a trace around it."""
    modes = getattr(jax, "Inline", None)
    inline: Any = modes.JAX_EARLY if modes else True
    return jax.jit(function, inline=inline, **options)


def shard_like(eqn: Eqn, function: Callable[..., tuple[Any, ...]]) -> Callable[..., Any]:
    """A `shard_map` of `function`, with the mesh and specs of the one in `eqn`."""
    params = eqn.params
    axes = params["newly_manual_axes"] if "newly_manual_axes" in params else params["manual_axes"]
    specs = {name: tuple(params[name]) for name in ("in_specs", "out_specs")}
    return jax.shard_map(function, mesh=params["mesh"], axis_names=axes, check_vma=params["check_vma"], **specs)


def metadata_of(eqn: Eqn) -> dict[str, Any]:
    """The XLA metadata of an equation."""
    return {key: value for key, value in (eqn.ctx.xla_metadata or {}).items() if value is not None}


def context_of(eqn: Eqn) -> AbstractContextManager[Any]:
    """Gives new equations the metadata, the mesh and the random stream of `eqn`."""
    return eqn.ctx.manager


def scope_names(eqn: Eqn) -> str:
    """The `named_scope`s around an equation, with slashes between them."""
    return str(eqn.source_info.name_stack)


def is_from_jax(closed: Any) -> bool:
    """Whether a jaxpr is the trace of one of JAX's own functions."""
    return JAX_FOLDER in (open_jaxpr(closed)[0].debug_info.func_src_info or "")


@functools.cache
def is_from_pallas(primitive: Any) -> bool:
    """Whether JAX's own Pallas defines a primitive. Its name does not tell, as some of its names are JAX's too."""
    rule = primitive.abstract_eval
    wrapped = [cell.cell_contents for cell in getattr(rule, "__closure__", None) or ()]
    return any(str(getattr(f, "__module__", "")).startswith("jax._src.pallas.") for f in (rule, *wrapped))


def states_shardings(eqn: Eqn) -> bool:
    """Whether a `jit` was told how to shard an argument or a result."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def allow_effect(effect: type) -> None:
    """Let an unordered effect pass through control flow, custom derivatives, checkpoints and lowering."""
    for allowed in (
        control_flow_allowed_effects,
        custom_derivatives_allowed_effects,
        remat_allowed_effects,
        mlir.lowerable_effects,
    ):
        allowed.add_type(effect)


def axis_names(closed: ClosedJaxpr) -> set[Hashable]:
    """The named axes that a jaxpr uses."""
    return {effect.name for effect in closed.effects if isinstance(effect, core.NamedAxisEffect)}


def axis_name_of(effect: Any) -> Hashable:
    """The named axis whose use an effect records, or None."""
    return effect.name if isinstance(effect, core.NamedAxisEffect) else None


def reaches_host(closed: ClosedJaxpr) -> bool:
    """Whether a jaxpr prints, or has another callback that must run."""
    kinds = debugging.DebugEffect, debugging.OrderedDebugEffect, callback.IOEffect, callback.OrderedIOEffect
    return any(isinstance(effect, kinds) for effect in closed.effects)


def is_on_ref(effect: Any) -> bool:
    """Whether an effect is a read or a write of a Ref."""
    return isinstance(effect, state_types.RefEffect)


def allocates_refs(closed: ClosedJaxpr) -> bool:
    return any(isinstance(effect, core.InternalMutableArrayEffect) for effect in closed.effects)


def written_refs(jaxpr: Any) -> set[Any]:
    """The variables of the Refs that a jaxpr takes or closes over, and may write."""
    return {effect.input for effect in jaxpr.effects if is_on_ref(effect) and not isinstance(effect, ReadEffect)}


def option(name: str) -> bool:
    """One of JAX's flags, which is off in a version that lacks it."""
    return bool(getattr(jax.config, name, False))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried = params["ft_in"].unpack()[:2]
    return len(constants), len(carried)


def plain_parameters(eqn: Eqn) -> dict[str, Any]:
    """An equation's parameters, with counts in place of the trees that group the operands and results of a scan."""
    if "ft_in" not in eqn.params:
        return dict(eqn.params)
    return {**eqn.params, "ft_in": scan_counts(eqn.params), "ft_out": None}


def split_view(view: Any) -> tuple[Any, tuple[Any, ...]]:
    """The Ref under a view, and the transforms that lead from it to the view."""
    if not isinstance(view, TransformedRef):
        return view, ()
    ref, transforms = split_view(view.ref)
    return ref, (*transforms, *view.transforms)


def is_key(x: Any) -> bool:
    """Whether an array or a type holds random keys."""
    return isinstance(getattr(x, "dtype", None), KeyType)


def key_impl(dtype: Any) -> Any:
    """The generator behind a key dtype or spec: its `key_shape`, and its functions of one key's data."""
    return dtype._impl


def pretty_text(text: str) -> Any:
    """A piece of a printed jaxpr."""
    return pretty_printer.text(text)


def sampler(distribution: str) -> Callable[..., jax.Array]:
    """The JAX code that the primitive `random_<distribution>` lowers to. Tracing it gives the same samples."""
    home = sys.modules[jax.random.gamma.__module__]
    return getattr(home, f"_{distribution}_impl_local", None) or getattr(home, f"_{distribution}_impl")


def is_ref(x: Any) -> bool:
    return isinstance(x, TransformedRef | jax.Ref)


# Hijax: primitives that JAX defines by an expansion into others, with derivatives of their own.

_HI_PRIMITIVE = getattr(hijax, "HiPrim", None) or vars(hijax)["VJPHiPrimitive"]
# Their rules scale a tangent by editing its bits, which no backward kernel can transpose. A product does the same.
_SCALINGS = ("Ldexp", "Frexp")
_CLASSIC_RULES: Settings = (("jax_custom_jvp3", False), ("jax_custom_vjp3", False))


def has_hi_types(eqn: Eqn) -> bool:
    return any(atom.aval.is_high for atom in (*eqn.invars, *eqn.outvars))


def without_hi_types(jaxpr: Any) -> Any:
    """Split values of hijax types into their arrays. The derivative rules of the primitives on them are lost."""
    return vars(partial_eval)["lower_jaxpr2"](jaxpr) if jaxpr.is_high and hasattr(jaxpr, "consts") else jaxpr


def _expand_within(item: Any, done: dict[int, Any]) -> Any:
    """A jaxpr, or any parameter of an equation, with a call in place of each hijax primitive on arrays."""
    if type(item) is tuple:
        parts = tuple(_expand_within(part, done) for part in item)
        return item if all(map(operator.is_, parts, item)) else parts
    if not isinstance(item, jax.extend.core.Jaxpr | jax.extend.core.ClosedJaxpr):
        return item
    if id(item) not in done:
        jaxpr, _ = open_jaxpr(item)
        eqns = [_expand_equation(eqn, done) for eqn in jaxpr.eqns]
        if all(map(operator.is_, eqns, jaxpr.eqns)):
            done[id(item)] = item
        else:
            expanded = jaxpr.replace(eqns=eqns, is_high=any(has_hi_types(eqn) or _is_high(eqn) for eqn in eqns))
            done[id(item)] = expanded if jaxpr is item else item.replace(jaxpr=expanded)
    return done[id(item)]


def _is_high(eqn: Eqn) -> bool:
    return bool(eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params))


def _expand_equation(eqn: Eqn, done: dict[int, Any]) -> Eqn:
    params = {name: _expand_within(value, done) for name, value in eqn.params.items()}
    if not all(map(operator.is_, params.values(), eqn.params.values())):
        return eqn.replace(params=params)
    if not _is_high(eqn) or has_hi_types(eqn) or list(jax.extend.core.jaxprs_in_params(params)):
        return eqn
    needs_x64 = any(has_64_bits(atom.aval) for atom in (*eqn.invars, *eqn.outvars)) or option("jax_enable_x64")
    with using(_CLASSIC_RULES), jax.enable_x64(needs_x64), eqn.ctx.manager:
        called = trace(_expansion(eqn), [atom.aval for atom in eqn.invars])
    declared = [var.aval for var in eqn.outvars]
    if [(x.shape, x.dtype) for x in called.out_avals] != [(x.shape, x.dtype) for x in declared]:
        raise ArgumentTypeError(
            "A hijax primitive expands to other types than it declares.",
            equation_location(eqn, None),
            cause=f"It declares {declared}, and gives {list(called.out_avals)}.",
            fix="Make its `expand` agree with its `out_aval`.",
        )
    if not eqn.effects and written_refs(called):
        raise UnsupportedError(
            "A hijax primitive writes to a Ref without saying so.",
            equation_location(eqn, None),
            cause="It declares no effects, so its writes could be dropped.",
            fix="Give it `effects`, or return the values and write them outside it.",
        )
    return eqn.replace(primitive=core.closed_call_p, params={"call_jaxpr": called})


def _expansion(eqn: Eqn) -> Callable[..., Any]:
    """What a hijax primitive expands to, under a `custom_jvp` or `custom_vjp` that keeps its own derivative."""

    def expand(*operands: Any) -> list[Any]:
        results = eqn.primitive.to_lojax(*operands, **eqn.params)
        return list(results) if eqn.primitive.multiple_results else [results]

    def push(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        varied = {n: x for n, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
        push_varied = functools.partial(
            jax.jvp, functools.partial(bind_varied, eqn, primals), ({n: primals[n] for n in varied},)
        )
        if type(primitive).__name__ not in _SCALINGS:
            return push_varied((varied,))
        results, (slope, *others) = push_varied(({0: jax.lax.full_like(varied[0], 1)},))
        return results, [varied[0] * slope, *others]

    def forward(*primals: Any) -> Any:
        varied = {n: x.value for n, x in enumerate(primals) if x.perturbed}
        return jax.vjp(functools.partial(bind_varied, eqn, [x.value for x in primals]), varied)

    def backward(pull: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        (found,) = pull([ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents])
        return tuple(found.get(n) for n in range(len(eqn.invars)))

    primitive = hi_primitive(eqn)
    if isinstance(primitive, ad_checkpoint.RematTraced):  # Its derivative is its body's, which may use Refs.
        return expand
    if primitive is not None and _has_reverse_rule(primitive):
        with_vjp = jax.custom_vjp(expand)
        with_vjp.defvjp(forward, backward, symbolic_zeros=True)
        return with_vjp
    with_jvp = jax.custom_jvp(expand)
    with_jvp.defjvp(push, symbolic_zeros=True)
    return with_jvp


def hi_primitive(eqn: Eqn) -> Any:
    """The hijax primitive that an equation applies, under any `vmap`, or None."""
    primitive = eqn.params.get("_prim")
    while type(primitive).__name__ == "VmapOf":
        primitive = vars(primitive)["prim"]
    return primitive


def _has_reverse_rule(primitive: Any) -> bool:
    """Whether its gradient is given by a rule that may not be the transpose of a forward one."""
    kind = type(primitive)
    if kind.jvp is _HI_PRIMITIVE.jvp:
        return kind.vjp_fwd is not _HI_PRIMITIVE.vjp_fwd
    return isinstance(primitive, hijax.CustomVJPTraced) or not kind.vjp_fwd.__module__.startswith("jax.")


# Eager mode.

Trace: Any = core.Trace


def register_tracer(kind: type) -> None:
    core.pytype_aval_mappings[kind] = lambda tracer: tracer.aval


def tracing_with(trace: Any) -> AbstractContextManager[Any]:
    """Send the primitives of this block to `trace`. With None, JAX evaluates them."""
    return core.set_current_trace(trace or core.eval_trace)


def current_trace() -> Any:
    return core.trace_ctx.trace


def is_outside_traces() -> bool:
    return current_trace() is core.eval_trace


def variable_of(tracer: Any) -> Any:
    """Its variable in the jaxpr that its trace is making, or None if that trace makes none."""
    return getattr(tracer, "val", None)


def is_live(tracer: Any) -> bool:
    """Whether the transformation that made a tracer is still running."""
    return bool(tracer._trace.is_valid())


def is_jit_disabled() -> bool:
    return config.disable_jit.value


def named_axes() -> dict[Hashable, Any]:
    """The size of each axis that is in view."""
    return dict(core.get_axis_env().axis_sizes)


@contextmanager
def as_in_kernel(settings: Settings, axes: dict[Hashable, Any]) -> Iterator[None]:
    """What `trace` sets around a function."""
    with using(settings), using(_KERNEL_SETTINGS), extend_axis_env_nd(axes.items()), off_explicit_mesh():
        yield


def array_of(value: np.ndarray, weak_type: bool = False) -> jax.Array:
    """An array on the default device, with exactly this type. `jax.device_put` can give none a weak one."""
    value, device = np.asarray(value, order="C"), pxla.get_default_device()
    aval = core.ShapedArray(value.shape, value.dtype, weak_type)
    sharding = jax.sharding.make_single_device_sharding(device)
    return pxla.batched_device_put(aval, sharding, [value], [device], committed=False, enable_x64=True)


def without_constants(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """A jaxpr that takes the constants of `closed` before its arguments, and those constants."""
    jaxpr, constants = open_jaxpr(closed)
    return jax.extend.core.ClosedJaxpr(partial_eval.convert_constvars_jaxpr(jaxpr), ()), list(constants)


def written_operands(effects: Any) -> list[int]:
    """From the effects that a primitive's abstract evaluation gives, the positions of the Refs that it may write."""
    return [effect.input for effect in effects if is_on_ref(effect) and not isinstance(effect, ReadEffect)]


def hide_frames(path: str) -> None:
    """Let JAX take the code in a file or a folder for its own, in tracebacks, locations and its debugger."""
    traceback_util.register_exclusion(path)
    source_info_util.register_exclusion(path)


def implementation_of(function: Any) -> tuple[Any, str]:
    """Where one of JAX's public functions keeps its work. A wrapper there is seen by those who have imported it too."""
    return function.__closure__[function.__code__.co_freevars.index("fun")], "cell_contents"


# Lowering.


def cache(size: int) -> Callable[[Callable[..., Any]], Any]:
    """Like `functools.lru_cache`, but `jax.clear_caches()` empties it."""
    return util.cache(size, trace_context_in_key=False)


def emit_callback(ctx: LoweringContext, function: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    """Call `function` on the host, with NumPy arrays."""
    results, _, _ = mlir.emit_python_callback(
        ctx, function, None, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=True, returns_token=False
    )
    return results


def is_for_export(ctx: LoweringContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


class _UntilCompiled(NamedTuple):
    """Keeps an object alive with a program. A serialised executable goes without it."""

    kept: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def lower_partitioned(ctx: LoweringContext, function: Any, operands: Sequence[Any], key: str) -> Sequence[Any]:
    """Lower a `custom_partitioning` function that does not decode its shardings, under a `key` for all that it does.

    JAX would name it by an address. Its persistent cache would then always miss or, if told to ignore addresses,
    take one kernel for another. It also insists on devices, which an abstract mesh lacks, only to count them.
    """
    (eqn,) = jax.make_jaxpr(lambda *arrays: function(*arrays))(*ctx.avals_in).eqns
    module, count = ctx.module_context, ctx.module_context.axis_context.num_devices
    context = sharding_impls.ShardingContext(count, (jax.local_devices()[0],) * count)
    counted = module.replace(axis_context=context, keepalives=[])
    results = custom_partitioning._custom_partitioning_lowering_rule(
        ctx.replace(module_context=counted), *operands, **eqn.params
    )
    attributes, callbacks = results[0].owner.attributes, custom_partitioning._sharding_callbacks
    own = callbacks[attributes["backend_config"].value.encode()]
    module.add_keepalive(_UntilCompiled(callbacks.setdefault(key.encode(), own)))
    attributes["backend_config"] = attributes["tilax.call"] = mlir.ir.StringAttr.get(key)
    return list(results)


def device_tiles(sharding: Any, rank: int) -> np.ndarray | None:
    """From an undecoded sharding, the device of each tile, with replicas along a last axis. None if it is whole."""
    tiled = sharding._to_xla_hlo_sharding(rank)
    if not tiled.is_tiled() or tiled.is_replicated():
        return None
    return np.reshape(tiled.tile_assignment_devices(), (*tiled.tile_assignment_dimensions()[:rank], -1))


def tiled_sharding(tiles: np.ndarray) -> Any:
    """The inverse of `device_tiles`."""
    proto, kinds = xla_client.OpSharding(), xla_client.OpSharding.Type
    proto.type = kinds.REPLICATED if tiles.shape[-1] == tiles.size else kinds.OTHER
    if proto.type == kinds.OTHER:
        proto.replicate_on_last_tile_dim = tiles.shape[-1] > 1
        proto.tile_assignment_dimensions = list(tiles.shape if tiles.shape[-1] > 1 else tiles.shape[:-1])
        proto.tile_assignment_devices = tiles.ravel().tolist()
    return sharding_impls.GSPMDSharding((jax.local_devices()[0],) * tiles.size, proto)


def analyse_hlo(text: str) -> dict[str, float]:
    """XLA's cost analysis of a module, by the CPU's client. That of a GPU analyses only what it has compiled."""
    client = jax.local_devices(backend="cpu")[0].client
    return dict(xla_client._xla.hlo_module_cost_analysis(client, xla_client.hlo.hlo_module_from_text(text)))


def forget_failed_effects() -> None:
    """JAX would raise the error of a failed callback again at each barrier, and at exit."""
    dispatch.runtime_tokens.clear()


def expected_platform() -> str:
    """The platform that JAX runs on by default, found without starting its backends."""
    if xla_bridge.backends_are_initialized():
        client = jax.devices()[0].client
        return next((name for name, other in xla_bridge.backends().items() if other is client), client.platform)
    if chosen := jax.config.values["jax_platforms"]:
        first = chosen.split(",")[0].strip().lower()
        if first != "gpu":
            return first
    if importlib.util.find_spec("libtpu") and hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return "tpu"
    plugins = [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]
    if any("cuda" in name for name in plugins) and hardware_utils.has_visible_nvidia_gpu():
        return "cuda"
    return next((kind for kind in ("rocm", "metal", "oneapi", "neuron") if any(kind in n for n in plugins)), "cpu")


# What `compat/` wraps, each as an owner and a name.

ADD_EQUATION = partial_eval.JaxprStackFrame, "add_eqn"  # It takes the frame of a trace, and the equation.
FIND_BACKEND = xla_bridge, "_get_backend_uncached"  # It takes the name of a platform, or None.
LOWER_TO_MODULE = _mlir, "lower_jaxpr_to_module"
REGISTER_KEY_IMPL = prng, "register_prng"
KEY_IMPLS = prng.prngs  # By name.
aval_method = core.aval_method  # Makes a method of a type one of its tracers too.


def count_literals(traced_eqn: Any) -> int:
    return sum(isinstance(x.val, core.Literal) for x in traced_eqn.in_tracers)


def has_one_equation(frame: Any) -> bool:
    return len(frame.tracing_eqns) == 1


# Placement.


def current_metadata() -> dict[str, Any]:
    """The XLA metadata that an op gets if it is traced now."""
    return dict(xla_metadata_lib.current_xla_metadata() or {})


def equation_metadata(ctx: LoweringContext) -> dict[str, Any]:
    """The XLA metadata of the op that is being lowered."""
    return dict((ctx.jaxpr_eqn_ctx and ctx.jaxpr_eqn_ctx.xla_metadata) or {})


def placed_call_attributes(compute_type: str) -> dict[str, str]:
    """What this version's XLA expects on a placed call that has no options, beside the marks on its ops."""
    if compute_type == "device":
        return {"backend_config": "{}"} if jax.__version_info__ >= (0, 11) else {"inlineable": "false"}
    return {"backend_config": "{}"} if compute_type == "tpu_sparsecore" and jax.__version_info__ >= (0, 12) else {}


def annotates_device_results(compute_type: str) -> bool:
    return compute_type != "tpu_sparsecore" or jax.__version_info__ < (0, 11)


# Source locations.


def user_frames(eqn: Eqn) -> list[errors.Frame]:
    """The user's calls that led to `eqn`, innermost first, back to where its jaxpr began."""
    traceback = eqn.source_info.traceback
    frames = []
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if is_user_file(code.co_filename) and is_user_code(code):  # The first is quicker, and most fail it.
            frames.append((code, offset))
        elif code.co_name.startswith("trace_to_jaxpr"):
            break
    return frames


def equation_location(eqn: Eqn, enclosing: Location | None) -> Location | None:
    """Where `eqn` is in the user's source. `enclosing` is where its jaxpr is used."""
    for frame in reversed(user_frames(eqn)):
        enclosing = locate(frame, enclosing)
    return enclosing
