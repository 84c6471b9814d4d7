"""Value range analysis for the integers of a launch, which decides where 32 bits are enough."""

from collections.abc import Mapping

from tilax.analysis.facts import Facts
from tilax.analysis.inequalities import Range
from tilax.ir import Affine, Block, DType, Lane, Shape, Value, dtypes


def fits(span: Range, dtype: DType) -> bool:
    lowest, highest = dtypes.limits(dtype)
    return lowest <= span[0] and span[1] <= highest


class Ranges:
    """What `Facts` has found once a walk is over. It holds in every lane but those of the padding."""

    def __init__(self, block: Block, known: Mapping[Value, Range]) -> None:
        self._facts = Facts()
        for value, span in known.items():
            self._facts.declare(value, span)
        self._facts.learn_all(block)

    def of(self, value: Value) -> Range:
        (low, high), (lowest, highest) = self._facts.range_of(value), dtypes.limits(value.dtype)
        return max(low, lowest), min(high, highest)

    def range(self, expression: Affine, shape: Shape = ()) -> Range:
        low = high = expression.constant
        for atom, n in expression.terms:
            ends = [n * end for end in ((0, shape[atom.axis] - 1) if isinstance(atom, Lane) else self.of(atom))]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def proves(self, guard: Affine, shape: Shape = ()) -> bool:
        return self.range(guard, shape)[0] >= 0
