"""A traced call: what `kernel.py` builds, `autodiff/` transforms and `frontend/` turns into IR."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jax.export import is_symbolic_dim

from tilax import _jax
from tilax.errors import Location
from tilax.language.gpu.teams import Place
from tilax.language.params import CompilerParams, CostEstimate
from tilax.language.specs import BlockDim, Squeezed

# It ends the fix of each error about a read out of bounds.
ZERO_READS_FIX = (
    " If the kernel discards what it reads there, such reads can give zero: set TILAX_OUT_OF_BOUNDS_READS=zero,"
    " or pass disable_bounds_checks=True in pltpu.CompilerParams."
)


@dataclass(frozen=True)
class Axis:
    """One axis of the grid."""

    size: int | None  # None if an operand of the call gives it.
    parallel: bool = False  # As the user declares.
    name: Hashable = None
    may_overflow: bool = False  # Whether the size comes from a type wider than int32. It is -1 if it does not fit.
    symbol: Any = None  # The size that the operand gives, if that is symbolic.


@dataclass(frozen=True)
class Operand:
    """An array, and how to find the block of it that a grid point sees."""

    name: str  # The kernel's parameter.
    shape: tuple[int, ...]  # Its sizes may be symbolic, as may that of a `Batch`.
    dtype: Any
    dims: tuple[BlockDim, ...]
    # From the grid indices and then the prefetched Refs, to an index for each axis. None gives zeros.
    index_map: _jax.ClosedJaxpr | None = None
    memory_space: Hashable = None
    loc: Location | None = None
    # The `constant_digest` of what it holds, if it stands in for a large constant of a function that the body calls.
    constant: str | None = None
    may_return: bool = False  # Whether the user says that the grid may return to a block, with `RevisitMode.ANY`.

    @property
    def block_shape(self) -> tuple[int, ...]:
        return tuple(dim.block_size for dim in self.dims if not isinstance(dim, Squeezed))


@dataclass(frozen=True)
class Batch:
    """An axis that `vmap` adds around the grid. The kernel and the index maps do not see it."""

    size: int
    axes: tuple[int | None, ...]  # Where each operand of the call has it, if at all, and then each result.


@dataclass(frozen=True)
class Cores:
    """The cores that run a body together."""

    meshes: tuple[tuple[Hashable, int], ...]  # The name and the size of each. Cores are numbered through them all.
    is_whole_device: bool  # Whether there is one, which may use the device as a `pallas_call` does.

    @property
    def count(self) -> int:
        return sum(size for _, size in self.meshes)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """The call's operands are the dynamic grid sizes, the indices along `outer_axes`, and `inputs`.

    Its results are `outputs`. All these have the axes of `batches` as well as their own.

    `body` takes a Ref for each of `inputs`, `outputs` and `scratch_names`, and returns nothing.
    """

    name: str
    body: _jax.ClosedJaxpr
    grid: tuple[Axis, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scratch_names: tuple[str, ...] = ()
    num_prefetch: int = 0  # How many of `inputs` the index maps take.
    aliases: tuple[tuple[int, int], ...] = ()  # Pairs of positions in `inputs` and `outputs`.
    compiler_params: CompilerParams | None = None
    debug: bool = False
    loc: Location | None = None
    outer_axes: tuple[Hashable, ...] = ()  # Those of an enclosing `shard_map` or `vmap` that the kernel asks about.
    batches: tuple[Batch, ...] = ()  # The outermost first.
    reads_past_bounds: bool = False  # Whether a read out of bounds gives zero.
    # These four are its `launch.options.Options`.
    checks: bool = False
    poison: bool = False
    choices: tuple[tuple[str, int], ...] = ()
    may_interpret: bool = False
    cores: Cores | None = None
    place: Place | None = None  # In the Mosaic GPU dialect: the blocks and threads that run `body` at each point.
    mesh: tuple[tuple[Hashable, int], ...] = ()  # The outer axes along which devices reach each other.
    cost: CostEstimate | None = None  # As the user declares it, for one element of `batches`.
    # JAX's, when the call was traced. Derivatives and lowering come later, and may find others.
    settings: _jax.Settings = field(default_factory=_jax.current_settings)

    @property
    def num_scalars(self) -> int:
        """How many operands of the call come before `inputs`."""
        return sum(axis.size is None for axis in self.grid) + len(self.outer_axes)

    @property
    def whole_cost(self) -> CostEstimate | None:
        """The declared cost, for all elements of `batches`, if their number is known."""
        count = math.prod(batch.size for batch in self.batches)
        if is_symbolic_dim(count):
            return None
        return self.cost and CostEstimate(*(count * n for n in vars(self.cost).values()))

    def batched_shape(self, position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The whole shape of one of the call's operands or, counting on, results."""
        for batch in reversed(self.batches):
            if (axis := batch.axes[position]) is not None:
                shape = (*shape[:axis], batch.size, *shape[axis:])
        return shape

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def scratch(self) -> tuple[_jax.Aval, ...]:
        return tuple(self.body.in_avals[len(self.operands) :])

    def __repr__(self) -> str:
        return f"{self.name}, grid={tuple(axis.size for axis in self.grid)}, {self.body}"


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Program):
    """A call that also computes what surrounds another. It has no grid, and `body` only tells the other's effects."""

    # From `inputs` to `outputs`, through the other call. An output reshaped there keeps the kernel's shape here.
    graph: _jax.ClosedJaxpr = field(kw_only=True)

    def __repr__(self) -> str:
        return f"fused {self.graph}"
