"""The ops: typed SSA over tiles of static shape, with nested blocks.

Wherever an op takes several tiles, a scalar or an axis of size 1 stretches to fit. Ranks never differ otherwise.
Carried values and the results of an `If` are the exception: their types match exactly.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, dataclass_transform, final

from tilax.errors import Location
from tilax.ir.affine import Affine, Window
from tilax.ir.dtypes import DType
from tilax.ir.functions import Combiner, Scalar
from tilax.ir.values import Buffer, Value

Precision: TypeAlias = Literal["default", "high", "highest"]
# The order of a sum, once a backend has chosen it: one term after another, a partial sum in each lane of a vector, or
# one of five ways to walk a dot. It does not change what an op means, and stays with the op when that is cut.
Summation: TypeAlias = Literal["serial", "lanes", "inner", "outer", "swept", "streamed", "blocked"]
AtomicKind: TypeAlias = Literal["add", "max", "min", "and", "or", "xor", "xchg", "cas"]
# A GPU thread's asynchronous work: a copy into SMEM that arrives at a barrier, one that does not, a copy out of SMEM, a
# store to another block's SMEM, and the work of each kind of tensor core.
GpuCopyKind: TypeAlias = Literal["fetch", "grouped fetch", "send", "cluster store", "wgmma", "tcgen05"]
CopyKind: TypeAlias = Literal["async", "sync", "block"] | GpuCopyKind
CopyEnd: TypeAlias = Literal["landed", "sent"]
# What has ended when an arrival is made: the member's latest copy, all its "tcgen05" ones, or their reads of `a`.
ArrivalCause: TypeAlias = Literal["landed", "tcgen05", "tcgen05 read"]
FenceKind: TypeAlias = Literal[
    "commit_smem",
    "commit_group",
    "wait_smem_to_gmem",
    "wait_smem_to_gmem_read",
    "wait_gmem_to_smem",
    "wgmma_wait",
    "wait_load_tmem",
    "commit_tmem",
    "order_tensor_core",  # Later arrivals at any barrier pass on what the thread now knows of work on TMEM.
]
UndefinedKind: TypeAlias = Literal["padding", "masked", "empty", "outside", "overhang"]
Text: TypeAlias = tuple[str | Value, ...]  # Literal pieces, and values to format between them.
Cause: TypeAlias = tuple[str | Value | Text, ...]  # A nested text is left out unless its first piece, a bool, is true.

MOST_OPS = 100_000  # In a kernel. With more, compiling would take many minutes.


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _Node:
    """Each subclass is a frozen dataclass that compares by identity. `to_text` prints it."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Op(_Node):
    """An op defines the value in its field `result`, those in `results`, or none."""

    loc: Location | None = field(default=None, kw_only=True, repr=False)
    known_operands: ClassVar[tuple[Value, ...] | None] = None  # Each op's own is set by `traverse`, on first use.


class Block(_Node):
    """Ops in order, which may use the parameters and whatever is defined around the block."""

    params: tuple[Value, ...] = ()
    ops: tuple[Op, ...] = ()
    yields: tuple[Value, ...] = ()
    known_ops: ClassVar[list[Op] | None] = None  # Likewise.


# Pure ops.


class Constant(Op):
    """A scalar. `value` is exact in the result's type."""

    result: Value
    value: Scalar


class Index(Op):
    """An expression as a tile of 32- or 64-bit integers, wrapped to fit. An iota is `Index(lane(axis))`.

    An int64 that is compared stays within 2**62 of 0, as a guard does.
    """

    result: Value
    expression: Affine


class Elementwise(Op):
    """One of `functions.ARITHMETIC` or `functions.MOVES`. The result has the least shape that covers the operands."""

    result: Value
    function: str
    operands: tuple[Value, ...]


class Reindex(Op):
    """A window on a tile: broadcast, transpose, squeeze, slice, reverse, pad and gather in one.

    Inactive lanes take `other`, or zero without it.
    """

    result: Value
    source: Value
    window: Window
    other: Value | None = None


class Reshape(Op):
    """The same elements in row-major order."""

    result: Value
    source: Value


