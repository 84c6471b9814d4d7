"""Where the chunks of a dimension end up: in an effect, or in a total that grows a chunk at a time."""

from dataclasses import dataclass
from functools import cached_property

from tilax.analysis.axes import Part, operand_parts
from tilax.analysis.dataflow import Dataflow
from tilax.analysis.rematerialise import ChunkSlice, chunk_slice
from tilax.ir import Buffer, Op, Value, dtypes, ops
from tilax.ir.functions import Combiner


@dataclass(frozen=True, eq=False)
class Root:
    flow: Dataflow
    op: Op
    axis: int
    place: Op  # What a loop over the chunks replaces.

    @property
    def terms(self) -> list[Part]:
        return operand_parts(self.op, self.axis) or []

    @cached_property
    def slice(self) -> ChunkSlice:
        """What each trip of that loop computes again."""
        return chunk_slice(self.flow, self.terms, self.place, self.axis)

    @property
    def writes(self) -> set[Buffer]:
        return {self.op.buffer} if isinstance(self.op, ops.Access) else set()


@dataclass(frozen=True, eq=False)
class Total(Root):
    """`place` computes `start` combined with the reduction of `op` along `axis`."""

    op: ops.Reduce | ops.Dot
    place: ops.Reduce | ops.Dot | ops.Elementwise
    start: Value | None

    @property
    def combiner(self) -> Combiner:
        return self.op.combiner if isinstance(self.op, ops.Reduce) else "add"

    @property
    def result(self) -> Value:
        return self.place.result

    @property
    def terms(self) -> list[Part]:
        return super().terms[:2]


def find_root(flow: Dataflow, op: Op, axis: int) -> Root:
    """A total takes in the op that combines it with an earlier one, if nothing else uses the reduction."""
    if not isinstance(op, ops.Reduce | ops.Dot):
        return Root(flow, op, axis, op)
    alone = Total(flow, op, axis, op, op.acc if isinstance(op, ops.Dot) else None)
    if alone.combiner == "mul" and dtypes.is_float(op.result.dtype):
        return alone  # The earlier total times the first chunks may overflow, where the whole product does not.
    match flow.users[op.result]:
        case [ops.Elementwise(result, function, operands) as user] if (
            alone.start is None
            and function == alone.combiner
            and result.shape == op.result.shape
            and flow.block[user] is flow.block[op]
        ):
            return Total(flow, op, axis, user, operands[operands[0] is op.result])
    return alone
