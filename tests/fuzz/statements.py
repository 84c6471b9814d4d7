"""Draws the lines of a kernel that touch memory or direct control."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fuzz.values import COMPUTED_AS, EXACT_UP_TO, SMALL, Counter, Tile, Values, is_float, listed
from hypothesis import strategies as st

_MOST_REPEATS = 64  # How often one line may run in all.
_BITCASTS = {"i32": ["u32", "i16", "u8"], "u32": ["i32", "i8"], "i16": ["u8"], "i8": ["u8"], "i64": ["i32"]}


@dataclass
class Memory:
    """A Ref. A float in it stays within `bound`: half of that is for what is stored, and half for what is added."""

    name: str
    shape: tuple
    dtype: str
    writable: bool = True

    def __post_init__(self):
        self.bound = min(EXACT_UP_TO[self.dtype], 2**22 if self.writable else SMALL) if is_float(self.dtype) else 0
        self.room = self.bound // 2


@dataclass(frozen=True)
class Access:
    ref: str
    index: str
    shape: tuple
    dtype: str
    gathers: bool = False
    in_range: str = ""  # A mask that the access needs.


class Statements(Values):
    def __init__(self, *arguments, features):
        super().__init__(*arguments)
        self.features, self.memories, self.repeats = features, [], 1
        self.overruns = False  # Whether reads may leave their Refs.

    def may(self, feature, odds):
        return feature in self.features and self.one_in(odds)

    # Memory.

    def skew(self, extent):
        """Text that may move an index of a read off either end of its axis."""
        if not (self.overruns and self.one_in(2)):
            return ""
        if self.one_in(2):
            return f" + {self.number(-extent - 1, extent)}"
        return f" + ({self.value((), 'i32', 0)} % {2 * extent + 1} - {extent})"

    def _view(self, memory, is_read):
        """A chain of views on a Ref."""
        ref, shape, dtype = memory.name, memory.shape, memory.dtype
        while shape and self.may("views", 5):
            kind = self.pick(["at", "reshape", "transpose", "bitcast"])
            if kind == "at":
                sizes = tuple(self.number(1, n) for n in shape)
                ranges = [self._range(size, n, is_read) for size, n in zip(sizes, shape, strict=True)]
                ref, shape = f"{ref}.at[{', '.join(ranges)}]", sizes
            elif kind == "reshape":
                shape = self.pick(
                    [(math.prod(shape),), shape[::-1], (math.prod(shape[:-1]), 1, shape[-1])][: 5 - len(shape)]
                    or [shape]
                )
                ref = f"{ref}.reshape({shape})"
            elif kind == "transpose":
                ref, shape = f"{ref}.transpose({(*range(1, len(shape)), 0)})", (*shape[1:], shape[0])
            elif len(shape) > 1 and dtype in _BITCASTS and "bitcasts" in self.features:
                narrow = self.pick(_BITCASTS[dtype])
                shape = (*shape[:-2], shape[-2] * int(dtype[1:]) // int(narrow[1:]), shape[-1])
                ref, dtype = f"{ref}.bitcast({narrow})", narrow
        return ref, shape, dtype

    def _range(self, size, extent, is_read):
        skew = self.skew(extent) if is_read else ""
        if size == extent and not skew:
            return ":"
        stride = 2 if 2 * size <= extent and self.one_in(4) else 1
        return f"pl.ds({self.index(extent - (size - 1) * stride)}{skew}, {size}, {stride})"

    def _access(self, memory, wanted=None, *, plain=False, is_read=False):
        """Part of a Ref. Its axes are as many of those in `wanted`, in order, as fit."""
        ref, extents, dtype = self._view(memory, is_read)
        if wanted is None:
            whole = not self.one_in(2)
            wanted = [n if whole else self.pick([n, 0, 0, max(n // 2, 1), self.number(1, n)]) for n in extents]
        else:
            wanted = ([0] * len(extents) + list(wanted))[len(wanted) :]
        shape = tuple(size for size, n in zip(wanted, extents, strict=True) if 0 < size <= n)
        entries, gathers, in_range, axis = [], False, "", 0
        for size, n in zip(wanted, extents, strict=True):
            if not 0 < size <= n:
                entries.append(self.index(n) + f" - {n}" * self.one_in(8) + (self.skew(n) if is_read else ""))
                continue
            if not plain and len(shape) == len(extents) and not gathers and not in_range and self.may("gathers", 12):
                gathers = True
                entries.append(f"{self.value((size,), 'i32', 0)} % {n}" + (self.skew(n) if is_read else ""))
            elif not plain and not gathers and not in_range and self.may("masks", 12):
                start = self.let(f"jnp.asarray({self.index(n)}, i32)", (), "i32")
                in_range = f"{start} + lax.broadcasted_iota(i32, {shape}, {axis}) < {n}"
                entries.append(f"pl.ds({start} + {self.value((), 'i32', 0)} * 0, {size})")
            else:
                entries.append(self._range(size, n, is_read))
            axis += 1
        return Access(ref, ", ".join(entries) or "...", shape, dtype, gathers, in_range)

    def _mask(self, access):
        parts = [f"({access.in_range})"] * bool(access.in_range)
        if self.may("masks", 5):
            parts.append(str(self.value(access.shape, "bool", self.number(0, 1))))
        return " & ".join(parts)

    def read(self, shape, dtype, depth):
        def fit(memory):
            pairs = zip(memory.shape[::-1], shape[::-1], strict=False)
            return -math.prod(size for n, size in pairs if size <= n)

        ranked = sorted(self.memories, key=fit)
        memory = self.pick(ranked if self.one_in(6) else [x for x in ranked if fit(x) == fit(ranked[0])])
        access = self._access(memory, shape, is_read=True)
        text = f"{access.ref}[{access.index}]"
        if mask := self._mask(access):
            text = (
                f"pl.load({access.ref}.at[{access.index}], ..., mask={mask}, other={access.dtype}({self.number(0, 1)}))"
            )
        x = self.let(text, access.shape, access.dtype, memory.bound)
        x, rest, sizes = self.cast(x, COMPUTED_AS.get(x.dtype, x.dtype)), list(access.shape), []
        for n in shape[::-1]:
            sizes.insert(0, rest.pop() if rest[-1:] == [n] else 1)
        return self.stretched(x, shape, tuple(sizes))

    def stored(self, memory, shape, dtype, depth=2):
        x = self.value(shape, COMPUTED_AS.get(dtype, dtype), depth)
        return self.cast(self.within(x, memory.bound // 2), dtype)

    def fill(self, memory, depth):
        self.emit(f"{memory.name}[...] = {self.stored(memory, memory.shape, memory.dtype, depth)}")

    def _mixed(self, x, old):
        """A value that depends on both, so that a later store does not hide a wrong one."""
        t = COMPUTED_AS.get(old.dtype, old.dtype)
        x, y = (self.within(self.cast(z, t), EXACT_UP_TO.get(t, 0) // 2) for z in (x, old))
        mixed = self.let(f"{x} {'^' if t == 'bool' else '-'} {y}", old.shape, t, x.bound + y.bound)
        return self.cast(self.within(mixed, min(SMALL, EXACT_UP_TO.get(old.dtype, 0) // 2)), old.dtype)

    def contents(self, memory):
        return self.let(f"{memory.name}[...]", memory.shape, memory.dtype, memory.bound)

    def observe(self, x, memory):
        """Make all of `memory` depend on `x`."""
        if x.shape not in (memory.shape, ()):
            x = self.let(f"jnp.sum({self.cast(x, 'i32')}, dtype=i32)", (), "i32")
        self.emit(f"{memory.name}[...] = {self._mixed(x, self.contents(memory))}")

    def _target(self):
        return self.pick([x for x in self.memories[::-1] if x.writable])

    def _store(self, depth):
        memory = self._target()
        access = self._access(memory)
        x, mask = self.stored(memory, access.shape, access.dtype), self._mask(access)
        if mask:
            self.emit(f"pl.store({access.ref}.at[{access.index}], ..., {x}, mask={mask})")
        elif not access.gathers and access.dtype not in COMPUTED_AS and self.one_in(8):
            self.let(f"pl.swap({access.ref}.at[{access.index}], ..., {x})", access.shape, access.dtype, memory.bound)
        else:
            part = f"{access.ref}[{access.index}]"
            x = self._mixed(x, self.let(part, access.shape, access.dtype, memory.bound)) if self.one_in(2) else x
            self.emit(f"{part} = {x}")

    def _addend(self, memory, access, times):
        """A value that `memory` has room for, or None."""
        if access.dtype in ("bool", *COMPUTED_AS) or (is_float(access.dtype) and memory.room < 2 * times):
            return None
        if len(access.shape) <= 3 and self.one_in(3):  # The step of a matmul, which several passes look for.
            x = self.cast(self._dot(access.shape, access.dtype, 0), access.dtype)
        else:
            x = self.value(access.shape, access.dtype)
        x = self.within(x, memory.room // (2 * times))
        memory.room -= x.bound * times
        return x

    def _accumulate(self, depth):
        memory = self._target()
        access = self._access(memory, plain=True)
        if x := self._addend(memory, access, self.repeats):
            self.emit(f"{access.ref}[{access.index}] += {x}")

    def _atomic(self, depth):
        memory = self._target()
        access = self._access(memory)
        if memory.dtype not in ("i32", "u32", "f32", "i64") or access.dtype != memory.dtype:
            return
        kind = self.pick(["add", "add", "max", "min"] + ["and", "or", "xor"] * (not is_float(access.dtype)))
        kind = "xchg" if not access.gathers and self.one_in(8) else kind
        times = self.repeats * (max(access.shape) if access.gathers else 1)
        if (
            x := self._addend(memory, access, times)
            if kind == "add"
            else self.stored(memory, access.shape, access.dtype)
        ):
            mask = self._mask(access)
            text = f"pl.atomic_{kind}({access.ref}.at[{access.index}], ..., {x}{mask and ', mask='}{mask})"
            if mask or access.gathers or not self.one_in(2):
                self.emit(text)
            else:
                self.let(text, access.shape, access.dtype, memory.bound)

    def _copy(self, depth):
        """Fill fresh scratch from a Ref, use it, and perhaps copy it back."""
        memory = self.pick(self.memories)
        access = self._access(memory, plain=True)
        scratch, view = Memory(self.fresh("t"), access.shape, access.dtype, False), f"{access.ref}.at[{access.index}]"
        scratch.bound, name = memory.bound, self.fresh("scope")
        with self.function(f"def {name}({scratch.name}):"):
            self.emit(
                self.pick(["pltpu.sync_copy({}, {})", "pltpu.async_copy({}, {}, sem).wait()"]).format(
                    view, scratch.name
                )
            )
            self.memories.append(scratch)
            self.block(depth)
            if memory.writable and not is_float(memory.dtype) and self.one_in(2):
                self.emit(f"pltpu.sync_copy({scratch.name}, {view})")
        self.emit(f"pl.run_scoped({name}, pltpu.VMEM({scratch.shape}, {scratch.dtype}))")

    def _scoped(self, depth):
        scratch, name = Memory(self.fresh("t"), self.shape(), self.dtype()), self.fresh("scope")
        with self.function(f"def {name}({scratch.name}):"):
            target = self._target()
            if "zeros" not in self.features:
                self.fill(scratch, 0)
            self.memories.append(scratch)
            self.block(depth)
            self.observe(self.contents(scratch), target)
        self.emit(f"pl.run_scoped({name}, pltpu.VMEM({scratch.shape}, {scratch.dtype}))")

    # Control.

    @contextmanager
    def function(self, header, trips=1):
        outer = self.tiles, self.counters, self.memories, self.repeats
        self.tiles, self.counters, self.memories = map(list, outer[:3])
        self.emit(header)
        self.indent, self.repeats, start = self.indent + 1, self.repeats * trips, len(self.lines)
        yield
        if len(self.lines) == start:
            self.emit("pass")
        self.indent -= 1
        self.tiles, self.counters, self.memories, self.repeats = outer

    def when(self, condition):
        self.emit(f"@pl.when({condition})")
        return self.function("def _():")

    def _when(self, depth):
        with self.when(self.condition()):
            self.block(depth)

    def _carried(self):
        """Types for values that cross a loop or a branch."""
        kinds = [(self.pick([self._target().shape, self.shape()]), self.dtype()) for _ in range(self.number(0, 2))]
        kinds += kinds[-1:] * self.one_in(3)
        return [Tile(self.fresh("c"), *kind, EXACT_UP_TO.get(kind[1], 0) // 4) for kind in kinds]

    def _twins(self, carried):
        """Whether to tie the last two together: they start as one value, or one is the other from the turn before."""
        return len(carried) > 1 and replace(carried[-1], name=carried[-2].name) == carried[-2] and not self.one_in(3)

    def _first(self, carried):
        first = self._next(carried, 0)
        return [*first[:-1], first[-2]] if self._twins(carried) else first

    def _next(self, carried, depth=1):
        return [self.within(self.value(x.shape, x.dtype, depth), x.bound) for x in carried]

    def _finish(self, text, carried):
        """Bind the results of a loop or a branch, and see that they matter."""
        results = [replace(x, name=self.fresh("v")) for x in carried]
        self.emit(f"{listed(results)} = {text}")
        self.tiles += results
        for x in results:
            self.observe(x, self._target())

    def _trips(self):
        return self.number(1, max(1, min(5, _MOST_REPEATS // self.repeats)))

    def _iterate(self, counter, carried, depth):
        self.counters.append(counter)
        self.tiles += carried
        self.block(depth, least=not carried)
        following = self._next(carried)
        for n, (x, y) in enumerate(zip(carried, following, strict=True)):
            if x.dtype != "bool" and self.one_in(2):
                following[n] = self.within(self.let(f"{x} + {y}", x.shape, x.dtype, x.bound + y.bound), x.bound)
        return [*following[:-1], carried[-2]] if self._twins(carried) else following

    def _for(self, depth):
        counter, carried, name = Counter(self.fresh("k"), self._trips() + 1), self._carried(), self.fresh("body")
        lower, upper, unroll = "0", str(counter.limit), self.pick(["", "", ", unroll=2", ", unroll=True"])
        if self.one_in(2):
            lower, upper = f"i32(0) + {self.index(2)}", f"i32({self.number(0, 1)}) + {self.index(counter.limit)}"
            unroll = ""
        first = self._first(carried)
        with self.function(f"def {name}({counter.name}, carry):", counter.limit):
            self.emit(f"{counter.name}, {listed(carried)} = jnp.asarray({counter.name}, i32), carry")
            self.emit(f"return {listed(self._iterate(counter, carried, depth))}")
        self._finish(f"lax.fori_loop({lower}, {upper}, {name}, {listed(first)}{unroll})", carried)

    def _while(self, depth):
        counter, carried, name = Counter(self.fresh("k"), self._trips() + 1), self._carried(), self.fresh("body")
        first, goes = self._first(carried), f"c[0] < {self.pick([counter.limit, self.index(counter.limit + 1)])}"
        if self.one_in(3):
            memory = self._target()
            if memory.dtype not in COMPUTED_AS:
                goes = f"({goes}) & ({memory.name}[{'0, ' * len(memory.shape) or '...'}] != {memory.dtype}(1))"
        with self.function(f"def {name}(carry):", counter.limit):
            self.emit(f"{listed([counter.name, *carried])} = carry")
            following = self._iterate(counter, carried, depth)
            self.emit(f"return {listed([f'{counter.name} + {self.number(1, 2)}', *following])}")
        self._finish(f"lax.while_loop(lambda c: {goes}, {name}, {listed(['i32(0)', *first])})[1:]", carried)

    def _scan(self, depth):
        trips, carried, name = self._trips(), self._carried(), self.fresh("body")
        shape = self.shape((1, 0))
        rows, first = self.value((trips, *shape), self.dtype(), 0), self._next(carried, 0)
        with self.function(f"def {name}(carry, {(row := self.fresh('row'))}):", trips):
            self.emit(f"{listed(carried)} = carry")
            self.tiles += [*carried, replace(rows, name=row, shape=shape)]
            self.block(depth, least=0)
            following, output = self._next(carried), self.value(shape, self.dtype(), 1)
            self.emit(f"return {listed(following)}, {output}")
        self.emit(f"carry, stacked = lax.scan({name}, {listed(first)}, {rows}, reverse={self.one_in(2)})")
        self._finish("(*carry, stacked)", [*carried, replace(output, shape=rows.shape)])

    def _branch(self, depth):
        carried, names = self._carried(), [self.fresh("branch") for _ in range(self.pick([2, 2, 3]))]
        for name in names:
            with self.function(f"def {name}():"):
                self.block(depth, least=not carried)
                self.emit(f"return {listed(self._next(carried))}")
        if len(names) == 2:
            self._finish(f"lax.cond({self.condition()}, {', '.join(names)})", carried)
        else:
            self._finish(f"lax.switch({self.index(5)} - 1, {listed(names)})", carried)

    def block(self, depth, least=1, most=2):
        """Each statement is one draw, so that shrinking can delete it."""
        kinds = {self._store: "", self._accumulate: "", self._atomic: "atomics"}
        if depth:
            kinds |= {self._when: "", self._for: "", self._while: "while", self._branch: "", self._scan: "scan"}
            kinds |= {self._scoped: "scoped", self._copy: "copies"}
        allowed = [kind for kind, feature in kinds.items() if not feature or feature in self.features]
        allowed += [kind for kind in allowed if not kinds[kind]]
        for n in range(most):
            self.draw(_statement(lambda: self.pick(allowed)(depth - 1), required=n < least))


@st.composite
def _statement(draw, emit, required):
    if required or draw(st.booleans()):
        emit()
