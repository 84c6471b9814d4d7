"""What a statement, or an op within one, costs by the way in which it was lowered, and what would change that."""

import math
from collections.abc import Container

from tilax.backends.cpu import statements
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.statements import Choice, Fold, LoopNest, Multiply, Region, ThinMultiply, Transpose
from tilax.ir import Buffer, Op, Value, dtypes, functions, ops, traverse
from tilax.ir.remarks import Cost

_ONE_INSTRUCTION = frozenset("add sub mul max min neg abs floor ceil round_even eq ne lt le".split())  # noqa: SIM905
_VECTORISED_IN_64_BITS = frozenset({"exp", "log", "logistic", "div", "sqrt", "rsqrt"})
_MOVING, _PACKING = ("convert", "bitcast"), ("shl", "or", "xor")
_UNCACHED_BYTES = 1 << 20
_SHORT_RUN_BYTES, _FAR_BYTES = 128, 1024  # Runs this short and this far apart defeat the processor's prefetcher.

_LONG_ROWS = "make the last axis a long one, by a reshape or a transpose outside the kernel"
STAGING_FIX = "write only to outputs and scratch, and keep each block within its array"

SCHEDULING = Cost(
    "overhead",
    "the programs are so short that starting each takes much of its time",
    "give each program more work, with larger blocks",
)
PAGE_FAULTS = Cost(
    "page faults",
    "the system maps and clears the pages of a fresh array, as they are first touched",
    "write over an input, with input_output_aliases and a donated argument",
)
_WAITING = Cost("waiting", "it waits for another core", "share the work more evenly, or start copies earlier")
_DIVISION = Cost(
    "function",
    "integers are divided by a variable, which takes many instructions",
    "divide by a constant, or find the quotient once for each row",
)
_DOT = Cost("dot", "the dot runs from registers, on whole vectors", "only fewer products or a narrower type will help")


def _named(buffer: Buffer) -> str:
    return "a value" if buffer.space == "temporary" else buffer.name


def lane_by_lane(buffer: Buffer, stride: int | None, *, writes: bool) -> Cost:
    """An access whose lanes are not adjacent."""
    how = f"{_named(buffer)} is {'scattered' if writes else 'gathered'} lane by lane, since"
    if not stride:
        fix = "use pl.ds, or index whole rows, so that the last axis stays contiguous"
        return Cost("gather", f"{how} the index is not regular", fix)
    fix = "lay the array out so that the axis that this walks is its last"
    return Cost("gather", f"{how} neighbouring lanes are {abs(stride):,} elements apart", fix)


def of_statement(op: Op, isa: Isa) -> Cost | None:
    """For an op outside any nest. It also holds for those within it that have no cost of their own."""
    match op:
        case LoopNest() if op.shape:
            return _of_nest(op, isa)
        case Multiply() if 2 * op.columns.size <= (lanes := op.format.lanes(isa)):
            fix = "multiply the transposes, so that the longer side is the last axis"
            return _idle(f"the dot has only {op.columns.size} columns", op.columns.size, lanes, fix)
        case Multiply() | ThinMultiply():
            return _DOT
        case Transpose() if (short := min(op.rows.size, op.columns)) < isa.lanes:
            text = f"{_named(op.source.buffer)} is transposed into a copy, since rows of {short} would leave lanes idle"
            return Cost("copy", text, _LONG_ROWS)
        case Transpose():
            fix = "store the array the way round in which it is used"
            return Cost("copy", f"{_named(op.source.buffer)} is transposed into a copy", fix)
        case ops.Wait():
            return _WAITING
        case ops.Assert():
            return _check(op)
        case ops.Atomic():
            return _atomic(op)
    fix = "work on whole rows or blocks, in place of a loop or a grid over elements"
    return Cost("idle lanes", "it runs one element at a time, with the other lanes idle", fix, 1 - 1 / isa.lanes)


def _idle(reason: str, used: int, lanes: int, fix: str) -> Cost:
    return Cost("idle lanes", f"{lanes - used} of {lanes} lanes are idle, since {reason}", fix, 1 - used / lanes)


def _of_nest(nest: LoopNest, isa: Isa) -> Cost | None:
    row = nest.shape[-1]
    if nest.scalar:
        return _idle("each element waits for the one before", 1, isa.lanes, "run along an axis that is not the last")
    if 2 * row <= isa.lanes:
        return _idle(f"the last axis has only {row} elements", row, isa.lanes, _LONG_ROWS)
    if row <= isa.lanes and any(isinstance(op, Fold) and op.axis == len(nest.shape) - 1 for op in nest.ops):
        text = f"each row of {row} is reduced across the lanes of one vector, with more of them idle at each step"
        return Cost("idle lanes", text, "reduce along an axis that is not the last")
    return next(filter(None, (_short_runs(region, nest) for region, _ in statements.accesses(nest))), None)


def _short_runs(region: Region, nest: LoopNest) -> Cost | None:
    buffer, rank = region.buffer, len(nest.shape)
    if buffer.space != "operand" or rank < 2 or buffer.size_bound * buffer.dtype.itemsize < _UNCACHED_BYTES:
        return None
    run, apart = nest.shape[-1] * buffer.dtype.itemsize, abs(region.stride(rank - 2)) * buffer.dtype.itemsize
    if region.stride(rank - 1) != 1 or run > _SHORT_RUN_BYTES or apart < _FAR_BYTES:
        return None
    text = f"it waits for memory, since {buffer.name} is walked in runs of {run} bytes that lie {apart:,} apart"
    return Cost("short runs", text, "make the blocks longer along the last axis")


