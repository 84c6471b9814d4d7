"""What a kernel says about the order of its work. Each operation finishes at once, so only the checker needs these."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Effect, Primitive
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import SpecError
from tilax.language.gpu.teams import place_for


@dataclass(frozen=True)
class NoteEffect(Effect):
    """Keeps a primitive that has no results and changes no Ref."""


_jax.allow_effect(NoteEffect)


def note_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *avals, **params: ([], {NoteEffect()}))
    return primitive


begin_p = note_primitive("tilax_begin_asynchronous")
end_p = note_primitive("tilax_end_asynchronous")  # Its operands are the `blocks`.
fence_p = note_primitive("tilax_fence")
rule_p = note_primitive("tilax_checker_rule")


@contextmanager
def asynchronous(kind: str, blocks: Sequence[Any] = ()) -> Iterator[None]:
    """The accesses to Refs in this `with` block are one asynchronous operation, a `Copy` of that kind in the IR.

    Nothing that is read within it may be used after it. `blocks` are those that take part in a collective fetch.
    """
    place_for("An asynchronous copy or product")
    begin_p.bind()
    yield
    end_p.bind(*blocks, kind=kind)


def fence(kind: str, count: Any = 0) -> None:
    """Order or await the caller's asynchronous work of one kind, but for the latest `count` of it."""
    place_for(kind)
    if not isinstance(count, int | np.integer) or count < 0:
        raise SpecError.here(
            "A wait takes the number of operations that may go on running.",
            cause=f"It was given {count!r}.",
            fix="Pass a static int that is not negative.",
        )
    fence_p.bind(kind=kind, count=operator.index(count))


def checker_rule(condition: ArrayLike, summary: str, cause: str, fix: str) -> None:
    """The checker stops with this report unless all of `condition` holds. Compiled code does not test it."""
    rule_p.bind(jnp.asarray(condition, np.bool_), summary=summary, cause=cause, fix=fix)


def commit_smem() -> None:
    """Order the thread's earlier plain accesses to SMEM before its later copies and products."""
    fence("commit_smem")
