"""Loop rerolling: members that do the same work at evenly spaced places become one declared loop.

    fork
    thread 0: store @out[l0], ...             =>      declared for %t in 0 .. 2
    thread 1: store @out[l0 + 64], ...                  store @out[l0 + 64*%t], ...

Sound if the members match op for op but for integers that step evenly, none waits or writes scratch that it does not
allocate, and no two conflict. Each is then a program of its own, unless `join_tiles` makes one of them all.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilax.analysis.effects import effects
from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Lane, Op, Order, Value, Window, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, rewrite
from tilax.passes.threads.members import conflicts, seats

_DEEPEST = 100  # The longest chain of scalars that is compared.


class _Unlike(Exception):
    pass


def reroll_members(kernel: Kernel) -> Kernel:
    @functools.cache
    def facts() -> Facts:
        found = Facts(trust_asserts=False)
        found.learn_all(kernel.body)
        return found

    def rule(b: Builder, fork: Op) -> Replacement:
        if not isinstance(fork, ops.Fork) or len(members := [x for x in fork.members if x.ops]) < 2:
            return None
        done = effects([fork])
        if done.synchronises or not done.writes <= {*kernel.outputs, *traverse.scratch(fork)}:
            return None
        if conflicts(seats(fork), facts()):
            return None
        counter = Value((), dtypes.INDEX)
        try:
            body = _Matcher(facts(), counter).match(members)
        except _Unlike:
            return None
        remark("done", f"{len(members)} {fork.level}s do the same work, and share its code.", fork.loc)
        bounds = Affine(), Affine.of(len(members))
        return ops.For((), *bounds, (), replace(body, params=(counter,)), Order.DECLARED, loc=fork.loc)

    return rewrite(kernel, rule)


def _is_scalar_arithmetic(op: Op | None) -> bool:
    return isinstance(op, ops.Constant | ops.Index | ops.Elementwise) and not op.result.shape


class _Matcher(Builder):
    """Anti-unification. Scalars fold differently in each member, so they are matched by value where they are used."""

    def __init__(self, facts: Facts, counter: Value) -> None:
        super().__init__()
        self._facts, self._counter, self._depth = facts, counter, 0
        self._common: dict[tuple[Any, ...], Any] = {}  # What stands for one value or buffer of each member.

    def match(self, items: Sequence[Any]) -> Any:
        """The one thing that is `items[t]` when the counter is `t`."""
        first = items[0]
        if any(type(x) is not type(first) for x in items):
            raise _Unlike
        if isinstance(first, Value):
            return self._value(tuple(items))
        if isinstance(first, Affine):
            return self._expression([self._facts.expand(x) if x.is_scalar else x for x in items])
        if isinstance(first, Block):
            return self._block(items)
        if isinstance(first, Window):
            return Window(*(self.match([getattr(x, f.name) for x in items]) for f in dataclasses.fields(Window)))
        if isinstance(first, tuple):
            return tuple(map(self.match, _columns(items)))
        if isinstance(first, Buffer) and tuple(items) in self._common:
            return self._common[tuple(items)]
        if any(repr(x) != repr(first) if isinstance(first, float) else x != first for x in items):
            raise _Unlike
        return first

    def _fresh(self, groups: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
        for values in _columns(groups):
            self._common[values] = Value(*self.match([(x.shape, x.dtype) for x in values]))
        return tuple(self._common[values] for values in _columns(groups))

    def _block(self, blocks: Sequence[Block]) -> Block:
        def body(*_: Value) -> tuple[Value, ...]:
            for group in _columns([[op for op in x.ops if not _is_scalar_arithmetic(op)] for x in blocks]):
                self.emit(self._op(group))
            yields: tuple[Value, ...] = self.match([x.yields for x in blocks])
            return yields

        outer = dict(self._common)
        block = self.block(self._fresh([x.params for x in blocks]), body)
        self._common = outer
        return block

    def _op(self, group: Sequence[Any]) -> Op:
        first = group[0]
        if any(type(op) is not type(first) for op in group):
            raise _Unlike
        if isinstance(first, ops.Allocate):
            self.match([(op.buffer.shape, op.buffer.dtype, op.zeroed) for op in group])
            self._common[tuple(op.buffer for op in group)] = first.buffer
            return first
        names = [name for name in traverse.fields(first) if name not in ("result", "results")]
        with self.at(first.loc):
            changed = replace(first, **{name: self.match([getattr(op, name) for op in group]) for name in names})
        return traverse.with_results(changed, self._fresh(list(map(traverse.results, group))))

    def _value(self, values: tuple[Value, ...]) -> Value:
        if values not in self._common:
            self._depth += 1
            if self._depth > _DEEPEST:
                raise _Unlike
            self._common[values] = self._scalar(values)
            self._depth -= 1
        found: Value = self._common[values]
        return found

    def _scalar(self, values: tuple[Value, ...]) -> Value:
        if len(set(values)) == 1:
            return values[0]
        shape, dtype = self.match([(x.shape, x.dtype) for x in values])
        forms, definitions = list(map(self._facts.form, values)), list(map(self._facts.definitions.get, values))
        if not shape and forms != list(map(Affine.of, values)):
            return self.index(self._expression(forms), (), dtype)
        if not all(map(_is_scalar_arithmetic, definitions)):
            raise _Unlike
        self.emit(op := self._op(definitions))
        return traverse.results(op)[0]

    def _expression(self, expressions: Sequence[Affine]) -> Affine:
        first, step = expressions[0].constant, expressions[1].constant - expressions[0].constant
        if any(x.constant != first + step * t for t, x in enumerate(expressions)):
            raise _Unlike
        found = Affine.of(self._counter) * step + first
        for terms in _columns([x.terms for x in expressions]):
            atoms, factors = zip(*terms, strict=True)
            atom = self.match(atoms)
            found += Affine.of(atom if isinstance(atom, Value) else Lane(*atom)) * self.match(factors)
        return found


def _columns(rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    if len(set(map(len, rows))) > 1:
        raise _Unlike
    return list(zip(*rows, strict=True))
