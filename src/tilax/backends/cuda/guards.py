"""Keeping guards from overflowing 64 bits, so that a wild index cannot wrap into range.

A guard is in exact arithmetic, and only its sign matters. One that may be too large is replaced by a smaller one
that has the same sign for every value of its atoms.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tilax.analysis.inequalities import Range
from tilax.backends.cuda.ranges import Ranges
from tilax.ir import Affine, Atom, Block, Builder, Lane, Op, Shape, Value, dtypes, ops
from tilax.ir.builder import extent
from tilax.ir.rewrite import rewrite

_LARGEST = 2**62  # For the magnitudes of all terms together, so that the printer may add up any of them.
_DIGIT = 24  # Bits. Thousands of products of two digits fit in 64, and a lane is one digit.


def clamp_guards(block: Block, known: Mapping[Value, Range]) -> Block:
    ranges = Ranges(block, known)

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, ops.Access | ops.Reindex):
            return None
        guards = tuple(_shrunk(b, guard, op.window.shape, ranges) for guard in op.window.guards)
        b.emit(replace(op, window=replace(op.window, guards=guards)))
        return ()

    return rewrite(block, rule)


def _shrunk(b: Builder, guard: Affine, shape: Shape, ranges: Ranges) -> Affine:
    if guard.is_constant:
        return Affine.of(max(-1, min(guard.constant, 0)))
    reach = {atom: max(map(abs, ranges.span(Affine.of(atom) * n, shape))) for atom, n in guard.terms}
    total = sum(reach.values()) + abs(guard.constant)
    if total <= _LARGEST:
        return guard
    wild = max(reach, key=reach.__getitem__)
    others, step = total - reach[wild], abs(guard.coefficient(wild))
    if isinstance(wild, Lane) or 2 * others + step > _LARGEST:
        return _top_digit(b, guard, shape)
    # Past this limit, one atom outweighs all the other terms.
    limit = others // step + 1
    lowest, highest = dtypes.limits(wild.dtype)
    clamped = b.apply("min", wild, min(limit, highest))
    if lowest < -limit:
        clamped = b.apply("max", clamped, -limit)
    return guard + (Affine.of(clamped) - wild) * guard.coefficient(wild)


def _top_digit(b: Builder, guard: Affine, shape: Shape) -> Affine:
    """`guard` divided by a power of two and rounded down, by long multiplication and addition."""
    columns: dict[int, Affine] = defaultdict(Affine)
    terms = [(_digits_of_atom(b, atom), n) for atom, n in guard.terms]
    for digits, n in (*terms, ([Affine.of(1)], guard.constant)):
        for i, digit in enumerate(digits):
            for j, factor in enumerate(_digits_of_number(n)):
                columns[i + j] += digit * factor
    total = columns[0]
    for place in range(1, len(columns)):
        carry = b.apply("sar", b.index(total, extent(total, shape)), _DIGIT)
        total = columns[place] + carry
    return total


def _digits_of_number(n: int) -> list[int]:
    """Lowest first, each with the sign of `n`."""
    sign = -1 if n < 0 else 1
    return [sign * ((abs(n) >> place) % 2**_DIGIT) for place in range(0, abs(n).bit_length(), _DIGIT)]


def _digits_of_atom(b: Builder, atom: Atom) -> list[Affine]:
    """Lowest first. Only the last may be negative."""
    if isinstance(atom, Lane):
        return [Affine.of(atom)]
    shift = "sar" if dtypes.is_signed(atom.dtype) else "shr"
    *low, top = (b.apply(shift, atom, place) for place in range(0, dtypes.bits(atom.dtype), _DIGIT))
    return [*(Affine.of(b.apply("and", x, 2**_DIGIT - 1)) for x in low), Affine.of(top)]
