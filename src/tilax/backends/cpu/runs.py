"""Index-set splitting at run time: a row is cut into runs of lanes in which its indices are linear.

    %i = add %start, l0                          for each run, from its %first lane on
    %p = select (lt %i, 0), (add %i, %n), %i  =>   %p = the same ops on scalars, at %first
    load @x[%p]                                    end the run where %i wraps or changes its sign
                                                   load @x[%p + l0 - %first]

So a gather becomes a contiguous access, a quotient a scalar, and a bounds check one test for each run.

Always sound. A run starts with the values that its first lane has, and ends before the first lane in which an op might
leave its line. A load is made once for a run only if the nest does not write its buffer. Where the stride was a guess,
as in a clamp, runs may be single lanes, and those take the loop as it was.
"""

from dataclasses import replace

from tilax.backends.cpu import statements
from tilax.backends.cpu.lines import Lines
from tilax.backends.cpu.statements import BeginRun, Choice, EndRun, LoopNest, Region, Scan, Strips
from tilax.backends.cpu.strides import SHORTEST_RUN, Strides, integer_constants, is_vector
from tilax.ir import Block, Builder, Op, Value, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import rewrite, update


def split_into_runs(body: Block) -> Block:
    constants = integer_constants(list(statements.walk(body)))

    def rule(_: Builder, op: Op) -> Op | None:
        if isinstance(op, Strips):
            return update(op, body=rewrite(op.body, rule))
        if not isinstance(op, LoopNest) or op.scalar or not op.shape or op.shape[-1] < SHORTEST_RUN:
            return None
        strides = Strides(constants)
        written = {region.buffer for region, writes in statements.accesses(op) if writes}
        for inner in op.ops:
            if not (isinstance(inner, ops.Load) and inner.buffer in written):
                strides.learn(inner)
        if any(isinstance(x, Scan) for x in op.ops) or not any(_gains(x, strides) for x in op.ops):
            return None
        remark("done", "These indices are linear in runs of lanes, which need no gather.", op.loc)
        return _split(op, strides)

    return rewrite(body, rule)


def _gains(op: Op, strides: Strides) -> bool:
    match op:
        case ops.Assert():
            return all(strides.of(value) is not None for value in traverse.operands(op))
        case ops.Load() | ops.Store() | ops.Atomic():
            vectors = [x for x in Region(op.buffer, op.window.index).offset.values if is_vector(x)]
            others = [x for x in vectors if strides.of(x) is None]
            return len(others) < len(vectors) and all(x in strides.clustered for x in others)
        case ops.Elementwise(function="div" | "rem", operands=(_, divisor)):
            return divisor not in strides.constants and is_vector(op.result) and strides.of(op.result) is not None
    return False


def _split(nest: LoopNest, strides: Strides) -> LoopNest:
    inner = [op for op in nest.ops if statements.is_effect(op) or is_vector(traverse.results(op)[0])]
    outer = [op for op in nest.ops if op not in inner]
    lines = Lines(nest, strides)
    effects = [op for op in inner if statements.is_effect(op)]
    if len(effects) == 1 and isinstance(check := effects[0], ops.Assert) and _gains(check, strides):
        lines.take(lines.of_check(check))
        lines.emit(traverse.map_operands(check, lambda value: lines.of(value).start))
        loop = []
    else:
        loop = statements.live_ops(inner, set(), lambda op: _in_run(op, lines))
    closing = EndRun(lines.end(), Block(ops=tuple(inner)) if lines.is_guess and loop else None)
    setup = statements.live_ops(
        [*lines.ops, closing], {value for op in loop for value in traverse.operands(op)}, lambda op: [op]
    )
    return replace(nest, ops=(*outer, BeginRun(lines.first), *setup, *loop))


def _in_run(op: Op, lines: Lines) -> list[Op]:
    is_costly = isinstance(op, ops.Load) or (isinstance(op, ops.Elementwise) and op.function in ("div", "rem"))
    if is_costly and lines.strides.of(result := traverse.results(op)[0]) is not None:
        line = lines.take(lines.of(result))
        if not line.stride:
            return [ops.Elementwise(result, "convert", (line.start,))]
        steps = ops.Index(Value(result.shape, result.dtype), lines.distance * line.stride)
        return [steps, ops.Elementwise(result, "add", (line.start, steps.result))]
    return [statements.map_expressions(op, lines.linear) if isinstance(op, ops.Access | Choice) else op]
