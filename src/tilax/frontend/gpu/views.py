"""The views of a GPU's kernel: a member's part of a buffer, a copy's bounds, convolution windows, and multicast."""

from dataclasses import dataclass, replace

from tilax.errors import SpecError
from tilax.frontend.converter import Converter, Item
from tilax.frontend.views import Derived, View, bounds, divide
from tilax.ir import Affine, Buffer, Window, ops
from tilax.language.gpu.views import Im2col, OOBFillMode


@dataclass(frozen=True)
class Owned(Derived):
    """One member's part of a buffer that has a leading axis for each of its `owners`."""

    indices: tuple[Affine, ...]

    def on_parent(self, cx: Converter, window: Window) -> Window:
        return replace(window, index=(*self.indices, *window.index))


def on_block(cx: Converter, view: View, block: Affine) -> View:
    """The same view of another block's part."""
    buffer = view.buffer_below
    if isinstance(view, Owned) and buffer and buffer.owners == ("block",):
        cx.gpu.reached.add(buffer)
        return replace(view, indices=(block,))
    if isinstance(view, Derived):
        return replace(view, parent=on_block(cx, view.parent, block))
    if any(level.name == "block" for level in cx.gpu.levels):
        raise SpecError(
            f"Another block cannot reach {view.name}.",
            cx.loc,
            cause="It is private to one warp, or to a pipeline.",
            fix="Allocate the buffer in the kernel's scratch_types.",
        )
    return view


@dataclass(frozen=True)
class Guarded(Derived):
    """Its parent, for a window that may leave it. The lanes outside read as zero, and writes to them are lost."""

    mode: OOBFillMode

    def on_parent(self, cx: Converter, window: Window) -> Window:
        axes = zip(window.index, self.parent.sizes(cx), strict=True)
        guards = tuple(guard for position, size in axes for guard in bounds(position, size, window.shape))
        if guards and self.mode is OOBFillMode.PROMISE_IN_BOUNDS and cx.bounds != "unchecked":
            cx.emit(
                ops.Assert(
                    cx.active(Window(window.shape, (), guards)),
                    None if window.is_total else cx.active(window),
                    f"A copy overhangs {self.name}, which it promised not to.",
                    (f"Its mode is PROMISE_IN_BOUNDS, and it leaves the shape {self.shape}.",),
                    "Keep the copy inside the array, or use OOBFillMode.ZEROS.",
                    "rule",
                )
            )
        return replace(window, guards=(*window.guards, *guards))

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Item:
        if self.mode is OOBFillMode.UNDEFINED:
            return self.read_inside(cx, window, self.on_parent(cx, window), volatile, "overhang")
        return super().read(cx, window, volatile)


@dataclass(frozen=True)
class Windows(Derived):
    """What `im2col_ref` makes. The padding is zeros."""

    transform: Im2col

    def write(self, cx: Converter, window: Window, value: Item) -> None:
        cause, fix = "Its windows overlap.", "Copy to the Ref itself."
        raise SpecError(f"An im2col view of {self.name} cannot be written.", cx.loc, cause=cause, fix=fix)

    def on_parent(self, cx: Converter, window: Window) -> Window:
        rest, *offsets, channel = window.index
        sizes, spatial, guards = self.parent.shape, [], list(window.guards)
        axes = zip(self.transform.positions(sizes), self.transform.padding, offsets, sizes[1:-1], strict=True)
        for count, (low, _), offset, size in reversed(list(axes)):
            rest, position = divide(cx, rest, count, window.shape)
            spatial.append(position + offset - low)
            guards += bounds(spatial[-1], size, window.shape)
        return replace(window, index=(rest, *reversed(spatial), channel), guards=tuple(guards))


@dataclass(frozen=True)
class Multicast(Derived):
    """A write goes to each of `targets`, which are `parent` on several devices."""

    targets: tuple[View, ...]

    def write(self, cx: Converter, window: Window, value: Item) -> None:
        for target in self.targets:
            target.write(cx, window, value)

    def on_parent(self, cx: Converter, window: Window) -> Window:
        raise SpecError(
            f"A multicast view of {self.name} can only be written.",
            cx.loc,
            cause="It stands for the Ref on several devices.",
            fix="Read the Ref itself, or combine the devices' values with multimem_load_reduce.",
        )

    def moved_to(self, buffer: Buffer) -> View:
        raise AssertionError("a multicast view is never remote")
