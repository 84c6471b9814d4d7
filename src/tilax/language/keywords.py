"""Parameters that took their name in Pallas after a release of Tilax had given them another."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tilax.errors import ArgumentTypeError

Function = TypeVar("Function", bound=Callable[..., Any])


def formerly(**old_names: str) -> Callable[[Function], Function]:
    """`@formerly(x="tree")` lets callers go on passing the parameter `x` as `tree=`. Spaces separate several names."""
    renamings = [(new, old) for new, names in old_names.items() for old in names.split()]

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            for new, old in renamings:
                if old not in kwargs:
                    continue
                if new in kwargs:
                    summary, cause = f"A call got both {new} and {old}.", f"{old} is an older name of {new}."
                    raise ArgumentTypeError.here(summary, cause=cause, fix=f"Give only {new}.")
                kwargs[new] = kwargs.pop(old)
            return function(*args, **kwargs)

        vars(renaming)["__signature__"] = _widened(inspect.signature(function), old_names)
        return cast(Function, renaming)

    return decorate


def _widened(signature: inspect.Signature, old_names: dict[str, str]) -> inspect.Signature:
    """The signature that the old names bind to as well. A renamed parameter is no longer required by its new one."""
    parameters = [
        x.replace(default=...) if x.name in old_names and x.default is x.empty else x
        for x in signature.parameters.values()
    ]
    return signature.replace(parameters=[*parameters, inspect.Parameter("old_names", inspect.Parameter.VAR_KEYWORD)])
