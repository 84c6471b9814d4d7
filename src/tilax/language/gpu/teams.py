"""The four levels of a GPU's kernel: a grid of clusters, their blocks, a block's threads, and a thread's warps."""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from tilax import _jax
from tilax.errors import SpecError, function_location
from tilax.language.gpu.memory import GMEM

WARPS = 4  # In a thread.
_MOST_THREADS = 16
_MOST_CLUSTER_AXES = 3
_WARP_AXIS = "the warps of warp_map"


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """A grid of clusters, each of `cluster` blocks, each of `num_threads` threads, for `core_map` and `kernel`."""

    grid: Sequence[int] = ()
    grid_names: Sequence[Hashable] = ()
    cluster: Sequence[int] = ()
    cluster_names: Sequence[Hashable] = ()
    num_threads: int | None = None
    thread_name: Hashable = None
    kernel_name: str | None = None

    default_memory_space = GMEM

    def __post_init__(self) -> None:
        for level, least in (("grid", 0), ("cluster", 1)):
            sizes, names = getattr(self, level), getattr(self, f"{level}_names")
            if not isinstance(sizes, Sequence) or not all(_is_size(n, least) for n in sizes):
                _refuse(f"`{level}` is {sizes!r}.", f"Give a tuple of static ints, each at least {least}.")
            if isinstance(names, str) or not isinstance(names, Sequence) or len(names) != len(sizes):
                _refuse(f"`{level}` is {sizes!r}, and `{level}_names` is {names!r}.", "Give a name for each axis.")
            object.__setattr__(self, level, tuple(map(operator.index, sizes)))
            object.__setattr__(self, f"{level}_names", tuple(names))
        if len(self.cluster) > _MOST_CLUSTER_AXES:
            _refuse(f"The cluster has {len(self.cluster)} axes.", f"Give it at most {_MOST_CLUSTER_AXES}.")
        if (self.num_threads is None) != (self.thread_name is None):
            _refuse("It has one of num_threads and thread_name without the other.", "Give both or neither.")
        if self.num_threads is not None:
            if not _is_size(self.num_threads, 1) or self.num_threads > _MOST_THREADS:
                _refuse(f"num_threads is {self.num_threads!r}.", f"Give a static int from 1 to {_MOST_THREADS}.")
            object.__setattr__(self, "num_threads", operator.index(self.num_threads))
        if len(self.shape) < len(self.grid) + len(self.cluster) + (self.thread_name is not None):
            _refuse("Two axes have one name, so lax.axis_index could not tell them apart.", "Rename one.")

    @property
    def shape(self) -> OrderedDict[Hashable, int]:
        """The size of each axis: those of the grid, those of the cluster, and the threads."""
        sizes = OrderedDict(zip((*self.grid_names, *self.cluster_names), (*self.grid, *self.cluster), strict=True))
        return sizes if self.num_threads is None else sizes | {self.thread_name: self.num_threads}


def _is_size(n: Any, least: int) -> bool:
    return isinstance(n, int | np.integer) and int(n) >= least


def _refuse(cause: str, fix: str) -> NoReturn:
    raise SpecError.here("The mesh of a GPU kernel is not valid.", cause=cause, fix=fix)


@dataclass(frozen=True, kw_only=True)
class WarpMesh:
    """The four warps of the calling thread, for a `core_map` or `kernel` within a kernel."""

    axis_name: Hashable

    @property
    def shape(self) -> OrderedDict[Hashable, int]:
        return OrderedDict({self.axis_name: WARPS})


@dataclass(frozen=True)
class Place:
    """Who runs the code that is being traced."""

    cluster: tuple[tuple[Hashable, int], ...] = ()  # The name and the size of each axis.
    threads: int = 1
    thread_name: Hashable = None
    collective_id: int | None = None
    is_warp: bool = False

    @property
    def blocks(self) -> int:
        return math.prod(size for _, size in self.cluster)

    @property
    def axes(self) -> dict[Hashable, int]:
        """The named axes within one point of the grid."""
        return dict(self.cluster) | ({} if self.thread_name is None else {self.thread_name: self.threads})


