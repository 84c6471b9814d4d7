"""One program for all the threads of a block, from which each thread's own code is cut.

Each step names who does it. A wait comes after its arrival in the program's order, so no thread is left waiting.
Every thread and warp folds what it reads into an int32 tile, `acc`, in a way that depends on the order.
"""

import contextlib
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuzz.values import Values, listed

TABLE = 8  # Entries of the operand `table`, each in range(4).


class Actor(NamedTuple):
    thread: int
    warp: int | None = None


@dataclass(frozen=True)
class Step:
    who: tuple | None  # None is every thread.
    lines: tuple


@dataclass(frozen=True)
class Nest:
    wrap: object  # From the lines of the body, the text of the variables that they set, and the thread, to lines.
    body: list
    is_collective: bool = False  # Whether all threads must reach the same line of it.
    warps_of: int | None = None


@dataclass(frozen=True)
class Count:
    text: str
    most: int
    varies: frozenset = frozenset()  # With the grid "g", the block "b", or from one "time" to the next.


@dataclass
class Scope:
    """Its buffers, and the steps that begin and end it."""

    buffers: dict = field(default_factory=dict)
    first: list = field(default_factory=list)
    last: list = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    body: list
    scope: Scope
    actors: tuple
    position: str = "0"  # How many times this point has been passed since the scope began.
    most: int = 1  # A bound on those times.
    cost: int = 1  # The same, since the kernel began.
    counters: tuple = ()  # Of the loops around.
    varies: frozenset = frozenset()

    @property
    def in_warps(self):
        return any(actor.warp is not None for actor in self.actors)


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


def when(condition, lines):
    return [f"@pl.when({condition})", "def _():", *indented(lines)] if lines else []


def plus(a, b):
    return str(b) if a == "0" else f"({a} + {b})"


def fold(value):
    return f"acc = acc * 3 + {value}"