class Concatenate(Op):
    result: Value
    operands: tuple[Value, ...]
    axis: int


class Reduce(Op):
    """Combine along `axes`, in any order. They stay in the result with size 1."""

    result: Value
    combiner: Combiner
    source: Value
    axes: tuple[int, ...]
    summation: Summation | None = field(default=None, kw_only=True)


class Cumulative(Op):
    """An inclusive scan."""

    result: Value
    combiner: Combiner
    source: Value
    axis: int
    reverse: bool = False
    summation: Summation | None = field(default=None, kw_only=True)


class Dot(Op):
    """`acc + lhs @ rhs` for `[..., m, k]` and `[..., k, n]` with equal batch axes.

    The operands share a type, which may be a storage type. Sums are made in the result's compute type.
    """

    result: Value
    lhs: Value
    rhs: Value
    acc: Value | None = None
    precision: Precision = "default"
    summation: Summation | None = field(default=None, kw_only=True)


class Assembly(Op):
    """Output `output` of the user's PTX, which maps any `pack` lanes of the operands to those lanes of each output.

    The operands have the result's shape. Only a GPU runs it: other backends call `refuse_assembly`.
    """

    result: Value
    operands: tuple[Value, ...]
    code: str
    constraints: str
    pack: int
    output_types: tuple[DType, ...]
    output: int


# Memory.


class Allocate(Op):
    """Fresh scratch, which lasts to the end of the enclosing block. Unless `zeroed`, its contents are unspecified.

    Within a team each member has its own.
    """

    buffer: Buffer
    zeroed: bool = True


class Load(Op):
    """Inactive lanes take `other`, or zero without it. A volatile load is never moved, merged or dropped."""

    result: Value
    buffer: Buffer
    window: Window
    other: Value | None = None
    volatile: bool = False


class Store(Op):
    """Where active lanes meet at one element, the last in row-major order wins."""

    buffer: Buffer
    window: Window
    value: Value


class Atomic(Op):
    """Update each active lane's element. Repeated indices all count.

    `result` holds the old values, and zero in inactive lanes. It is None when nothing uses them.
    """

    result: Value | None
    kind: AtomicKind
    buffer: Buffer
    window: Window
    value: Value
    expected: Value | None = None  # What "cas" compares with.


# Copies, semaphores and teams.


class Copy(Op):
    """The accesses in `body`, which takes and yields nothing, are one copy. It happens at once.

    The user may rely on an "async" copy only after a wait for one of the signals that follow it. A "block" copy is not
    the user's: it moves a block of an operand to or from its stand-in.

    All the `blocks` of a cluster that take part in a collective "fetch" issue it, and each writes only its own SMEM.
    """

    kind: CopyKind
    body: Block
    blocks: tuple[Value, ...] = ()


class Signal(Op):
    """Add to one int32, unless the window is inactive. Whoever awaits that sees every earlier write."""

    buffer: Buffer
    window: Window
    amount: Value
    ends: CopyEnd | None = None  # That the latest copy has written its destination, or has read its source.


class Wait(Op):
    """Block until the count is at least `needed`, then subtract `taken`. Stop if no one is left to signal it."""

    buffer: Buffer
    window: Window
    needed: Value
    taken: Value
    name: str  # Of the semaphore, for reports. Empty if the user wrote no such wait.
    counts_bytes: bool = False
    barrier: Barrier | None = None  # That it stands for, once phases are counted.

    @property
    def site(self) -> str:
        """What a report of a deadlock says of this wait."""
        what = f"bytes on {self.name}:" if self.counts_bytes else f"on {self.name}:"
        return self.name and "\n".join([what, *([self.loc.excerpt()] if self.loc else [])])


@dataclass(frozen=True)
class Barrier:
    """What the elements of a buffer of barriers have in common. Each is an int32 that only `Arrive` and `Await` use."""

    name: str
    arrivals: int  # That complete a phase.
    orders_tensor_core: bool = False
    is_users: bool = True  # If not, the compiler made it, and its phases may run ahead of their waits.