def _check(op: ops.Assert) -> Cost:
    if op.kind != "bounds":
        return Cost("check", "a check runs here each time", "leave debug checks off once the kernel is right")
    text = "a bounds check runs here each time, since the compiler cannot prove that the index is in range"
    return Cost("check", text, "clamp the index once with jnp.clip, so that its range is known")


def _atomic(op: ops.Atomic) -> Cost:
    fix = "combine the updates within the program first, with a sum or a dot"
    return Cost("atomic", f"atomics update {op.buffer.name} lane by lane", fix)


class NestCosts:
    """The costs of the ops within one nest. Unrolling copies an op, so each is known by its buffer and its line."""

    def __init__(self, nest: LoopNest | ThinMultiply) -> None:
        body = list(statements.walk(nest))[1:]
        self._checking = _only_checking(nest, body)
        self._copies: dict[object, Cost] = {}
        definitions = {value: op for op in body for value in traverse.results(op)}
        for store in (op for op in body if isinstance(op, ops.Store)):
            moves = _moves(store.value, definitions, is_packing=_is_packed(store.buffer))
            if moves is not None and (cost := _copy(store, moves)):
                self._copies |= {self._key(op): cost for op in (store, *moves)}
        stores = [op for op in body if statements.is_effect(op) and not isinstance(op, statements.Prefetch)]
        costs = {self._copies.get(self._key(op)) for op in stores}
        self.whole = costs.pop() if len(costs) == 1 else None  # If the nest is one copy and no more.

    @staticmethod
    def _key(op: Op) -> object:
        return type(op), op.loc, op.buffer if isinstance(op, ops.Access) else None

    def of(self, op: Op, constants: Container[Value]) -> Cost | None:
        match op:
            case ops.Assert():
                return _check(op)
            case ops.Atomic():
                return _atomic(op)
            case ops.Elementwise() if cost := self._checking.get((op.function, op.loc)):
                return cost
            case ops.Elementwise() if cost := _function(op, constants):
                return cost
        return self._copies.get(self._key(op))


def _only_checking(nest: Op, body: list[Op]) -> dict[object, Cost]:
    """The functions, each with its place, whose results no op needs but an assert."""
    needed = {value for block in statements.blocks(nest) for value in block.yields}
    checks: dict[Value, Cost] = {}
    found: dict[object, Cost] = {}
    for op in reversed(body):
        results = traverse.results(op)
        cost = _check(op) if isinstance(op, ops.Assert) else next(filter(None, map(checks.get, results)), None)
        if cost is None or not needed.isdisjoint(results):
            needed.update(traverse.operands(op))
            continue
        checks.update(dict.fromkeys(traverse.operands(op), cost))
        if isinstance(op, ops.Elementwise):
            found[op.function, op.loc] = cost
    return found


def _function(op: ops.Elementwise, constants: Container[Value]) -> Cost | None:
    name, dtype = op.function, op.result.dtype
    if name in _ONE_INSTRUCTION or name in functions.MOVES or dtype == dtypes.BOOL:
        return None
    if dtypes.is_integer(dtype):
        return _DIVISION if name in ("div", "rem") and op.operands[1] not in constants else None
    if dtype == dtypes.FLOAT64 and name not in _VECTORISED_IN_64_BITS:
        return Cost("library", f"{name} of float64 calls the C library lane by lane", "compute it in float32")
    fixes = {
        "div": "multiply by a reciprocal that is computed once",
        "pow": "write a whole power as an int, as in x**3",
    }
    fix = fixes.get(name, "use it on fewer elements, or use a cheaper function")
    return Cost("function", f"{name} takes many times as long as a multiplication", fix)


def _is_packed(buffer: Buffer) -> bool:
    return buffer.space == "temporary" and buffer.name == statements.PACKED


def _moves(value: Value, definitions: dict[Value, Op], *, is_packing: bool) -> list[Op] | None:
    """The ops that give `value`, unless they compute something."""
    match op := definitions.get(value):
        case None | ops.Constant():
            return []
        case ops.Load():
            return [op]
        case Choice():  # As of a concatenation, of which one piece may be computed and the other copied.
            pieces = [_moves(operand, definitions, is_packing=is_packing) or [] for operand in op.operands[1:]]
            return [op, *pieces[0], *pieces[1]] if any(pieces) else None
        case ops.Elementwise() if op.function in _MOVING + _PACKING * is_packing:
            found = [_moves(operand, definitions, is_packing=is_packing) for operand in op.operands]
            return None if None in found else [op, *(move for moves in found for move in moves or ())]
    return [] if is_packing else None


def _copy(store: ops.Store, moves: list[Op]) -> Cost | None:
    target, source = store.buffer, next((op.buffer for op in moves if isinstance(op, ops.Load)), None)
    what = _named(source) if source else "a value"
    if _is_packed(target):
        fix = "use taller blocks of the left operand, so that each copy serves more rows"
        return Cost("copy", f"{what} is copied into the panels that the dot reads", fix)
    if "block" in (target.space, source and source.space):
        return Cost("copy", f"each block of {target.name} is copied through scratch", STAGING_FIX)
    if target.space == "operand":
        return None
    if source is None:
        size = math.prod(store.window.shape) * target.dtype.itemsize
        return Cost("copy", f"{_named(target)} is filled, {size:,} bytes at a time", "make it smaller, or fill it once")
    if source.dtype != target.dtype:
        return Cost("copy", f"{what} is converted into a copy of type {target.dtype}", "keep it in that type")
    if target.space == "temporary":
        fix = "read it where it is used, and store parts to a Ref in place of building a whole new value"
        return Cost("copy", f"{what} is copied to a temporary array", fix)
    fix = "use it where it lies, or copy only the part that is used"
    return Cost("copy", f"{what} is copied to {target.name}", fix)
