"""Kernels that take the code around them as functions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from tilax.errors import SpecError, caller_location, function_location
from tilax.fuser._equations import type_of
from tilax.fuser._marks import FUSIBLE, is_marking, marked_call

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(eq=False)
class Fusion(Generic[Arguments, Result]):
    """A function that a fusible must apply. `in_type` is a pair: the types of its arguments, and of its keywords."""

    func: Callable[Arguments, Result]
    in_type: tuple[tuple[Any, ...], dict[str, Any]]
    out_type: Any
    strict_mode: bool = True

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.func(*args, **kwargs)

    @property
    def type(self) -> Any:
        return self.out_type

    @property
    def shape(self) -> Any:
        return jax.tree.map(lambda x: x.shape, self.out_type)

    @property
    def dtype(self) -> Any:
        return jax.tree.map(lambda x: x.dtype, self.out_type)

    @property
    def in_shape(self) -> Any:
        return jax.tree.map(lambda x: x.shape, self.in_type)

    @property
    def in_dtype(self) -> Any:
        return jax.tree.map(lambda x: x.dtype, self.in_type)


@dataclass(frozen=True, eq=False)
class Body:
    """The author's function, with the keywords of one call. Each leaf of `prefix` is a group of its results."""

    function: Callable[..., Any]
    kwargs: dict[str, Any]
    prefix: Any

    def call(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        return self.function(*inputs, self.prefix.unflatten(outputs), **self.kwargs)

    def groups(self, result: Any) -> list[Any]:
        try:
            return list(self.prefix.flatten_up_to(result))
        except ValueError:
            raise SpecError(
                "output_fusion_prefix is not a prefix of the fusible's results.",
                function_location(self.function) or caller_location(),
                cause=f"It is {self.prefix}, and the results are {jax.tree.structure(result)}.",
                fix="Give it the structure of the results down to each group, or True for one group.",
            ) from None

    def unfused(self, *args: Any) -> Any:
        inputs = jax.tree.map(lambda x: Fusion(lambda: x, ((), {}), type_of(jax.typeof(x))), args)
        result = self.call(inputs, [None] * self.prefix.num_leaves)
        self.groups(result)
        return result


def fusible(f: Callable[..., Any] | None = None, *, output_fusion_prefix: Any = True) -> Any:
    """Mark a kernel's wrapper as one that applies the code around it, block by block.

    `f` gets a `Fusion` for each array that it is called with, then the output fusions, in the structure of
    `output_fusion_prefix`. An output fusion is None where there is nothing to apply. Keywords pass through.
    """
    if f is None:
        return functools.partial(fusible, output_fusion_prefix=output_fusion_prefix)
    prefix = jax.tree.structure(output_fusion_prefix)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        body = Body(f, kwargs, prefix)
        return marked_call(FUSIBLE, body, body.unfused, args) if is_marking(FUSIBLE) else body.unfused(*args)

    del call.__wrapped__  # Its signature is not that of `f`.
    return call
