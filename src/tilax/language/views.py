"""Primitives on views, and the views that JAX's own Refs lack: padding, mirroring, and a choice between Refs."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from tilax import _jax
from tilax.compat.patches import supply_ref_method
from tilax.errors import ArgumentTypeError, SpecError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pad:
    """A transform, as JAX's Refs know them. It extends each axis at its high end."""

    shape: tuple[int, ...] = field(metadata={"static": True})

    def transform_type(self, aval: _jax.Aval) -> _jax.Aval:
        if isinstance(aval, jax.ref.AbstractRef):
            return aval.update(inner_aval=self.transform_type(aval.inner_aval))
        return jax.core.ShapedArray(self.shape, aval.dtype)

    def pretty_print(self, context: Any) -> Any:
        return _jax.pretty_text(f"{{pad{self.shape}}}")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Relabel:
    """A transform that changes nothing but the name of the memory space."""

    space: Hashable = field(metadata={"static": True})

    def transform_type(self, aval: _jax.Aval) -> _jax.Aval:
        return aval.update(memory_space=self.space) if isinstance(aval, jax.ref.AbstractRef) else aval

    def pretty_print(self, context: Any) -> Any:
        return _jax.pretty_text(f"{{{self.space}}}")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mirror:
    """A transform that sends reads to `buffer`, a Ref of the same shape, and writes to both."""

    buffer: Any

    def transform_type(self, aval: _jax.Aval) -> _jax.Aval:
        return aval

    def pretty_print(self, context: Any) -> Any:
        return _jax.pretty_text("{mirror}")


def with_transform(view: Any, transform: Any) -> Any:
    ref, transforms = _jax.split_view(view)
    return _jax.TransformedRef(ref, (*transforms, transform))


supply_ref_method("memory_space_cast", lambda ref, memory_space: with_transform(ref, Relabel(memory_space)))


@dataclass(frozen=True, eq=False)
class Choice:
    """`refs[index]`, for a traced index. Each use of it is a branch for each Ref."""

    index: Any
    refs: tuple[Any, ...]

    shape = property(lambda self: self.refs[0].shape)
    dtype = property(lambda self: self.refs[0].dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: self.refs[0].size)
    T = property(lambda self: self.map(lambda ref: ref.T))
    at = property(lambda self: _ChoiceIndexer(self))

    def map(self, view: Callable[[Any], Any]) -> "Choice":
        return Choice(self.index, tuple(map(view, self.refs)))

    def reshape(self, *shape: Any) -> "Choice":
        return self.map(lambda ref: ref.reshape(*shape))

    def transpose(self, permutation: Sequence[int]) -> "Choice":
        return self.map(lambda ref: ref.transpose(permutation))

    def bitcast(self, dtype: Any) -> "Choice":
        return self.map(lambda ref: ref.bitcast(dtype))

    def memory_space_cast(self, memory_space: Hashable) -> "Choice":
        return self.map(lambda ref: ref.memory_space_cast(memory_space))

    def __getitem__(self, index: Any) -> Any:
        return with_chosen(lambda ref: ref[index], self)

    def __setitem__(self, index: Any, value: Any) -> None:
        with_chosen(lambda ref: operator.setitem(ref, index, value), self)


@dataclass(frozen=True, eq=False)
class _ChoiceIndexer:
    choice: Choice

    def __getitem__(self, index: Any) -> Choice:
        return self.choice.map(lambda ref: ref.at[index])