class Arrive(Op):
    """Make one arrival, unless the window is inactive. Whoever awaits its phase sees every earlier write."""

    buffer: Buffer
    window: Window
    barrier: Barrier
    cause: ArrivalCause | None = None
    is_half: bool = False  # Whether another block's copy makes the other half of it.


class Await(Op):
    """A warp's `k`-th wait for a barrier blocks until it has completed `k` phases. A thread waits as all its warps.

    With a `result` it never blocks, says whether it would have returned, and counts as a wait only if so.
    """

    result: Value | None
    buffer: Buffer
    window: Window
    barrier: Barrier


class Renew(Op):
    """A scope that all threads of a block share is entered again, while they wait.

    The block's part of the buffer, `window`, is as if just allocated: a count is 0, and no one has awaited a barrier.
    """

    buffer: Buffer
    window: Window


class Team(Op):
    """Run the body on `size` members at once. It takes the member's index, an int32, and yields nothing.

    Teams nest. The `level`s are "device" and "core"; then "vmap" and "grid", once for each axis, if the programs of a
    grid may wait for each other; then a GPU's "block", "thread" and "warp".
    """

    level: str
    size: int
    body: Block
    talks: bool = False  # Whether a member may signal a semaphore that another awaits.


class Fork(Op):
    """A team with a body for each member, which takes and yields nothing. It exists while members are scheduled."""

    level: str
    members: tuple[Block, ...]


class Attach(Op):
    """Make `buffer` the `source` of another member, to the end of the enclosing block. None stands for one's own."""

    buffer: Buffer
    source: Buffer
    device: Value | None
    core: Value | None = None


@dataclass(frozen=True)
class Members:
    """The outermost teams, once lowered: the body runs on every core of every device, and operands are the device's."""

    cores: int
    devices: int
    rank: Buffer  # An int32 input, in which each member finds `device * cores + core`.
    talks: bool
    is_joined: bool = False  # Whether one call plays all the devices.
    signals: Buffer | None = None  # The first device's counts all signals, for threads that take turns to sleep on.

    @property
    def members(self) -> int:
        """How many of them one call runs."""
        return self.cores * (self.devices if self.is_joined else 1)

    def name(self, rank: int) -> str:
        device, core = divmod(rank, self.cores)
        return ", ".join(
            [f"device {device}"] * (self.devices > 1) + [f"core {core}"] * (self.cores > 1 or self.devices == 1)
        )


# Control.


class Order(enum.Enum):
    """What is known about the iterations of a loop."""

    SEQUENTIAL = "sequential"
    DECLARED = "declared"  # The user says that they are independent. Backends still run them in order.
    PARALLEL = "parallel"  # The passes found that they may run at once. Such a loop carries no values.


class Carry(NamedTuple):
    """A loop-carried value: after the loop, within its body, before the first iteration, and for the next one."""

    result: Value
    param: Value
    init: Value
    following: Value


class For(Op):
    """Count from `lower` up to `upper`, exclusive. The body takes the counter, then the carried values.

    The counter is a scalar of `dtypes.INDEX`. The body yields the next carried values. Both bounds, and the number
    of trips between them, fit in that type.
    """

    results: tuple[Value, ...]
    lower: Affine
    upper: Affine
    inits: tuple[Value, ...]
    body: Block
    order: Order = Order.SEQUENTIAL
    grid_axis: int | None = None  # The axis of the user's grid that this loop walks.

    @property
    def counter(self) -> Value:
        return self.body.params[0]

    @property
    def carried(self) -> tuple[Value, ...]:
        return self.body.params[1:]

    @property
    def carries(self) -> list[Carry]:
        return list(map(Carry, self.results, self.carried, self.inits, self.body.yields))

    @property
    def trips(self) -> Affine:
        """How often the body runs, if that is not negative."""
        return self.upper - self.lower


class While(Op):
    """Run the body if `condition` holds. It yields whether to run again, then the next carried values."""

    results: tuple[Value, ...]
    condition: Value
    inits: tuple[Value, ...]
    body: Block

    @property
    def carried(self) -> tuple[Value, ...]:
        return self.body.params

    @property
    def carries(self) -> list[Carry]:
        return list(map(Carry, self.results, self.carried, self.inits, self.body.yields[1:]))


