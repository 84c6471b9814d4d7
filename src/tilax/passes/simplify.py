"""Constant folding, value numbering and store-to-load forwarding in one walk, then dead code elimination.

    %1 = add %i, 0
    store @a[%1], %x                          store @a[%i], %x
    %2 = load @a[%i if %i >= 0]       =>      %3 = mul %x, %x
    %3 = mul %2, %x

No effect moves, and a guard or a check goes only on proof. An Assert is taken to hold afterwards only if the target can
stop. `fold.py` has the rules for pure ops.
"""

from collections.abc import Iterable
from dataclasses import replace

from tilax.analysis.effects import Effects, effects
from tilax.analysis.facts import Facts, through
from tilax.analysis.windows import covers, disjoint, injective, offsets_within
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Shape, Value, Window, dtypes, ops, traverse
from tilax.ir.builder import like
from tilax.ir.rewrite import update
from tilax.ir.values import broadcast_shapes, stretches_to
from tilax.passes.fold import Folder, is_empty
from tilax.passes.remove_dead_code import remove_dead_code
from tilax.passes.target import Target

_ROUNDS = 4
_WINDOWS_KEPT = 16  # For each buffer, so that long kernels take linear time.

# What a load would give, by its window and its `other`. Under the key None is a scalar that fills the buffer.
_Contents = dict[tuple[Window, Value | None] | None, Value]


def simplify(kernel: Kernel, target: Target) -> Kernel:
    for _ in range(_ROUNDS):
        simplifier = _Simplifier(kernel, target)
        kernel = remove_dead_code(update(kernel, body=simplifier.visit_block(kernel.body)))
        if not simplifier.again:
            break
    return kernel


