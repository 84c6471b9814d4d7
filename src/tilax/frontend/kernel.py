"""Turning a call into one kernel: the grid becomes loops, and each block a view of its operand."""

import functools
from dataclasses import replace

import numpy as np

from tilax.errors import UnsupportedError
from tilax.frontend.blocks import block_index, block_view
from tilax.frontend.converter import Converter, GridPoint
from tilax.frontend.staging import plan_staging
from tilax.frontend.values import kind_of
from tilax.frontend.views import Memory, View, writable_type
from tilax.ir import Affine, Block, Buffer, Kernel, Order, Value, Window, dtypes, verify
from tilax.language.program import Program


def build_kernel(program: Program) -> Kernel:
    """The kernel's operands are the call's, except that sub-byte elements are widened where they may be written."""
    _check_types(program)
    outputs = [Buffer(x.name, x.shape, writable_type(x.dtype)) for x in program.outputs]
    inputs = [Buffer(x.name, x.shape, x.dtype) for x in program.inputs]
    for i, o in program.aliases:
        inputs[i] = outputs[o]
    sizes = {k: Buffer(f"grid[{k}]", (), dtypes.INT32) for k, axis in enumerate(program.grid) if axis.size is None}
    nest = _Nest(program, inputs + outputs, sizes)
    nest.emit()
    kernel = Kernel(
        program.name, (*sizes.values(), *inputs), tuple(outputs), Block(ops=tuple(nest.cx.ops)), program.loc
    )
    verify(kernel)
    return kernel


def _check_types(program: Program) -> None:
    names = [*(operand.name for operand in program.operands), *program.scratch_names]
    for name, aval in zip(names, program.body.in_avals, strict=True):
        if kind_of(aval) in ("complex", "key"):
            raise UnsupportedError(
                f"{name} has dtype {aval.dtype}, which a Ref cannot hold.",
                program.loc,
                cause="Refs hold bools, integers and real floats.",
                fix="Pass the real and imaginary parts, or the key's data, as arrays of their own.",
            )


class _Nest:
    """Emits the grid's loops, with each staged block at its depth and the body innermost."""

    def __init__(self, program: Program, buffers: list[Buffer], sizes: dict[int, Buffer]) -> None:
        self.program = program
        self.plan = plan_staging(program)
        self.cx = cx = Converter(program.loc)
        self.arrays = [Memory(x.name, x.shape, x.dtype, b) for x, b in zip(program.operands, buffers, strict=True)]
        self.staged: dict[int, Memory] = {}
        self.last_index: dict[int, Buffer] = {}
        self.scratch: list[View] = []
        cx.point = GridPoint(
            (cx.constant(0, dtypes.INT32),) * len(program.grid),
            tuple(
                cx.load(sizes[k]) if axis.size is None else cx.constant(axis.size, dtypes.INT32)
                for k, axis in enumerate(program.grid)
            ),
            tuple(axis.name for axis in program.grid),
        )

    def emit(self) -> None:
        cx, program = self.cx, self.program
        if any(axis.size == 0 for axis in program.grid):
            return
        for name, aval in zip(program.scratch_names, program.scratch, strict=True):
            self.scratch.append(Memory.allocate(cx, name, aval.shape, np.dtype(aval.dtype)))
        dynamic = [size for size in cx.point.sizes if cx.known(size) is None]
        if dynamic and self.plan.stages:
            # Staged blocks are filled outside the inner loops, but an empty grid selects no block.
            runs = functools.reduce(functools.partial(cx.apply, "and"), [cx.apply("lt", 0, n) for n in dynamic])
            cx.branch(runs, lambda: self._level(0))
        else:
            self._level(0)

    def _level(self, depth: int) -> None:
        cx, grid = self.cx, self.program.grid
        homes = {}
        for n, stage in self.plan.stages.items():
            operand = self.program.operands[n]
            if stage.depth != depth:
                continue
            self.staged[n] = Memory.allocate(cx, operand.name, operand.block_shape, operand.dtype, zeroed=False)
            if stage.moves:
                self.last_index[n] = cx.allocate(f"{operand.name} index", (len(operand.dims) + 1,), dtypes.INDEX)
            else:
                homes[n] = self._block(n, self._index(n))
                self._copy(homes[n], self.staged[n])

        def iteration(counter: Value) -> None:
            ids = cx.point.ids
            cx.point = replace(cx.point, ids=(*ids[:depth], cx.index(counter, (), dtypes.INT32), *ids[depth + 1 :]))
            self._level(depth + 1)

        if depth == len(grid):
            self._step()
        else:
            order = Order.DECLARED if grid[depth].parallel else Order.SEQUENTIAL
            cx.loop(0, cx.affine(cx.point.sizes[depth]), iteration, order=order, grid_axis=depth)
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
        self.cx.inline(self.program.body, refs + self.scratch)
        for n, home in homes.items():
            self._copy(self.staged[n], home)

    def _fill_if_moved(self, n: int, index: list[Affine]) -> None:
        cx, last = self.cx, self.last_index[n]
        # The first entry starts as zero and is one from then on, so the first step always differs.
        entries = {Window((), (Affine.of(k),)): cx.index(entry) for k, entry in enumerate([Affine.of(1), *index])}
        differences = [cx.apply("ne", cx.load(last, place), entry) for place, entry in entries.items()]

        def fill() -> None:
            self._copy(self._block(n, index), self.staged[n])
            for place, entry in entries.items():
                cx.store(last, place, entry)

        cx.branch(functools.reduce(functools.partial(cx.apply, "or"), differences), fill)

    def _index(self, n: int) -> list[Affine]:
        prefetched = [self.staged.get(k, self.arrays[k]) for k in range(self.program.num_prefetch)]
        return block_index(self.cx, self.program.operands[n], prefetched)

    def _block(self, n: int, index: list[Affine]) -> View:
        return block_view(self.program.operands[n], self.arrays[n], index)

    def _copy(self, source: View, destination: View) -> None:
        destination.write(self.cx, destination.whole(), source.read(self.cx, source.whole()))