class If(Op):
    results: tuple[Value, ...]
    condition: Value
    then: Block
    otherwise: Block = Block()


# Reports.


class Print(Op):
    """Print one line. A `formats.Spec` in the text says how to format the value after it."""

    text: Text


class Assert(Op):
    """Stop the kernel if `condition` is false in a lane where `where` is true, and report one such lane.

    Safety never rests on an Assert: the access that it covers is masked by the same condition. A target that
    can stop keeps the Assert and so loses the mask. One that cannot drops the Assert and so skips the access.
    A "rule" is one that only a real chip punishes, and only the checker tests it.
    """

    condition: Value
    where: Value | None
    summary: str
    cause: Cause = ()  # Its values stretch to the lanes, as the condition does.
    fix: str = ""
    kind: Literal["bounds", "check", "rule"] = "bounds"


class HostCall(Op):
    """Call Python with NumPy arrays. Only the interpreter runs it, so a kernel that has one is never optimised."""

    results: tuple[Value, ...]
    name: str
    operands: tuple[Value, ...]
    function: Callable[..., Sequence[Any]]
    has_effects: bool = False


# What the language leaves undefined or takes on trust. The checker follows these, and `lower_language` drops them.


class Undefined(Op):
    """`source`, of which the lanes that are active in `wanted` and not in `defined` hold nothing defined."""

    result: Value
    source: Value
    wanted: Window
    defined: Window
    kind: UndefinedKind
    name: str


class Promise(Op):
    """The user's word that `factor` divides `value`. In a tile, that is the first of each consecutive run."""

    value: Value
    factor: int


class GridStep(Op):
    """The user's body begins at this point of the grid."""

    indices: tuple[Value, ...]


class Visit(Op):
    """The grid is at one of the `count` blocks of an output. `indices` are the index map's, and `number` counts blocks.

    A TPU writes a block out when the grid leaves it, and does not fetch it again.
    """

    output: int
    name: str
    indices: tuple[Value, ...]
    number: Value
    count: int


class Fence(Op):
    """A GPU thread orders or awaits its asynchronous work, but for the latest `count` of it."""

    kind: FenceKind
    count: int = 0


class Scope(Op):
    """A GPU thread enters or leaves a `run_scoped`, whose memory the next one reuses."""

    is_entry: bool
    buffers: tuple[Buffer, ...]


class Overlay(Op):
    """Groups of buffers that share memory on a GPU, each buffer with its first and last byte or column."""

    groups: tuple[tuple[tuple[Buffer, int, int], ...], ...]


@final
class Kernel(_Node):
    """A whole call: the grid is a nest of loops in `body`. An aliased output is the same buffer as its input."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    loc: Location | None = None
    team: Members | None = None

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(self.inputs + self.outputs))

    @property
    def sizes(self) -> Buffer | None:
        """The input that holds its symbolic sizes, if it has any."""
        return next((buffer for buffer in self.inputs if buffer.space == "sizes"), None)

    def blocks_on(self, op: Signal | Wait) -> bool:
        """Whether members meet at this op. If not, its semaphore is a plain counter, and a short count is a fault."""
        is_pause = isinstance(op, Wait) and not op.name
        return self.team is not None and (self.team.talks or is_pause)

    @property
    def read_only(self) -> frozenset[Buffer]:
        return frozenset(self.inputs) - frozenset(self.outputs)


PURE = (Constant, Index, Elementwise, Reindex, Reshape, Concatenate, Reduce, Cumulative, Dot, Assembly)
Access: TypeAlias = Load | Store | Atomic
COUNTING = (Signal, Wait)
TEAMWORK = (Attach, Signal, Wait, Arrive, Await, Renew)
WINDOWED = (Load, Store, Atomic, Signal, Wait, Arrive, Await, Renew)
NOTES = (Promise, GridStep, Visit, Fence, Scope, Overlay)  # These do nothing.


def synchronises(op: Op) -> bool:
    """Whether it may be talking to another program."""
    if isinstance(op, Load):
        return op.volatile
    return isinstance(op, TEAMWORK) or (isinstance(op, Atomic) and op.result is not None)
