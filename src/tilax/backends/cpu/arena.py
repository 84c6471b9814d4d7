"""Static memory planning, by first fit: in a thread's arena, buffers that are never live together share space.

A buffer is needed from the first statement of its block that touches it to the last, with all that is nested in them.
That is sound because scratch does not outlast its block, and its first contents are unspecified.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import Strips
from tilax.ir import Block, Buffer, Op, ops

_ALIGNMENT = 64


@dataclass
class Layout:
    size: int = 0
    offsets: dict[Buffer, int] = field(default_factory=dict)

    def include(self, inner: "Layout", start: int) -> None:
        self.size = max(self.size, start + inner.size)
        self.offsets.update((buffer, start + offset) for buffer, offset in inner.offsets.items())


def with_margins(inner: Layout) -> Layout:
    """A masked access takes hundreds of cycles if a lane that is off lies in a page that is not mapped."""
    offsets = {buffer: offset + _ALIGNMENT for buffer, offset in inner.offsets.items()}
    return Layout(inner.size + 2 * _ALIGNMENT, offsets) if inner.size else inner


def lay_out(block: Block, runs_elsewhere: Callable[[Op], bool], strips: Strips | None = None) -> Layout:
    """Place the scratch of `block`, apart from what is allocated within statements that have arenas of their own."""
    sizes = {op.buffer: op.buffer.size for op in block.ops if isinstance(op, ops.Allocate)}
    if strips:
        sizes |= {buffer: buffer.size // buffer.shape[0] * strips.step for buffer in strips.local}
    touched = [dict.fromkeys(r.buffer for r, _ in statements.accesses(op) if r.buffer in sizes) for op in block.ops]
    groups = statements.swapped_groups(block)  # Each may be at the address of any other.
    touched = [dict.fromkeys(x for buffer in buffers for x in groups.get(buffer, [buffer])) for buffers in touched]
    last_use = {buffer: n for n, buffers in enumerate(touched) for buffer in buffers}
    layout = Layout()
    busy: dict[Buffer, tuple[int, int]] = {}

    def first_fit(size: int) -> int:
        start = 0
        for low, high in sorted(busy.values()):
            if start + size <= low:
                break
            start = high
        return start

    for n, statement in enumerate(block.ops):
        for buffer in touched[n]:
            if buffer not in busy:
                size = -(-sizes[buffer] * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
                start = first_fit(size)
                busy[buffer] = start, start + size
                layout.include(Layout(size, {buffer: 0}), start)
        for inner in () if runs_elsewhere(statement) else statements.blocks(statement):
            nested = lay_out(inner, runs_elsewhere, statement if isinstance(statement, Strips) else None)
            layout.include(nested, first_fit(nested.size))
        for buffer in touched[n]:
            if last_use[buffer] == n:
                del busy[buffer]
    return layout
