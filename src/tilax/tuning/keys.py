"""What a result is filed under. Each part reads the same in every process."""

import functools
import inspect
import platform
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from tilax.errors import function_location
from tilax.runtime import host
from tilax.tracing.kernel import function_name
from tilax.tuning.trials import is_array


def describe_function(function: Callable[..., Any]) -> str:
    """By its file, as a module's name depends on whether it runs as a script."""
    loc = function_location(inspect.unwrap(function))
    name = getattr(function, "__qualname__", None) or _describe(function)
    stem = Path(loc.file).stem if loc else ""
    return f"{stem}.{name}" if stem.isidentifier() else name  # A notebook's cells have passing names.


def describe_inputs(arguments: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}{jax.tree_util.keystr(path)}={_describe(leaf)}"
        for name in sorted(arguments)
        for path, leaf in jax.tree.leaves_with_path(arguments[name])
    )


def _describe(leaf: Any) -> str:
    if is_array(leaf):
        return f"{jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)}{list(leaf.shape)}"
    if isinstance(leaf, float):  # It is data, which must not start a search at each new value.
        return f"{jax.dtypes.canonicalize_dtype(float)}[]"
    if isinstance(leaf, functools.partial):
        return f"{_describe(leaf.func)}({describe_inputs({'args': leaf.args, **leaf.keywords})})"
    return function_name(leaf) if callable(leaf) else re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))


def find_device(inputs: Any) -> Any:
    """Where the inputs are committed, or else JAX's default."""
    for leaf in jax.tree.leaves(inputs):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False):
            return min(leaf.devices(), key=lambda device: device.id)
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


@functools.cache
def describe_device(device: Any) -> str:
    if device.platform != "cpu":
        return str(device.device_kind)
    from tilax.backends.cpu.isa import native

    model = platform.processor() or host.architecture()
    with suppress(OSError):
        if found := re.search(r"^model name\s*:(.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            model = " ".join(found[1].split())
    return f"{model}, {native().name}, {host.usable_cpus()} threads"
