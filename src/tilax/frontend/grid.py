"""The loops of a grid."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from tilax.frontend.blocks import block_index, block_view
from tilax.frontend.chip_rules import note_visit
from tilax.frontend.converter import Closure, Converter, GridPoint
from tilax.frontend.staging import plan_staging
from tilax.frontend.views import Memory, View, space_of
from tilax.ir import Affine, Buffer, Order, Value, Window, dtypes, ops
from tilax.ir.values import Space
from tilax.language.debug import is_poisonable, poison_value
from tilax.tracing.program import Program


class GridLoops:
    """Emits the grid's loops, with each staged block at its depth and the body innermost.

    Loop `k` takes `sizes[k]` steps from `starts[k]`, or from zero. The named axes of `cx.point` stay in view.
    """

    def __init__(
        self,
        cx: Converter,
        program: Program,
        arrays: Sequence[View],
        sizes: Sequence[Value],
        starts: Sequence[Value] = (),
    ) -> None:
        self.cx, self.program, self.arrays, self.sizes = cx, program, arrays, sizes
        self.starts = list(map(cx.affine, starts)) or [Affine()] * len(sizes)
        outer = {name: x for name, x in zip(cx.point.names, cx.point.ids, strict=True) if name is not None}
        write_only = [n for n, array in enumerate(arrays) if array.root.is_write_only]
        self.plan_for = functools.partial(plan_staging, program, tuple(outer), cx.talks, write_only)
        self.plan = self.plan_for()
        self.staged: dict[int, Memory] = {}
        self.last_index: dict[int, Buffer] = {}
        self.scratch: list[View] = []
        cx.point = GridPoint(
            (*[cx.constant(0, dtypes.INT32)] * len(sizes), *outer.values()),
            tuple(sizes),
            (*(axis.name for axis in program.grid), *outer),
        )

    def emit(self) -> None:
        cx, program = self.cx, self.program
        if any(axis.size == 0 for axis in program.grid):
            return
        self._check_sizes()
        for name, aval in zip(program.scratch_names, program.scratch, strict=True):
            self.scratch.append(Memory.allocate(cx, name, aval.shape, aval.dtype, space_of(aval.memory_space)))
            if program.poison and is_poisonable(aval):
                poison = cx.constant(poison_value(aval.dtype), aval.dtype)
                self.scratch[-1].write(cx, self.scratch[-1].whole(), poison)
        dynamic = [size for size in self.sizes if cx.known(size) is None]
        if dynamic and self.plan.stages:
            # Staged blocks are filled outside the inner loops, but an empty grid selects no block.
            runs = functools.reduce(functools.partial(cx.apply, "and"), [cx.apply("lt", 0, n) for n in dynamic])
            cx.branch(runs, self._versions)
        else:
            self._versions()

    def _versions(self, long_axes: tuple[int, ...] = ()) -> None:
        """The loops, with a test and two versions for each axis whose size decides where a block is staged.

        A parallel axis of several steps gives each a block of its own. With one step, the block may last from the
        previous pass of the loops around.
        """
        cx, point, sizes = self.cx, self.cx.point, self.sizes
        k = min((k for k in self.plan.doubtful_axes if cx.known(sizes[k]) is None), default=None)
        if k is None:
            self._level(0)
            return

        def version(sizes: Sequence[Value], long_axes: tuple[int, ...]) -> None:
            cx.point, self.sizes, self.plan, self.staged = point, sizes, self.plan_for(long_axes), {}
            self._versions(long_axes)

        with_one_step = [*sizes[:k], cx.constant(1, dtypes.INT32), *sizes[k + 1 :]]
        is_long = cx.apply("lt", 1, sizes[k])
        cx.branch(is_long, lambda: version(sizes, (*long_axes, k)), lambda: version(with_one_step, long_axes))

    def _check_sizes(self) -> None:
        for k, (axis, size) in enumerate(zip(self.program.grid, self.sizes, strict=True)):
            if axis.may_overflow:
                summary = f"Axis {k} of the grid is too long."
                cause = ("It has more than 2**31 - 1 points, and program_id is an int32.",)
                fits = self.cx.apply("le", 0, size)
                self.cx.require(fits, summary, cause, "Use larger blocks, or two axes.")

    def _level(self, depth: int) -> None:
        cx, grid = self.cx, self.program.grid
        homes = {}
        for n, stage in self.plan.stages.items():
            operand = self.program.operands[n]
            if stage.depth != depth:
                continue
            space: Space = "block" if stage.writes_back else "temporary"
            self.staged[n] = Memory.allocate(cx, operand.name, operand.block_shape, operand.dtype, space, zeroed=False)
            if stage.moves:
                self.last_index[n] = cx.allocate(f"{operand.name} index", (len(operand.dims) + 1,), dtypes.INDEX)
            else:
                homes[n] = self._block(n, self._index(n))
                self._fill(n, homes[n])

        def iteration(counter: Value) -> None:
            ids = cx.point.ids
            cx.point = replace(cx.point, ids=(*ids[:depth], cx.index(counter, (), dtypes.INT32), *ids[depth + 1 :]))
            self._level(depth + 1)

        if depth == len(grid):
            self._step()
        else:
            order = Order.DECLARED if grid[depth].parallel else Order.SEQUENTIAL
            start = self.starts[depth]
            cx.loop(start, start + cx.affine(self.sizes[depth]), iteration, order=order, grid_axis=depth)
        for n, home in homes.items():
            if self.plan.stages[n].writes_back and not self.plan.stages[n].writes_through:
                self._copy(self.staged[n], home)

    def _step(self) -> None:
        """One grid point."""
        refs: list[View] = []
        homes = {}
        for n in range(len(self.arrays)):
            stage = self.plan.stages.get(n)
            if n in self.plan.shares:
                refs.append(replace(self.staged[self.plan.shares[n]], name=self.arrays[n].name))
            elif stage is None:
                refs.append(self._block(n, self._index(n)))
            else:
                refs.append(self.staged[n])
                if stage.moves or stage.writes_through:
                    index = self._index(n)
                    if stage.moves:
                        self._fill_if_moved(n, index)
                    if stage.writes_through:
                        homes[n] = self._block(n, index)
        if not isinstance(self.program.body, Closure):  # Which it is in a grid within a kernel.
            self.cx.emit(ops.GridStep(self.cx.point.ids[: len(self.sizes)]))
        self.cx.inline(self.program.body, refs + self.scratch)
        for n, home in homes.items():
            self._copy(self.staged[n], home)

    def _fill_if_moved(self, n: int, index: list[Affine]) -> None:
        cx, last = self.cx, self.last_index[n]
        # The first entry starts as zero and is one from then on, so the first step always differs.
        entries = {Window((), (Affine.of(k),)): cx.index(entry) for k, entry in enumerate([Affine.of(1), *index])}
        differences = [cx.apply("ne", cx.load(last, place), entry) for place, entry in entries.items()]

        def fill() -> None:
            self._fill(n, self._block(n, index))
            for place, entry in entries.items():
                cx.store(last, place, entry)

        cx.branch(functools.reduce(functools.partial(cx.apply, "or"), differences), fill)

    def _index(self, n: int) -> list[Affine]:
        prefetched = [self.staged.get(k, self.arrays[k]) for k in range(self.program.num_prefetch)]
        index = block_index(self.cx, self.program.operands[n], prefetched, is_written=n in self.plan.written)
        note_visit(self.cx, self.program, n, index)
        return index

    def _block(self, n: int, index: list[Affine]) -> View:
        return block_view(self.program.operands[n], self.arrays[n], index)

    def _fill(self, n: int, home: View) -> None:
        with self.cx.updating() if n in self.plan.written else nullcontext():
            self._copy(home, self.staged[n])

    def _copy(self, source: View, destination: View) -> None:
        cx = self.cx
        cx.copy("block", lambda: destination.write(cx, destination.whole(), source.read(cx, source.whole())))