def with_chosen(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with each `Choice` among `args` replaced by the Ref that it selects."""
    for n, arg in enumerate(args):
        if isinstance(arg, Choice):
            branches = [functools.partial(with_chosen, function, *args[:n], ref, *args[n + 1 :]) for ref in arg.refs]
            return lax.switch(arg.index, branches)
    return function(*args)


def view_primitive(name: str, *, reads: Sequence[int] = (), writes: Sequence[int] = ()) -> Primitive:
    """A primitive for `bind_views`. `reads` and `writes` are positions among its views."""
    effects = {*map(_jax.ReadEffect, reads), *map(_jax.WriteEffect, writes)}
    primitive = Primitive(name)
    primitive.multiple_results = True

    @primitive.def_effectful_abstract_eval
    def _(*avals: Any, results: Sequence[_jax.Aval] = (), remote: Any = None, **params: Any) -> Any:
        return list(results), effects | ({remote} if remote else set())

    return primitive


def bind_views(primitive: Primitive, views: Sequence[Any], values: Any = None, **params: Any) -> list[jax.Array]:
    """The operands are the leaves of `tree`: the Ref under each view, the transforms of each, then `values`."""

    def bind(*chosen: Any) -> list[jax.Array]:
        pairs = list(map(_jax.split_view, chosen))
        leaves, tree = jax.tree.flatten(([ref for ref, _ in pairs], [steps for _, steps in pairs], values))
        return primitive.bind(*leaves, tree=tree, **params)

    return with_chosen(bind, *views)


def require_ref(function: str, ref: Any) -> None:
    if not (_jax.is_ref(ref) or isinstance(ref, Choice)):
        raise ArgumentTypeError.here(
            f"{function} takes Refs.",
            cause=f"It was given a value of type {type(ref).__name__}.",
            fix="Select part of a Ref with ref.at[idx]; ref[idx] reads it.",
        )


def memory_space_of(view: Any) -> Hashable:
    if isinstance(view, Choice):
        return memory_space_of(view.refs[0])
    aval: _jax.Aval = view.type if isinstance(view, _jax.TransformedRef) else jax.typeof(view)
    return aval.memory_space


def may_match(a: Any, b: Any) -> bool:
    """Whether two views have one dtype and, as far as it is static, one shape."""
    sizes = zip(a.shape, b.shape, strict=False)
    is_alike = all(isinstance(m, jax.Array) or isinstance(n, jax.Array) or m == n for m, n in sizes)
    return is_alike and len(a.shape) == len(b.shape) and a.dtype == b.dtype


def describe(view: Any) -> str:
    return f"{view.dtype}[{', '.join('?' if isinstance(n, jax.Array) else str(n) for n in view.shape)}]"


def select_ref(idx: Any, *refs: Any) -> Any:
    """`refs[idx]`, for an integer scalar that may be traced. It is clamped, as in `lax.switch`."""
    for ref in refs:
        require_ref("select_ref", ref)
    if len(refs) < 2 or not all(may_match(refs[0], ref) for ref in refs):
        raise (SpecError if len(refs) < 2 else ArgumentTypeError).here(
            "select_ref chooses among two or more Refs of one type.",
            cause=f"It was given {', '.join(map(describe, refs)) or 'none'}.",
            fix="Give the Refs one shape with .at, and one dtype with .bitcast.",
        )
    return Choice(idx, refs)


def pad_ref(ref: Any, shape: Sequence[int]) -> Any:
    """A view that extends each axis at its high end. The added lanes read as zero, and writes to them are lost."""
    require_ref("pad_ref", ref)
    if isinstance(ref, Choice):
        return ref.map(lambda each: pad_ref(each, shape))
    shape = tuple(map(operator.index, shape))
    sizes = zip(ref.shape, shape, strict=False)
    if len(shape) != len(ref.shape) or any(not isinstance(old, jax.Array) and new < old for old, new in sizes):
        raise SpecError.here(
            f"A Ref of type {describe(ref)} cannot be padded to shape {shape}.",
            cause="Padding keeps the rank, and shrinks no axis.",
            fix="Give each axis at least its present size.",
        )
    return with_transform(ref, Pad(shape))


def mirror_ref(ref: Any, buffer: Any) -> Any:
    """`buffer`, with each write passed on to `ref`."""
    if isinstance(ref, Choice):
        return ref.map(lambda each: mirror_ref(each, buffer))
    return with_transform(ref, Mirror(buffer))