class Choreography(Values):
    def __init__(self, draw):
        super().__init__(draw, [], [], 0)
        self.threads = self.pick([1, 2, 2, 2, 3, 3, 4])
        self.top = Scope()
        self.workers = list(map(Actor, range(self.threads)))
        self.loader = (
            self.workers.pop() if self.threads > 1 and self.one_in(6 - self.threads) else None
        )  # It only fills rings.
        self.is_even = bool(self.loader) and self.threads > 2 and not self.one_in(4)  # The workers mostly do the same.
        self.here = Context([], self.top, tuple(self.workers))
        self.tallies, self.drawn = [], set()

    def do(self, who, *lines):
        self.here.body.append(Step(who and tuple(who), lines))

    def actor(self, but=()):
        """Another than those, if there is one."""
        return self.pick([x for x in self.here.actors if x not in but] or self.here.actors)

    def some(self, but=()):
        chosen, takes_all = [self.actor(but)], self.is_even
        return chosen + [x for x in self.here.actors if x not in (*but, *chosen) and (takes_all or self.one_in(3))]

    def declare(self, prefix, description, scope=None):
        (scope or self.here.scope).buffers[name := self.fresh(prefix)] = description
        return name

    @contextlib.contextmanager
    def nest(self, wrap, *, is_collective=False, warps_of=None, **changes):
        outer, self.here = self.here, replace(self.here, body=[], **changes)
        yield
        outer.body.append(Nest(wrap, self.here.body, is_collective, warps_of))
        self.here = outer

    # Counts.

    def count(self, most=5, *, least=0, steady=False):
        """A number of steps. A `steady` one is the same each time."""
        most = self.number(1, max(1, min(most, 40 // self.here.cost)))
        sources = {"g": {"g"}, f"table[g % {TABLE}]": {"g"}, "table[0]": set()}
        if self.here.counters and not (steady or self.here.in_warps):
            i = self.here.counters[-1].text
            sources |= {i: {"time"}, f"table[{i} % {TABLE}]": {"time"}}
        if not self.one_in(3):
            return Count(str(most), most)
        source = self.pick(list(sources))
        text = f"({least} + ({source} + {self.number(0, 2)}) % {most + 1 - least})"
        return Count(text, most, frozenset(sources[source]))

    @contextlib.contextmanager
    def tally(self, count):
        """The sum of `count` over the earlier times here: as a product, or in a variable that the loops carry."""
        if self.here.position == "0":
            yield "0"
        elif self.here.in_warps or not ("time" in count.varies or self.one_in(4)):
            yield f"{self.here.position} * {count.text}"
        else:
            self.tallies.append(name := self.fresh("n"))
            self.here.scope.first.append(Step(None, (f"{name} = jnp.int32(0)",)))
            yield name
            self.do(None, f"{name} = {name} + {count.text}")

    # Control.

    def _within(self, count, position, counter=None):
        here = self.here
        counters = here.counters + (Count(counter, count.most),) * bool(counter)
        sizes = {"most": here.most * count.most, "cost": here.cost * count.most}
        return sizes | {"position": position, "counters": counters, "varies": here.varies | count.varies}

    @contextlib.contextmanager
    def loop(self, count, base="0"):
        """Threads may spell it differently. `base` is from `tally`."""
        i, body, is_short = (
            self.fresh("step"),
            self.fresh("body"),
            count.text.isdigit() and count.most * self.here.cost < 4,
        )
        forms = ["for"] * 5 + ["while", "shifted"] + ["unrolled"] * is_short
        usual = self.pick(forms)
        spelled = [self.pick(forms) if not self.is_even and self.one_in(4) else usual for _ in range(self.threads)]

        def wrap(lines, state, thread):
            form = usual if thread is None else spelled[thread]
            if form == "unrolled":
                return [f"for {i} in range({count.text}):", *indented(lines)]
            if form == "while":
                inner = indented([f"{i}, {state} = state", *lines, f"return {i} + 1, {state}"])
                loop = f"lax.while_loop(lambda state: state[0] < {count.text}, {body}, (jnp.int32(0), {state}))"
                return [f"def {body}(state):", *inner, f"_, {state} = {loop}"]
            shift = 2 * (form == "shifted")
            inner = indented([f"{state} = state", *[f"{i} = {i} - 2"] * bool(shift), *lines, f"return {state}"])
            loop = f"lax.fori_loop({shift}, {count.text}{' + 2' * bool(shift)}, {body}, {state})"
            return [f"def {body}({i}, state):", *inner, f"{state} = {loop}"]

        with self.nest(wrap, **self._within(count, plus(base, i), i)):
            yield i

    @contextlib.contextmanager
    def persistent_loop(self, axes, points):
        """The grid's `points` share some tiles."""
        i, local, body = self.fresh("step"), self.fresh("local"), self.fresh("body")
        rows, columns = self.number(1, 3), self.number(1, 3)
        count = Count(
            f"(({rows * columns + points - 1} - g) // {points})", -(-rows * columns // points), frozenset("g")
        )

        def wrap(lines, state, _):
            first = f"{local}, {i}, {state} = info.local_index, info.index[0] * {columns} + info.index[1], carry"
            loop = f"@plgpu.nd_loop({rows, columns}, collective_axes={axes}, init_carry={state})"
            return [
                loop,
                f"def {body}(info, carry):",
                *indented([first, *lines, f"return {state}"]),
                f"{state} = {body}",
            ]

        with self.tally(count) as base, self.nest(wrap, **self._within(count, plus(base, local), i)):
            yield

    def _conditional(self, condition, lines, state):
        if state == "()":
            return when(condition, lines)
        name = self.fresh("then")
        inner = indented([f"{state} = state", *lines, f"return {state}"])
        return [f"def {name}(state):", *inner, f"{state} = lax.cond({condition}, {name}, lambda state: state, {state})"]

    @contextlib.contextmanager
    def branch(self):
        conditions = {"g % 2 == 0": {"g"}, "b == 0": {"b"}, "table[1] < 3": set(), f"table[g % {TABLE}] > 0": {"g"}}
        if self.here.counters and not self.here.in_warps:
            i = self.here.counters[-1].text
            conditions |= {f"{i} % 2 == 0": {"time"}, f"{i} > 0": {"time"}, f"table[{i} % {TABLE}] > 0": {"time"}}
        condition = self.pick(list(conditions))
        count = Count(f"jnp.int32({condition})", 1, frozenset(conditions[condition]))

        def wrap(lines, state, _):
            return self._conditional(condition, lines, state)

        with self.tally(count) as base, self.nest(wrap, **self._within(count, base)):
            yield

    @contextlib.contextmanager
    def scoped(self, buffers, *, is_collective=False, **changes):
        """`buffers` may still grow."""
        name = self.fresh("scoped")

        def wrap(lines, state, _):
            described = [f"{key}={text}" for key, text in buffers.items()] + ['collective_axes="t"'] * is_collective
            inner = indented([f"{state} = state", *lines, f"return {state}"])
            header = f"def {name}({', '.join([*buffers, f'state={state}'])}):"
            return [header, *inner, f"{state} = pl.run_scoped({', '.join([name, *described])})"]

        with self.nest(wrap, is_collective=is_collective, **changes):
            yield

    # Each member's code.

    def code(self, nodes, *, is_last=False):
        """For all threads. They part as early as they can, or share a loop and part within it."""
        lines, run = [], []
        for node in nodes:
            if _is_collective(node) or (isinstance(node, Nest) and node.warps_of is None and self.one_in(6)):
                lines += self._roles(run, is_last=False)
                inner, run = node.body if isinstance(node, Nest) else [], []
                lines += node.wrap(body := self.code(inner), _state(body), None)
            else:
                run.append(node)
        return lines + self._roles(run, is_last=is_last)

    def _roles(self, nodes, *, is_last):
        roles = self._grouped({t: self._own(nodes, Actor(t)) for t in range(self.threads)}, "t")
        if len(roles) == 1 and roles[0][0].count("==") == self.threads:
            return roles[0][1]
        lines = []
        for condition, own in roles:
            lines += _apart(condition, own) if is_last else self._conditional(condition, own, _state(own))
        return lines

    def _grouped(self, codes, index):
        """The condition and the lines of each distinct role, in any order."""
        groups, roles = {}, []
        for member, lines in codes.items():
            groups.setdefault(tuple(lines), []).append(f"({index} == {member})")
        for lines, conditions in groups.items():
            if lines:
                roles.insert(len(roles) - self.number(0, len(roles)), (" | ".join(conditions), list(lines)))
        return roles

    def _own(self, nodes, actor):
        lines = []
        for node in nodes:
            if isinstance(node, Step):
                lines += node.lines if node.who is None or actor in node.who else ()
            elif node.warps_of == actor.thread:
                roles = self._grouped({w: self._own(node.body, actor._replace(warp=w)) for w in range(4)}, "w")
                lines += node.wrap([line for role in roles for line in _apart(*role)], "()", actor.thread)
            elif body := self._own(node.body, actor):
                lines += body if node.warps_of is not None else node.wrap(body, _state(body), actor.thread)
        return lines


def _is_collective(node):
    return isinstance(node, Nest) and (node.is_collective or any(map(_is_collective, node.body)))


def _variables(lines):
    """Those that outlive a step, and that these lines set. An unrolled loop's body is indented."""
    targets = (match[1] for line in lines if (match := re.match(r" *([\w, ()]+) = ", line)))
    return sorted({name for target in targets for name in re.findall(r"\b(?:acc|n\d+)\b", target)})


def _state(lines):
    return listed(_variables(lines))


def _apart(condition, lines):
    """A role whose variables no later line reads."""
    return [f"@pl.when({condition})", f"def _({', '.join(f'{x}={x}' for x in _variables(lines))}):", *indented(lines)]
