"""Views of another core's or device's memory."""

from collections.abc import Sequence
from dataclasses import replace

from tilax.frontend.converter import Converter
from tilax.frontend.views import View
from tilax.ir import Value, ops
from tilax.language.tpu.peers import Peer


def require_in_range(cx: Converter, indices: Sequence[Value], limits: Sequence[tuple[str, int]]) -> None:
    """`limits` has a description and a size for each of the user's `indices` of a member."""
    for index, (what, size) in zip(indices, limits, strict=True):
        inside = cx.all_hold(cx.affine(index), size - 1 - cx.affine(index))
        cause = ("It is ", index, f", and only 0 to {size - 1} exist.")
        cx.require(inside, f"The {what} is out of range.", cause, f"Wrap it around, as in (i + 1) % {size}.")


def on_peer(cx: Converter, view: View, peer: Peer | None) -> View:
    if peer is None:
        return view
    require_in_range(cx, peer.indices, peer.limits)
    buffer = view.buffer_below
    if not (buffer and buffer.size) or (peer.device is None and (peer.core is None or not cx.talks)):
        return view
    cx.emit(ops.Attach(alias := replace(buffer), buffer, peer.device, peer.core))
    return view.moved_to(alias)
