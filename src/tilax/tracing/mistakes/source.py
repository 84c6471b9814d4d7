"""From an instruction of the user's code to its syntax tree, and to what the names there hold."""

import ast
import dis
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from tilax import _jax
from tilax.errors import Frame
from tilax.language.views import Choice, select_ref

_VIEW_METHODS = ("reshape", "transpose", "bitcast")
_LONGEST_QUOTE = 60


def is_ref(x: Any) -> bool:
    """Whether it is a Ref or any view of one."""
    return _jax.is_ref(x) or isinstance(x, Choice)


def operation_at(frame: Frame) -> str:
    """The name of the instruction. An offset may point into the caches that follow it."""
    code, offset = frame
    return [x.opname for x in dis.get_instructions(code) if x.offset <= max(offset, 0)][-1]


def nodes_at(frame: Frame) -> tuple[ast.AST, ...]:
    """The smallest node that spans the instruction, then each node around it. Empty if there is no source."""
    code, offset = frame
    line, last_line, start, end = list(code.co_positions())[max(offset, 0) // 2]
    if line is None or last_line is None or start is None or end is None:
        return ()
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return ()

    def spans(node: Any) -> bool:
        if not isinstance(node, ast.expr | ast.stmt):
            return False
        return (node.lineno, node.col_offset) <= (line, start) and (last_line, end) <= (
            node.end_lineno or 0,
            node.end_col_offset or 0,
        )

    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    path = [node for node in ast.walk(tree) if spans(node)][-1:]  # The walk is breadth first.
    while path and path[-1] in parents:
        path.append(parents[path[-1]])
    return tuple(path)


def quoted(node: ast.AST | None, default: str) -> str:
    """The source of an expression, if it is short enough to stand in a sentence."""
    text = ast.unparse(node) if isinstance(node, ast.expr) else ""
    return text if 0 < len(text) <= _LONGEST_QUOTE else default


def last_name(node: ast.AST | None) -> str:
    """`when`, for `when`, `pl.when` and `pl.when(c)`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def items(node: ast.AST) -> Iterator[ast.AST]:
    """The expression, or those in it if it is a list, a tuple or a slice."""
    if isinstance(node, ast.List | ast.Tuple | ast.Slice):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                yield from items(child)
    else:
        yield node


def value_of(node: ast.AST | None, names: Mapping[str, Any]) -> Any:
    """What an expression holds, or None if only running it would tell. A view gives the Ref that it is made from."""
    match node:
        case ast.Name():
            return names.get(node.id)
        case ast.Constant():
            return node.value
        case ast.Subscript(value=ast.Attribute(attr="at", value=base)) | ast.Attribute(attr="T", value=base):
            return owner if is_ref(owner := value_of(base, names)) else None
        case ast.Call(func=ast.Attribute(attr=method, value=base)) if method in _VIEW_METHODS:
            return owner if is_ref(owner := value_of(base, names)) else None
        case ast.Call(args=[_, first, *_]) if value_of(node.func, names) is select_ref:
            return value_of(first, names)
        case ast.Attribute():
            return _attribute(value_of(node.value, names), node.attr)
        case ast.Subscript():
            return _item(value_of(node.value, names), value_of(node.slice, names))
    return None


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, ModuleType):
        return vars(owner).get(name)
    if isinstance(owner, tuple) and name in (fields := getattr(owner, "_fields", ())):
        return owner[fields.index(name)]
    return None if owner is None else inspect.getattr_static(owner, name, None)


def _item(owner: Any, key: Any) -> Any:
    if type(owner) is dict and isinstance(key, int | str):
        return owner.get(key)
    if isinstance(owner, list | tuple) and isinstance(key, int) and 0 <= key < len(owner):
        return owner[key]
    return None
