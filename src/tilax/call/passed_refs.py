"""The Refs and views that are passed to `kernel`.

Each Ref goes in once and whole, however many of its views are passed, and the body makes those views again. So no view
is copied, and a write through one name shows through all others.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from tilax import _jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PassedView:
    """Stands for a Ref or a view among the arguments."""

    whole: Any  # The Ref, in the first of the arguments that share it. None in the others, and if the body captures it.
    indices: list[Any]  # The leaves of `transforms`.
    number: int = field(metadata={"static": True})  # Which of the call's Refs it is a view of.
    transforms: Any = field(metadata={"static": True})


def distinct_refs(leaves: Sequence[Any]) -> list[Any]:
    refs = (_jax.split_view(x)[0] for x in leaves if _jax.is_ref(x))
    return list({id(ref): ref for ref in refs}.values())


def pack_views(leaves: Sequence[Any], captured: Sequence[int] = ()) -> list[Any]:
    """`captured` are positions in `distinct_refs(leaves)`. A Ref that is passed whole and alone stays as it is."""
    numbers = {id(ref): n for n, ref in enumerate(distinct_refs(leaves))}
    viewed = {numbers[id(_jax.split_view(x)[0])] for x in leaves if isinstance(x, _jax.TransformedRef)}
    given, packed = set(captured), []
    for leaf in leaves:
        ref, transforms = _jax.split_view(leaf)
        number = numbers.get(id(ref))
        if number is None or (number not in viewed and number not in captured):
            packed.append(leaf)
            continue
        indices, tree = jax.tree.flatten(transforms)
        packed.append(PassedView(None if number in given else ref, indices, number, tree))
        given.add(number)
    return packed


def unpacking_views(body: Callable[..., None], captured: dict[int, Any]) -> Callable[..., None]:
    """`body`, as a function of what `pack_views` gives."""

    def is_view(x: Any) -> bool:
        return isinstance(x, PassedView)

    @functools.wraps(body)
    def run(*args: Any, **scratch: Any) -> None:
        leaves = jax.tree.leaves(args, is_leaf=is_view)
        refs = captured | {x.number: x.whole for x in leaves if is_view(x) and x.whole is not None}

        def view(passed: PassedView) -> Any:
            transforms = passed.transforms.unflatten([index[...] for index in passed.indices])
            return _jax.TransformedRef(refs[passed.number], tuple(transforms)) if transforms else refs[passed.number]

        return body(*jax.tree.map(lambda x: view(x) if is_view(x) else x, args, is_leaf=is_view), **scratch)

    return run
