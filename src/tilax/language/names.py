"""What a user's function calls the Refs that it is given, for reports."""

import inspect
from collections.abc import Callable
from typing import Any

import jax


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except ValueError:
        return None


def leaf_names(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """A name for each leaf of `(args, kwargs)`."""
    signature = signature_of(function, follow_wrapped=True)
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "refs")
    names += [f"{rest}[{n}]" for n in range(len(args) - len(names))]
    named = [*zip(names, args, strict=False), *sorted(kwargs.items())]
    return [name + jax.tree_util.keystr(path) for name, arg in named for path, _ in jax.tree.leaves_with_path(arg)]


class Named:
    """A Ref that prints its name, as those of eager mode do."""

    name: str


def name_refs(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call each `Named` leaf of `(args, kwargs)` what `function` calls it."""
    leaves = jax.tree.leaves((args, kwargs))
    if any(isinstance(leaf, Named) for leaf in leaves):
        for leaf, name in zip(leaves, leaf_names(function, args, kwargs), strict=True):
            if isinstance(leaf, Named):
                leaf.name = name