class _Simplifier(Folder):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(Facts(trust_asserts=target.can_stop))
        self.again = False  # Whether something was learnt too late for this round.
        self._can_stop = target.can_stop
        self._read_only = kernel.read_only
        self._renamed: dict[Value, Value] = {}
        self._memory: dict[Buffer, _Contents] = {}  # Set within the scopes of `facts`.
        self._checked: dict[Affine, tuple[Value, Shape]] = {}  # Guards, and the lanes where an Assert tested them.
        self._asserted: dict[tuple[Value, Value], bool] = {}  # The conditions and lanes of those Asserts.

    def _new(self, value: Value) -> Value:
        return self._renamed.get(value, value)

    def _bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        self._renamed.update(zip(old, new, strict=True))

    def visit_block(self, block: Block) -> Block:
        new = self.block(block.params, lambda *_: self._inline(block))
        return update(block, ops=new.ops, yields=new.yields)

    def _inline(self, block: Block) -> tuple[Value, ...]:
        for op in block.ops:
            self.loc = op.loc
            self._visit(traverse.rename(op, self._renamed))
        return tuple(map(self._new, block.yields))

    def _visit(self, op: Op) -> None:
        match op:
            case _ if isinstance(op, ops.PURE):
                self._renamed[op.result] = self.fold(op)
            case ops.Load():
                self._renamed[op.result] = self._load(op)
            case ops.Store():
                self._store(op)
            case ops.Atomic():
                self._forget(effects([op]))
                self.emit(update(op, window=self._access_window(op.window), value=self.compact(op.value)))
            case ops.Allocate():
                self.emit(op)
                self._remember(op.buffer, {None: self.constant(0, op.buffer.dtype)})
            case ops.For():
                self._for(op)
            case ops.While():
                if self.facts.decide(op.condition) is False:
                    self._bind(op.results, op.inits)
                else:
                    self._loop(op)
            case ops.If():
                self._if(op)
            case ops.Assert():
                self._assert(op)
            case ops.Team() | ops.Fork():
                self._forget(effects([op]))
                self.emit(traverse.map_blocks(op, lambda block: self._nested(op, block)))
            case _ if isinstance(op, ops.TEAMWORK):
                self._forget(effects([op]))
                self.emit(op if isinstance(op, ops.Attach) else update(op, window=self._access_window(op.window)))
            case _:
                assert isinstance(op, ops.Print | ops.HostCall)
                self.emit(op)

    # Checks.

    def _assert(self, op: ops.Assert) -> None:
        facts = self.facts
        where = None if op.where is None or facts.decide(op.where) else op.where
        if where is not None and (facts.decide(where) is False or (op.condition, where) in self._asserted):
            return
        with facts.scope():
            if where is not None:
                facts.suppose(where)
            shape = broadcast_shapes(op.condition.shape, where.shape if where else ())
            guards, others = facts.conjuncts(op.condition)
            are_proven = all(facts.proves(x, shape) for x in guards)
            if are_proven and all(facts.decide(x, shape) is truth for x, truth in others):
                return
        self.emit(update(op, where=where))
        if where is not None and self._can_stop:
            facts.set_in_scope(self._asserted, (op.condition, where), True)
            for guard in facts.implied(op.condition):
                facts.set_in_scope(self._checked, guard, (where, shape))

    def _access_window(self, window: Window) -> Window:
        """Also drop what an earlier Assert checked in every lane that the rest of the window leaves active."""
        window = self.simplify_window(window)
        if window.is_total or not self._checked:
            return window
        for guard in window.guards:
            rest = replace(window, guards=tuple(x for x in window.guards if x != guard))
            if guard in self._checked and self._is_checked(guard, rest):
                window = rest
        return window

    def _is_checked(self, guard: Affine, window: Window) -> bool:
        where, shape = self._checked[guard]
        if not stretches_to(shape, window.shape) or any(shape[axis] != window.shape[axis] for axis in guard.lanes):
            return False
        with self.facts.scope():
            for other in window.guards:
                self.facts.assume(other)
            if window.mask is not None:
                self.facts.suppose(window.mask)
            return self.facts.decide(where, window.shape) is True

    # Memory.

    def _forget(self, done: Effects) -> None:
        changed = set(self._memory) - self._read_only if done.synchronises else done.writes
        for buffer in changed:
            if self._memory.get(buffer):
                self._remember(buffer, {})

    def _remember(self, buffer: Buffer, contents: _Contents) -> None:
        self.facts.set_in_scope(self._memory, buffer, dict(list(contents.items())[-_WINDOWS_KEPT:]))

    def _load(self, op: ops.Load) -> Value:
        window = self._access_window(op.window)
        op = update(op, window=window, other=None if window.is_total else self.fill(op.other))
        if op.volatile:
            self._forget(effects([op]))
            self.emit(op)
            return op.result
        contents = self._memory.get(op.buffer, {})
        if is_empty(window):
            return self.broadcast(op.other or self.constant(0, op.buffer.dtype), window.shape)
        if window.is_total and (least := _least_shape(window)) != window.shape:
            smaller = replace(op, result=Value(least, op.result.dtype), window=replace(window, shape=least))
            return self.broadcast(self._load(smaller), window.shape)
        known = contents.get((window, op.other)) or (contents.get(None) if window.is_total else None)
        if known is not None:
            return self.broadcast(known, window.shape)
        if (part := self._part_of_sums(window, contents)) is not None:
            return part
        self.emit(op)
        self._remember(op.buffer, {**contents, (window, op.other): op.result})
        return op.result

    def _part_of_sums(self, window: Window, contents: _Contents) -> Value | None:
        """A fixed box within a stored accumulator, which is a whole tile anyway, so that its scratch can go."""
        for key, value in contents.items() if window.is_total else ():
            if key and isinstance(self.facts.definitions.get(value), ops.Dot | ops.For) and value.shape == key[0].shape:
                starts = offsets_within(window, key[0])
                if starts is not None:
                    return self.slice(value, starts, window.shape)
        return None

    def narrow_load(self, load: ops.Load, window: Window) -> Value | None:
        if load.volatile or (load.other is not None and load.other.shape):
            return None
        held = self._memory.get(load.buffer, {}).get((load.window, load.other))
        if load.buffer not in self._read_only and held is not load.result:  # Its own window may have been overwritten.
            return None
        # A transpose stays an op of its own, and so does a slice that moves, whose load may lie outside a loop.
        order = [axis for x in window.index for axis in x.lanes]
        if order != sorted(set(order)) or any(x.values for x in window.index):
            return None
        seen = [x for old in load.window.index + load.window.guards if (x := through(old, window)) is not None]
        rank = len(load.window.index)
        if len(seen) < rank + len(load.window.guards):
            return None
        narrow = Window(window.shape, tuple(seen[:rank]), tuple(seen[rank:]))
        return self._load(replace(load, result=Value(window.shape, load.result.dtype), window=narrow))

    def _store(self, op: ops.Store) -> None:
        window, value = self._access_window(op.window), self.compact(op.value)
        contents = self._memory.get(op.buffer, {})
        if is_empty(window) or contents.get((window, None)) is value:
            return
        self.emit(update(op, window=window, value=value))
        contents = {key: old for key, old in contents.items() if key and disjoint(key[0], window, self.facts)}
        if not value.shape and covers(window, op.buffer):
            contents[None] = value
        elif window.is_total and injective(window):
            contents[window, None] = value
        self._remember(op.buffer, contents)

    # Control.

    def _nested(self, op: Op, block: Block) -> Block:
        with self.facts.inside(op, block):
            block = self.visit_block(block)
        self.loc = op.loc
        return block

    def _if(self, op: ops.If) -> None:
        if (positive := self.negated(op.condition)) is not None:
            op = update(op, condition=positive, then=op.otherwise, otherwise=op.then)
        if (known := self.facts.decide(op.condition)) is not None:
            return self._bind(op.results, self._inline(op.then if known else op.otherwise))
        then, otherwise = self._nested(op, op.then), self._nested(op, op.otherwise)
        op = update(op, then=then, otherwise=otherwise)
        if not then.ops and not then.yields and otherwise.ops:
            op = update(op, condition=self.apply("not", op.condition), then=otherwise, otherwise=then)
        self._forget(effects([op]))
        self.emit(op)
        for result, a, b in zip(op.results, then.yields, otherwise.yields, strict=True):
            if a is b:
                self._renamed[result] = a
        return None

    def _for(self, op: ops.For) -> None:
        facts = self.facts
        op = update(op, lower=facts.expand(op.lower), upper=facts.expand(op.upper))
        trips = op.trips
        if facts.proves(-trips):
            self._bind(op.results, op.inits)
        elif facts.proves(1 - trips):
            self._bind(op.body.params, (self.index(op.lower), *op.inits))
            once = replace(op.body, params=())
            self._if(ops.If(op.results, self.holds(trips - 1), once, Block(yields=op.inits), loc=op.loc))
        else:
            self._loop(self._without_counters(op))

    def _without_counters(self, op: ops.For) -> ops.For:
        """Compute each carried integer that steps by a constant from the loop's counter instead."""
        integers = [n for n, init in enumerate(op.inits) if init.dtype in dtypes.INDEX_TYPES]
        if not integers:
            return op
        definitions = {value: inner for inner in op.body.ops for value in traverse.results(inner)}
        params, results, start = list(op.body.params), list(op.results), Builder(op.loc)
        for n in integers:
            param, init = op.carried[n], op.inits[n]
            if step := self._step(param, definitions.get(op.body.yields[n]), definitions):
                _stepped(start, init, step, Affine.of(op.counter) - op.lower)
                start.ops[-1] = traverse.with_results(start.ops[-1], (param,))
                trips = self.apply("max", self.index(op.trips), 0)
                self._renamed[op.results[n]] = _stepped(self, init, step, Affine.of(trips))
                params[n + 1], results[n] = like([param, param])
        body = update(op.body, params=tuple(params), ops=(*start.ops, *op.body.ops))
        return update(op, results=tuple(results), body=body)

    def _step(self, param: Value, update: Op | None, definitions: dict[Value, Op]) -> int | None:
        if isinstance(update, ops.Index) and update.expression.terms == ((param, 1),):
            return update.expression.constant
        if isinstance(update, ops.Elementwise) and update.function in ("add", "sub") and update.operands[0] is param:
            amount = update.operands[1]
            definition = definitions.get(amount) or self.facts.definitions.get(self._new(amount))
            if isinstance(definition, ops.Constant):
                return int(definition.value) * (1 if update.function == "add" else -1)
        return None

    def _loop(self, op: ops.For | ops.While) -> None:
        for result, param, init, following in op.carries:
            if following is param or self._new(following) is init:
                self._renamed[param] = self._renamed[result] = init
        self._forget(effects([op]))
        op = update(op, body=self._nested(op, op.body))
        self.emit(op)
        runs = isinstance(op, ops.For) and self.facts.proves(op.trips - 1)
        first: dict[tuple[Value, Value | None], Value] = {}
        for result, param, init, following in reversed(op.carries):
            if result not in self._renamed:
                self.again |= following in (param, init)
                self._renamed[result] = first.setdefault((following, None if runs else init), result)


def _least_shape(window: Window) -> Shape:
    """Without the axes along which every lane has the same index, as `scales[rows // 128]` may."""
    return tuple(n if n == 1 or any(x.varies_along(k) for x in window.index) else 1 for k, n in enumerate(window.shape))


def _stepped(b: Builder, init: Value, step: int, trips: Affine) -> Value:
    """`init + step * trips`, wrapped. In 64 bits it becomes an index only once it is known to be small."""
    if dtypes.bits(init.dtype) < 64 and not init.shape:
        return b.index(trips * step + init, (), init.dtype)
    factor = b.index(step, (), init.dtype)
    return b.apply("add", init, b.apply("mul", b.index(trips, (), init.dtype), factor))
