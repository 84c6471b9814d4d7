"""The view of a Ref as another type."""

from dataclasses import dataclass, replace

import jax

from tilax.errors import SpecError
from tilax.frontend.converter import Converter
from tilax.frontend.values import kind_of
from tilax.frontend.views import Derived, View, divide
from tilax.ir import Buffer, DType, Value, Window, dtypes
from tilax.ir.builder import extent


@dataclass(frozen=True)
class Bitcast(Derived):
    """The same bits. Neighbours along the second-last axis share a wider element, the first in its low bits."""

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        raise cx.unsupported("An atomic update of a bitcast view", "Update the Ref in its own dtype.")

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        own, parents = dtypes.bits(self.dtype), dtypes.bits(self.parent.dtype)
        if own == parents:
            return cx.bitcast(self.parent.read(cx, window, volatile), self.dtype)
        if own < parents:
            words, shift = self._containing(cx, window)
            word = self._word(cx, self.parent.read(cx, words, volatile))
            return _from_bits(cx, cx.apply("shr", word, shift), self.dtype)
        word = self._word(cx, cx.constant(0, dtypes.UINT32))
        for shift_by, piece in self._pieces(window):
            field = self._word(cx, self.parent.read(cx, piece, volatile))
            word = cx.apply("or", word, cx.apply("shl", field, shift_by))
        return _from_bits(cx, word, self.dtype)

    def write(self, cx: Converter, window: Window, value: Value) -> None:
        own, parents = dtypes.bits(self.dtype), dtypes.bits(self.parent.dtype)
        if own == parents:
            self.parent.write(cx, window, cx.bitcast(value, self.parent.dtype))
        elif own > parents:
            for shift_by, piece in self._pieces(window):
                field = cx.apply("shr", self._word(cx, value), shift_by)
                self.parent.write(cx, piece, _from_bits(cx, field, self.parent.dtype))
        else:
            # Lanes may share a word, so each field of the words gets a pass of its own.
            words, shift = self._containing(cx, window)
            for shift_by in range(0, parents, own):
                mine = cx.apply("eq", shift, shift_by)
                chosen = replace(words, mask=mine if window.mask is None else cx.apply("and", window.mask, mine))
                others = (1 << parents) - 1 - (((1 << own) - 1) << shift_by)
                with cx.updating():
                    kept = cx.apply("and", self._word(cx, self.parent.read(cx, chosen)), others)
                word = cx.apply("or", kept, cx.apply("shl", self._word(cx, value), shift_by))
                self.parent.write(cx, chosen, _from_bits(cx, word, self.parent.dtype))

    @property
    def _word_type(self) -> DType:
        return dtypes.integer(max(32, dtypes.bits(self.dtype), dtypes.bits(self.parent.dtype)), signed=False)

    def _word(self, cx: Converter, x: Value) -> Value:
        return cx.convert(cx.bitcast(x, dtypes.integer(dtypes.bits(x.dtype), signed=False)), self._word_type)

    def _containing(self, cx: Converter, window: Window) -> tuple[Window, Value]:
        """The wider elements that hold the lanes, and each lane's first bit there."""
        *batch, row, column = window.index
        width = dtypes.bits(self.dtype)
        row, field = divide(cx, row, dtypes.bits(self.parent.dtype) // width, window.shape)
        shift = cx.index(field * width, extent(field, window.shape), self._word_type)
        return replace(window, index=(*batch, row, column)), shift

    def _pieces(self, window: Window) -> list[tuple[int, Window]]:
        """The narrower elements that make up the lanes, each with its first bit."""
        *batch, row, column = window.index
        width = dtypes.bits(self.parent.dtype)
        count = dtypes.bits(self.dtype) // width
        return [(n * width, replace(window, index=(*batch, row * count + n, column))) for n in range(count)]


def bitcast_view(cx: Converter, view: View, dtype: DType) -> View:
    if any(kind_of(jax.core.ShapedArray((), x)) != "plain" for x in (view.dtype, dtype)):
        raise cx.unsupported(f"A view of {view.dtype} as {dtype}", "Pass the parts as real arrays.")
    shape, old, new = view.shape, dtypes.bits(view.dtype), dtypes.bits(dtype)
    if dtypes.BOOL in (view.dtype, dtype) or (old != new and (len(shape) < 2 or shape[-2] * old % new)):
        raise SpecError(
            f"{view.name}, which is {view.dtype}{list(shape)}, cannot be viewed as {dtype}.",
            cx.loc,
            cause="A bitcast takes numbers, and a change of width rescales the second-last axis.",
            fix="Reshape the Ref so that this axis holds a whole number of the new elements.",
        )
    if old != new:
        shape = (*shape[:-2], shape[-2] * old // new, shape[-1])
    return Bitcast(view.name, shape, dtype, view)


def _from_bits(cx: Converter, word: Value, dtype: DType) -> Value:
    return cx.bitcast(cx.convert(word, dtypes.integer(dtypes.bits(dtype), signed=False)), dtype)
