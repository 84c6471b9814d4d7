"""Asking XLA to run ordinary JAX code in a given place. The module can be called as its function `compute_on`."""

import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from tilax import _jax
from tilax.errors import ArgumentTypeError, SpecError, caller_location
from tilax.placement import marks, spaces
from tilax.placement.host_regions import guard_host_regions

__all__ = ["compute_on", "compute_on2"]

_ABSENT: Any = object()
_DEVICE = jax.memory.Space.Device
_in_placed_function = jax.make_user_context(default_value=False)


def compute_on(
    f: Any = None,
    *,
    compute_type: str = _ABSENT,
    out_memory_spaces: Any = _ABSENT,
    compiler_options: Mapping[str, Any] | None = None,
) -> Any:
    """Place work on "device", "device_host", "tpu_sparsecore" or "gpu_stream:N". Values do not change.

    `compute_on(compute_type)` is a context manager and a decorator, which marks every op that is traced inside.
    With `out_memory_spaces`, this is `compute_on2`.
    """
    if out_memory_spaces is not _ABSENT and compute_type is not _ABSENT:
        return compute_on2(
            f, compute_type=compute_type, out_memory_spaces=out_memory_spaces, compiler_options=compiler_options
        )
    has_both = f is not None and compute_type is not _ABSENT
    if callable(f) or has_both or out_memory_spaces is not _ABSENT or compiler_options is not None:
        raise ArgumentTypeError(
            "These arguments fit neither form of compute_on.",
            caller_location(),
            cause="The scope form takes only a string. The function form needs compute_type= and out_memory_spaces=.",
            fix='Write compute_on("device_host"), or '
            'compute_on(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device).',
        )
    return _scope(f if compute_type is _ABSENT else compute_type)


def compute_on2(
    f: Callable[..., Any] | None = None,
    *,
    compute_type: str,
    out_memory_spaces: Any,
    compiler_options: Mapping[str, Any] | None = None,
) -> Any:
    """Make `f` one placed call. Without `f`, this is a decorator.

    `out_memory_spaces` is a pytree prefix of the results, of `jax.memory.Space.Device` and `Host`.
    `compiler_options` reach XLA as JSON, in the call's `backend_config`.
    """
    on_ops = marks.attributes(compute_type)
    on_call = _backend_config(compiler_options) or _jax.placed_call_attributes(compute_type)
    _check_spaces(out_memory_spaces)

    def place(f: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(f):
            raise ArgumentTypeError(
                f"compute_on needs a function to place, not {type(f).__name__}.",
                caller_location(),
                cause="With out_memory_spaces, the first argument is the function.",
                fix="Pass the type as compute_type=.",
            )

        def body(*args: Any, **kwargs: Any) -> Any:
            with _in_placed_function(True), set_xla_metadata(**dict.fromkeys(on_call)):
                return f(*args, **kwargs)

        body.__name__ = body.__qualname__ = "compute_on"
        # The call is a marked `jit`, so it has all of its rules: for batching, derivatives, checkpoints and Refs.
        call = jax.jit(body)

        @functools.partial(jax.jit, inline=True)
        def placed(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = jax.tree.map(functools.partial(_enter, on_host=marks.is_on_host(on_ops)), (args, kwargs))
            with set_xla_metadata(**(on_ops | on_call)):
                results = call(*args, **kwargs)
            return _leave(results, out_memory_spaces, compute_type)

        @functools.wraps(f, updated=())
        def checked(*args: Any, **kwargs: Any) -> Any:
            _prepare(on_ops)
            if _in_placed_function.value:
                raise marks.NestingError(
                    "Nesting `compute_on` calls is not allowed.",
                    caller_location(),
                    cause=f"This function is called from one that is already placed on {compute_type!r}.",
                    fix="Call the plain function here: it takes its caller's place.",
                )
            return placed(*args, **kwargs)

        return checked

    return place if f is None else place(f)


@contextmanager
def _scope(compute_type: object) -> Iterator[None]:
    on_ops = marks.attributes(compute_type)
    _prepare(on_ops)
    with set_xla_metadata(**on_ops):
        yield


def _prepare(on_ops: Mapping[str, str]) -> None:
    marks.refuse_nesting(on_ops)
    if marks.is_on_host(on_ops):
        guard_host_regions()


def _backend_config(options: Mapping[str, Any] | None) -> dict[str, str]:
    if options is None:
        return {}
    try:
        return {"backend_config": json.dumps({**options})}
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            "compute_on's compiler_options must be a dict that JSON can hold.",
            caller_location(),
            cause=str(error),
            fix="Use strings as keys, and strings, numbers, booleans, lists and dicts as values.",
        ) from None


def _check_spaces(out_memory_spaces: Any) -> None:
    for space in jax.tree.leaves(out_memory_spaces):
        if not isinstance(space, jax.memory.Space) or space not in spaces.BUFFER_PLACEMENTS:
            raise ArgumentTypeError(
                f"compute_on cannot put a result in {space!r}.",
                caller_location(),
                cause="Each leaf of out_memory_spaces names the memory of the device or of the host.",
                fix="Use jax.memory.Space.Device or jax.memory.Space.Host.",
            )


def _enter(x: Any, on_host: bool) -> Any:
    """JAX refuses arithmetic that mixes spaces, so the body sees all in one. The host reads its own memory in place."""
    if _jax.is_ref(x) or jax.typeof(x).memory_space != jax.memory.Space.Host:
        return x
    return spaces.relocate(x, _DEVICE, tell_xla=not on_host)


def _leave(results: Any, out_memory_spaces: Any, compute_type: str) -> Any:
    try:
        chosen = jax.tree.broadcast(out_memory_spaces, results)
    except ValueError:
        raise SpecError(
            "compute_on's out_memory_spaces is not a pytree prefix of the function's results.",
            caller_location(),
            cause=f"It is {jax.tree.structure(out_memory_spaces)}, and they are {jax.tree.structure(results)}.",
            fix="Give one space for all results, or one for each.",
        ) from None

    def put(x: jax.Array, space: _jax.MemorySpace) -> jax.Array:
        return spaces.relocate(x, space, tell_xla=space != _DEVICE or _jax.annotates_device_results(compute_type))

    return jax.tree.map(put, results, chosen)


class _CallableModule(ModuleType):
    __call__ = staticmethod(compute_on)


sys.modules[__name__].__class__ = _CallableModule
