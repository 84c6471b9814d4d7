"""Reading and rebuilding ops of any kind."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tilax.ir.affine import Affine, Window
from tilax.ir.ops import Allocate, Attach, Block, Copy, For, Fork, HostCall, If, Op, Team, While
from tilax.ir.values import Buffer, Value

AnyOp = TypeVar("AnyOp", bound=Op)
_WITH_BODY = (For, While, Copy, Team)
_NESTING = frozenset({If, Fork, *_WITH_BODY})
_SEVERAL_RESULTS = frozenset({For, While, If, HostCall})


def fields(op: Op) -> dict[str, Any]:
    """Its results, operands, attributes and blocks by name, but not its location."""
    names: tuple[str, ...] = op.__match_args__
    return {name: getattr(op, name) for name in names}


def _operand_fields(op: Op) -> tuple[str, ...]:
    names: tuple[str, ...] = op.__match_args__  # The positional fields, which leaves out `loc`.
    return names[1:] if names[0] in ("result", "results") else names


def results(op: Op) -> tuple[Value, ...]:
    if type(op) in _SEVERAL_RESULTS:
        return op.results  # type: ignore[attr-defined]
    result = getattr(op, "result", None)
    return () if result is None else (result,)


def operands(op: Op) -> list[Value]:
    """The values that `op` itself uses, with repeats. Uses inside its blocks are not included."""
    return list(op.known_operands or _find_operands(op))


def _find_operands(op: Op) -> tuple[Value, ...]:
    if (known := op.known_operands) is None:
        found: list[Value] = []
        _collect([getattr(op, name) for name in _operand_fields(op)], found)
        object.__setattr__(op, "known_operands", known := tuple(found))
    return known


def _collect(items: Iterable[Any], found: list[Value]) -> None:
    for item in items:
        kind = type(item)
        if kind is Value:
            found.append(item)
        elif kind is Affine:
            found += item.values
        elif kind is Window:
            _collect((*item.index, *item.guards, item.mask), found)
        elif isinstance(item, tuple):
            _collect(item, found)


def deciding(op: For | While | If) -> tuple[Value, ...]:
    """The operands that decide whether a block of `op` runs: its bounds, or its condition."""
    return op.lower.values + op.upper.values if isinstance(op, For) else (op.condition,)


def map_operands(op: AnyOp, change: Callable[[Value], Value]) -> AnyOp:
    """Replace the values that `op` itself uses."""
    old = op.known_operands or _find_operands(op)
    if tuple(map(change, old)) == old:
        return op
    return replace(op, **{name: _mapped(getattr(op, name), change) for name in _operand_fields(op)})


def rename(op: AnyOp, values: Mapping[Value, Value]) -> AnyOp:
    """`map_operands` by a table, in which a value that stays need not be."""
    old = op.known_operands or _find_operands(op)
    return op if tuple(map(values.get, old, old)) == old else map_operands(op, lambda x: values.get(x, x))


def _mapped(item: Any, change: Callable[[Value], Value]) -> Any:
    if isinstance(item, Value):
        return change(item)
    if isinstance(item, Affine):
        return item.substitute(lambda atom: change(atom) if isinstance(atom, Value) else atom)
    if isinstance(item, Window):
        return Window(item.shape, *_mapped((item.index, item.guards, item.mask), change))
    if isinstance(item, tuple):
        return tuple([_mapped(part, change) for part in item])
    return item


def with_results(op: AnyOp, new: tuple[Value, ...]) -> AnyOp:
    changes: dict[str, Any] = {"results": new} if type(op) in _SEVERAL_RESULTS else {"result": new[0]} if new else {}
    return replace(op, **changes)


def within(access: Any, buffer: Buffer, position: Affine | None) -> Op:
    """The same access to another buffer. With a `position`, that has one more leading axis."""
    index = access.window.index if position is None else (position, *access.window.index)
    moved: Op = replace(access, buffer=buffer, window=replace(access.window, index=index))
    return moved


def blocks(op: Op) -> tuple[Block, ...]:
    if type(op) not in _NESTING:
        return ()
    if isinstance(op, Fork):
        return op.members
    return (op.then, op.otherwise) if isinstance(op, If) else (op.body,)  # type: ignore[attr-defined]


def map_blocks(op: Op, change: Callable[[Block], Block]) -> Op:
    """The op itself comes back if each of its blocks does."""
    if isinstance(op, If):
        then, otherwise = change(op.then), change(op.otherwise)
        return op if then is op.then and otherwise is op.otherwise else replace(op, then=then, otherwise=otherwise)
    if isinstance(op, _WITH_BODY) and (body := change(op.body)) is not op.body:
        return replace(op, body=body)
    if isinstance(op, Fork) and (members := tuple(map(change, op.members))) != op.members:
        return replace(op, members=members)
    return op


def walk(root: Block | Op) -> Iterator[Op]:
    """Every op at any depth, in program order. An op comes before those in its blocks."""
    if isinstance(root, Block):
        return iter(_flattened(root))
    return itertools.chain([root], *map(_flattened, blocks(root)))


def count_ops(root: Block | Op) -> int:
    return len(list(walk(root)))


def _flattened(block: Block) -> list[Op]:
    if (found := block.known_ops) is None:
        found = []
        for op in block.ops:
            found.append(op)
            if type(op) in _NESTING:
                found += itertools.chain(*map(_flattened, blocks(op)))
        object.__setattr__(block, "known_ops", found)
    return found


def free_values(root: Block | Op) -> list[Value]:
    """The values that `root` uses and does not define, in order of first use."""
    used: list[Value] = []
    defined: set[Value] = set(root.params) if isinstance(root, Block) else set()
    for op in walk(root):
        used += op.known_operands or _find_operands(op)
        defined.update(results(op))
        for block in blocks(op):
            used += block.yields
            defined.update(block.params)
    if isinstance(root, Block):
        used += root.yields
    return [value for value in dict.fromkeys(used) if value not in defined]


def definitions(root: Block | Op) -> dict[Value, Op]:
    """The op that defines each result. Parameters of blocks have none."""
    return {value: op for op in walk(root) for value in results(op)}


def scratch(root: Block | Op) -> set[Buffer]:
    """The buffers that `root` allocates."""
    return {op.buffer for op in walk(root) if isinstance(op, Allocate)}


def substitute(block: Block, values: Mapping[Value, Value]) -> Block:
    """Replace uses of values, at any depth."""
    if not values:
        return block
    ops = tuple(map_blocks(rename(op, values), lambda inner: substitute(inner, values)) for op in block.ops)
    yields = tuple(values.get(x, x) for x in block.yields)
    return block if ops == block.ops and yields == block.yields else Block(block.params, ops, yields)


def clone(block: Block, values: Mapping[Value, Value] | None = None) -> Block:
    """A copy that defines fresh values and scratch. `values` replaces free values, and binds and removes params."""
    renamed = dict(values or {})
    scratch: dict[Buffer, Buffer] = {}

    def fresh(old: tuple[Value, ...]) -> tuple[Value, ...]:
        new = tuple(Value(value.shape, value.dtype) for value in old)
        renamed.update(zip(old, new, strict=True))
        return new

    def copy_op(op: Any) -> Op:
        if isinstance(op, (Allocate, Attach)):
            scratch[op.buffer] = replace(op.buffer)
        if isinstance(op, Attach) and op.source in scratch:
            op = replace(op, source=scratch[op.source])
        if getattr(op, "buffer", None) in scratch:
            op = replace(op, buffer=scratch[op.buffer])
        op = map_blocks(rename(op, renamed), copy_block)
        return with_results(op, fresh(results(op)))

    def copy_block(old: Block) -> Block:
        params = fresh(tuple(param for param in old.params if param not in renamed))
        return Block(params, tuple(map(copy_op, old.ops)), tuple(renamed.get(x, x) for x in old.yields))

    return copy_block(block)
