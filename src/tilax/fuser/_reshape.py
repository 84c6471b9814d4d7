"""The block of a reshaped array that holds the same elements as a block of the original."""

from collections.abc import Sequence

from tilax.fuser._blocks import Block, Span, whole
from tilax.fuser._positions import is_multiple, quotient, remainder
from tilax.ir.values import reshape_groups


def reshaped(block: Block, old: Sequence[int], new: Sequence[int]) -> Block | None:
    """The same elements as a block of the shape `new`. None if they do not form a rectangle at every point."""
    if 0 in old or any(length == 1 and not span.covers(1) for span, length in zip(block, old, strict=True)):
        return None
    result = list(whole(new))
    for sources, targets in reshape_groups(old, new):
        spans: list[Span] | None = [block[sources[0]]]
        if len(sources) > 1 or len(targets) > 1:
            run = _merged([block[k] for k in sources], [old[k] for k in sources])
            spans = _divided(run, [new[k] for k in targets]) if run else None
        if spans is None:
            return None
        for axis, span in zip(targets, spans, strict=True):
            result[axis] = span
    return tuple(result)


def _merged(spans: Sequence[Span], lengths: Sequence[int]) -> Span | None:
    """The block as one run of the flattened axes."""
    if not all(span.is_plain for span in spans):
        return None
    start, size = spans[0].start, spans[0].size
    for span, length in zip(spans[1:], lengths[1:], strict=True):
        if not (span.covers(length) or (size == 1 and span.is_aligned and length % span.size == 0)):
            return None
        start, size = start * length + span.start, size * span.size
    return Span(size, start)


def _divided(run: Span, lengths: Sequence[int]) -> list[Span] | None:
    *outer, length = lengths
    if not outer:
        return [run]
    if run.size % length == 0 and is_multiple(run.start, length):
        rest, last = Span(run.size // length, quotient(run.start, length)), Span(length)
    elif length % run.size == 0 and run.is_aligned:
        count = length // run.size
        rest, last = Span(1, quotient(run.index, count)), Span(run.size, remainder(run.index, count) * run.size)
    else:
        return None
    spans = _divided(rest, outer)
    return spans and [*spans, last]
