"""The functions of JAX that Tilax wraps, where JAX offers no hook. `_jax.py` says where the private ones are."""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import jax
from jaxlib import xla_client

from tilax import _jax
from tilax_hook.imports import after_import

_MOST_TRACES = 4  # JAX traces some code several times, as when a loop's carry changes its weak type.
_counting = threading.local()
_noting = threading.local()
_slicing = threading.local()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` is `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def answer_users(
    kind: type, names: Container[str], answer: Callable[[Any, str], Any], is_user: Callable[[FrameType], bool]
) -> None:
    """When the user's code reads one of `names` from an instance, it gets `answer(instance, name)`, unless None."""
    original: Any = kind.__getattribute__

    def read(instance: Any, name: str) -> Any:
        if name in names and is_user(sys._getframe(1)) and (found := answer(instance, name)) is not None:
            return found
        return original(instance, name)

    kind.__getattribute__ = read  # type: ignore[assignment]


def edit_on_import(name: str, edit: Callable[[ModuleType], None]) -> None:
    """Let `edit` change a module as soon as it has loaded, which it may have already."""
    if name in sys.modules:
        edit(sys.modules[name])
    else:
        after_import((name,), lambda: edit(sys.modules[name]))


def supply_ref_method(name: str, method: Callable[..., Any]) -> None:
    """Give Refs and their views a method of later versions of JAX, if this one lacks it."""
    if not hasattr(_jax.TransformedRef, name):
        setattr(_jax.TransformedRef, name, method)
        setattr(jax.ref.AbstractRef, name, _jax.aval_method(method))


@contextmanager
def limiting_length(limit: int, error: Callable[[], Exception]) -> Iterator[None]:
    """Raise `error()` as soon as what this block traces has over `limit` operations. A literal counts as one too."""
    lengths: dict[int, int] = {}
    total = 0

    def count(frame: Any, eqn: Any) -> None:
        nonlocal total
        added = 1 + _jax.count_literals(eqn)
        earlier = 0 if _jax.has_one_equation(frame) else lengths.get(id(frame), 0)
        lengths[id(frame)] = earlier + added
        total += added
        if earlier + added > limit or total > _MOST_TRACES * limit:
            raise error()

    _watch_equations()
    outer, _counting.count = getattr(_counting, "count", None), count
    try:
        yield
    finally:
        _counting.count = outer


@contextmanager
def noting_variables() -> Iterator[list[Any]]:
    """Collect the result of each operation that this block traces, even in a jaxpr that is then thrown away."""
    _watch_equations()
    made: list[Any] = []
    outer, _noting.made = getattr(_noting, "made", None), made
    try:
        yield made
    finally:
        _noting.made = outer


@functools.cache
def _watch_equations() -> None:
    def add_and_count(add: Callable[..., None], frame: Any, eqn: Any) -> None:
        add(frame, eqn)
        if count := getattr(_counting, "count", None):
            count(frame, eqn)
        if (made := getattr(_noting, "made", None)) is not None:
            made.extend(eqn.outvars)

    wrap(*_jax.ADD_EQUATION, add_and_count)


@contextmanager
def allowing_overruns() -> Iterator[None]:
    """In this block, JAX's Refs take a static index or slice that leaves its axis, as they take a traced one."""
    _watch_indexers()
    outer, _slicing.may_overrun = getattr(_slicing, "may_overrun", False), True
    try:
        yield
    finally:
        _slicing.may_overrun = outer


@functools.cache
def _watch_indexers() -> None:
    def validate_on_long_axes(validate: Callable[..., None], indexer: Any) -> None:
        if getattr(_slicing, "may_overrun", False):
            indexer = copy.copy(indexer)
            object.__setattr__(indexer, "shape", (sys.maxsize,) * len(indexer.shape))
        validate(indexer)

    wrap(_jax.NDIndexer, "__post_init__", validate_on_long_axes)


def edit_lowered_modules(edit: Callable[[Any, Sequence[str]], None]) -> None:
    """Let `edit(module, platforms)` change each module that JAX lowers, before it is compiled or exported."""

    def lower_and_edit(lower: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = lower(*args, **kwargs)
        with result.module.context:
            edit(result.module, kwargs["platforms"])
        return result

    wrap(*_jax.LOWER_TO_MODULE, lower_and_edit)


def before_loading(mark: bytes, prepare: Callable[[], None]) -> None:
    """Call `prepare` before JAX lowers an export, or loads a serialised executable, that may hold the text `mark`."""

    def read_export(read: Callable[..., Any], exported: Any, *args: Any, **kwargs: Any) -> Any:
        if mark in exported.mlir_module_serialized:
            prepare()
        return read(exported, *args, **kwargs)

    def load_executable(load: Callable[..., Any], client: Any, serialized: bytes, *args: Any, **kwargs: Any) -> Any:
        if client.platform != "cpu" or mark in serialized:  # A GPU's may be compressed.
            prepare()
        return load(client, serialized, *args, **kwargs)

    wrap(jax.export.Exported, "mlir_module", read_export)
    wrap(xla_client.Client, "deserialize_executable", load_executable)
