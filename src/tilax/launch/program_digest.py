"""A digest of a `Program`, under which the disk cache finds its kernel without running the frontend.

Two programs get one digest only if the frontend makes the same of them. So it covers every equation, parameter,
constant and source line, and each value is described by a rule for its kind. A program that holds a value of any other
kind, such as a user's function or object, has no digest.
"""

import dataclasses
import enum
import hashlib
import sys
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from tilax import _jax
from tilax.errors import Location
from tilax.frontend.converter import RULES
from tilax.tracing.jaxprs import called_jaxpr, is_jaxpr
from tilax.tracing.program import Program
from tilax.tracing.symbols import factored

# The cache's key has their versions, so a name says all about a class or a function of theirs.
_KNOWN_PACKAGES = ("builtins", "jax", "jaxlib", "ml_dtypes", "numpy", "tilax")
_TOLD_BY_REPR = {type(None), bool, int, str, bytes, jax.NamedSharding}
_OWN_RULES = dict(RULES)


class _Opaque(Exception):
    """A value that no text could tell from all others."""


def program_digest(program: Program) -> str | None:
    # A user's rule is code, which the key does not cover. Layers above this one add rules for primitives of their own.
    if {key: rule for key, rule in RULES.items() if key in _OWN_RULES or not key[0].startswith("tilax_")} != _OWN_RULES:
        return None
    try:
        return _hash(_Describer().text(program).encode(errors="backslashreplace"))
    except _Opaque:
        return None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class _Describer:
    def __init__(self) -> None:
        self._texts: dict[int, str] = {}  # By `id`.
        self._kept: list[Any] = []  # Their objects, so that no other takes the same `id`.
        self._trees: dict[tuple[Any, str], str] = {}
        self._lines: dict[tuple[int, int], str] = {}

    def text(self, item: Any) -> str:
        kind = type(item)
        if kind in _TOLD_BY_REPR:
            return repr(item)
        if kind is tuple or kind is list:
            return f"{kind.__name__}({','.join(map(self.text, item))})"
        if (text := self._texts.get(id(item))) is None:
            text = self._texts[id(item)] = self._describe(item)
            self._kept.append(item)
        return text

    def _describe(self, item: Any) -> str:
        if isinstance(item, np.dtype) and item.names is None:
            return f"dtype({item})"
        if isinstance(item, jax.tree_util.PyTreeDef):
            return self._tree(item)
        if is_jaxpr(item):
            return self._jaxpr(item)
        if callable(item) and hasattr(item, "__qualname__"):
            return _name(item)
        return self.text(type(item)) + self.text(self._parts(item))

    def _parts(self, item: Any) -> tuple[Any, ...]:
        """All that there is to `item`, beside its class."""
        match item:
            case enum.Enum():
                return item.name, item.value
            case tuple():
                return tuple(item)
            case dict():
                return tuple(item.items())
            case frozenset():
                return tuple(sorted(map(self.text, item)))
            case Location():
                return repr(item), item.excerpt()  # Reports quote the source.
            case jax.ref.AbstractRef():
                return item.inner_aval, item.memory_space
            case jax.core.ShapedArray():
                return item.shape, item.dtype, item.weak_type, item.memory_space
            case _jax.KeyType():
                return (_jax.key_impl(item),)
            case jax.core.Tracer():
                raise _Opaque
            case jax.Array() if _jax.is_key(item):
                return item.dtype, jax.random.key_data(item)
        if jax.export.is_symbolic_dim(item):
            return str(item), str(factored(item))
        if isinstance(item, int | float | complex) or hasattr(item, "__array__"):
            array = np.asarray(item)
            if array.dtype.hasobject:
                raise _Opaque
            return array.dtype, array.shape, _hash(array.tobytes())
        compares_by_value = type(item).__eq__ is not object.__eq__
        if dataclasses.is_dataclass(item) and (compares_by_value or isinstance(item, Program)):
            return tuple(getattr(item, field.name) for field in dataclasses.fields(item))
        raise _Opaque

    def _tree(self, tree: Any) -> str:
        """Each access to a Ref has a tree of its own, and most are alike. Alone, `==` would take 1 for 1.0."""
        key = tree, repr(tree)
        if key not in self._trees:
            self._trees[key] = "tree" + self.text((tree.node_data(), tree.children()))
        return self._trees[key]

    def _jaxpr(self, closed: Any) -> str:
        jaxpr, constants = _jax.open_jaxpr(closed)
        names: dict[Any, str] = {}

        def define(variables: list[Any]) -> str:
            for var in variables:
                names[var] = f"%{len(names)}"
            return ",".join([self.text(var.aval) for var in variables])

        def use(atoms: list[Any]) -> str:
            return ",".join([self._literal(x) if isinstance(x, Literal) else names[x] for x in atoms])

        lines = [self.text(tuple(constants)), define(jaxpr.constvars), define(jaxpr.invars)]
        for eqn in jaxpr.eqns:
            lines += self._operation(eqn), use(eqn.invars), define(eqn.outvars), self._source(eqn)
        lines.append(use(jaxpr.outvars))
        return "jaxpr" + _hash("\n".join(lines).encode(errors="backslashreplace"))

    def _literal(self, literal: Any) -> str:
        """Most are scalars, which are too many for the general rule."""
        aval, value = literal.aval, literal.val
        if aval.shape or _jax.is_key(aval) or (scalar := np.asarray(value)).dtype.hasobject:
            return self.text((aval, value))
        return f"{self.text(aval)}={self.text(scalar.dtype)}{scalar.tobytes().hex()}"

    def _operation(self, eqn: _jax.Eqn) -> str:
        """The frontend finds a rule by the primitive's name, and inlines a call whatever its derivative rules are."""
        called = called_jaxpr(eqn)
        params = _jax.plain_parameters(eqn) if called is None else {"name": eqn.params.get("name"), "jaxpr": called}
        texts = [f"{name}={self.text(value)}" for name, value in params.items()]
        return f"{eqn.primitive.name!r} {bool(eqn.effects)} {_jax.random_stream_of(eqn)} {','.join(texts)}"

    def _source(self, eqn: _jax.Eqn) -> str:
        texts = []
        for code, offset in _jax.user_frames(eqn):
            if (text := self._lines.get((id(code), offset))) is None:
                text = self._lines[id(code), offset] = self.text(_jax.locate((code, offset)))
            texts.append(text)
        return ",".join(texts)


def _name(item: Any) -> str:
    """The name of a class or a function that is defined at the top of a known package's module."""
    module = str(getattr(item, "__module__", None))
    is_global = getattr(sys.modules.get(module), item.__qualname__, None) is item
    if module.partition(".")[0] not in _KNOWN_PACKAGES or not (is_global or item is type(None)):
        raise _Opaque
    return f"{module}.{item.__qualname__}"