# None outside a GPU's kernel. JAX makes it part of its cache keys.
current_place = jax.make_user_context(default_value=None)


def place_for(function: str) -> Place:
    """Who is calling `function`, which only a kernel of this dialect may do."""
    if current_place.value is None:
        raise SpecError.here(
            f"{function} was called outside a Mosaic GPU kernel.",
            cause="It works on the threads and the memory of such a kernel.",
            fix="Call it in the body of plgpu.kernel, or give pallas_call a plgpu.CompilerParams.",
        )
    return current_place.value


def as_axes(axes: Any) -> tuple[Hashable, ...]:
    """One name, several, or None, as a tuple."""
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def cluster_axes(function: str, axes: Any) -> dict[Hashable, int]:
    """The sizes of one axis of the cluster, or of a tuple of them."""
    cluster, names = dict(place_for(function).cluster), as_axes(axes)
    if not all(name in cluster for name in names) or len(set(names)) < len(names):
        raise SpecError.here(
            f"{function} takes axes of the cluster, each at most once.",
            cause=f"It was given {axes!r}, and the cluster has the axes {tuple(cluster)}.",
            fix="Use names from the kernel's cluster_names.",
        )
    return {name: cluster[name] for name in names}


def block_index(indices: Mapping[Hashable, Any] | None = None) -> jax.Array:
    """The row-major number of a block of the cluster. The axes that `indices` lacks keep the caller's index."""
    number = jnp.int32(0)
    for name, size in place_for("block_index").cluster:
        index = indices[name] if indices and name in indices else lax.axis_index(name)
        number = number * np.int32(size) + jnp.asarray(index, np.int32)
    return number


def blocks_along(sizes: Mapping[Hashable, int]) -> list[jax.Array]:
    """The numbers of the blocks that differ from the caller only along these axes, the caller included."""
    points = itertools.product(*map(range, sizes.values()))
    return [block_index(dict(zip(sizes, point, strict=True))) for point in points]


# Each warp of the calling thread applies `jaxpr` to the operands.
team_p = Primitive("tilax_team")
team_p.multiple_results = True
_jax.trust_inner_jaxpr(team_p)


@team_p.def_effectful_abstract_eval
def _effects(*avals: _jax.Aval, axis_name: Hashable, jaxpr: Any) -> tuple[list[Any], set[Any]]:
    inner, _ = _jax.open_jaxpr(jaxpr)
    written = _jax.written_refs(inner)
    refs = [(n, var) for n, var in enumerate(inner.invars) if isinstance(var.aval, jax.ref.AbstractRef)]
    effects = {_jax.WriteEffect(n) if var in written else _jax.ReadEffect(n) for n, var in refs}
    return [], effects | {x for x in inner.effects if not _jax.is_on_ref(x) and _jax.axis_name_of(x) != axis_name}


def bind_warps(axis_name: Hashable, body: Callable[[], object]) -> None:
    jaxpr, captured = _jax.trace_closure(body, [(axis_name, WARPS)])
    team_p.bind(*captured, axis_name=axis_name, jaxpr=jaxpr)


def run_on_warps(axis_name: Hashable, body: Callable[[], object], user_function: Any) -> None:
    place = place_for("A mesh of warps")
    if place.is_warp:
        cause, fix = "The caller is already one warp.", "Choose among the warps with pl.when."
        raise SpecError.here("warp_map does not nest.", cause=cause, fix=fix)

    def run() -> None:
        if body() is not None:
            raise SpecError(
                "A function that warps run must return None.",
                function_location(user_function),
                cause="Each of the four warps would return a value of its own.",
                fix="Write the result to a Ref.",
            )

    with current_place(replace(place, is_warp=True)):
        bind_warps(axis_name, run)


def warp_map(f: Callable[[jax.Array], None], /) -> None:
    """Call `f(warp_id)` on the spot in each of the thread's four warps, which may wait for each other."""
    run_on_warps(_WARP_AXIS, lambda: f(lax.axis_index(_WARP_AXIS)), f)
