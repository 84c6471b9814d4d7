"""Lowering of prints and asserts to records in a log, which the host reads once the launch is over.

assert %ok, "..."       =>      if any (not %ok): if first to fail, store the numbers in @log; stop
"""

from dataclasses import dataclass, replace

from tilax import formats
from tilax.analysis.axes import space
from tilax.analysis.effects import effects
from tilax.backends.cuda.dialect import Stop, fold, to_word
from tilax.errors import report_around
from tilax.ir import Affine, Block, Buffer, Builder, Op, Value, Window, dtypes, lanes, linearize, ops, traverse
from tilax.ir.rewrite import rewrite
from tilax.runtime import cuda_log
from tilax.runtime.cuda_log import Field, Site


@dataclass(frozen=True, slots=True)
class Log:
    buffer: Buffer
    sites: tuple[Site, ...]


def log_reports(block: Block) -> tuple[Block, Log | None]:
    reports = [op for op in traverse.walk(block) if isinstance(op, ops.Print | ops.Assert)]
    if not reports:
        return block, None
    prints = any(isinstance(op, ops.Print) for op in reports)
    buffer = Buffer("log", (cuda_log.RECORDS + prints * cuda_log.RECORD_WORDS,), dtypes.UINT64)
    if any(isinstance(op, ops.Assert) for op in reports):
        block = _abandon_waits(block, buffer)
    sites: list[Site] = []

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if isinstance(op, ops.Print):
            _record_line(b, buffer, len(sites), op)
            sites.append(Site("print", _fields(op.text, whole=True)))
        elif isinstance(op, ops.Assert):
            _record_fault(b, buffer, len(sites), op)
            before, after = report_around(op.summary, op.loc, op.fix, has_cause=bool(op.cause))
            sites.append(Site(op.kind, (before, *_fields(_flat(op.cause), whole=False), after)))
        else:
            return None
        return ()

    return rewrite(block, rule), Log(buffer, tuple(sites))


def _abandon_waits(block: Block, log: Buffer) -> Block:
    """A program that has failed will never release its lock or set its flag, so those that wait must stop too."""

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.While) or not effects(op.body.ops).synchronises:
            return None

        def body(*_: Value) -> tuple[Value, ...]:
            # An atomic, unlike a load, gives every thread of the program the same answer.
            has_failed = b.apply("ne", _add(b, log, cuda_log.FAULTS, 0), 0)
            b.branch(has_failed, lambda: b.emit(Stop("another program failed")))
            b.ops += op.body.ops
            return op.body.yields

        return replace(op, body=b.block(op.body.params, body))

    return rewrite(block, rule)


def _flat(cause: ops.Cause) -> ops.Text:
    """A record of the log has fixed fields, so each optional text is there, and says whether it applies."""
    texts = ((*part[1:], "\n(This applies: ", part[0], ".)") if isinstance(part, tuple) else (part,) for part in cause)
    return tuple(piece for text in texts for piece in text)


def _fields(text: ops.Text, *, whole: bool) -> tuple[str | Field, ...]:
    return tuple(
        part if isinstance(part, str) else Field(dtypes.widened(part.dtype).name, part.shape if whole else (), spec)
        for part, spec in formats.with_specs(text)
    )


def _words(b: Builder, text: ops.Text) -> list[Value]:
    values = (b.convert(part, dtypes.widened(part.dtype)) for part in text if isinstance(part, Value))
    return [b.convert(to_word(b, value), dtypes.UINT64) for value in values]


def _add(b: Builder, log: Buffer, word: int, amount: int) -> Value:
    return b.atomic("add", log, Window((), (Affine.of(word),)), b.constant(amount, log.dtype))


def _append(b: Builder, log: Buffer, start: Affine, site: int, words: list[Value]) -> None:
    for value in (b.constant(site, log.dtype), *words):
        index = start + linearize(lanes(value.shape), value.shape)
        b.store(log, Window(value.shape, (index,), (log.size - 1 - index,)), value)
        start += value.size


def _record_line(b: Builder, log: Buffer, site: int, op: ops.Print) -> None:
    words = _words(b, op.text)
    used = _add(b, log, cuda_log.USED, 1 + sum(value.size for value in words))
    _append(b, log, Affine.of(b.apply("min", used, log.size)) + cuda_log.RECORDS, site, words)


def _record_fault(b: Builder, log: Buffer, site: int, op: ops.Assert) -> None:
    shape = space(op)
    failed = b.apply("not", op.condition)
    if op.where is not None:
        failed = b.apply("and", failed, op.where)

    def describe() -> None:
        ranks = b.index(linearize(lanes(shape), shape), shape, dtypes.INT32)
        first = fold(b, "min", b.select(failed, ranks, b.constant(2**31 - 1, dtypes.INT32)))
        chosen, nothing = b.apply("eq", ranks, first), b.constant(0, log.dtype)
        words = [fold(b, "or", b.select(chosen, word, nothing)) for word in _words(b, _flat(op.cause))]
        _append(b, log, Affine.of(cuda_log.FAULT), site, words)

    def stop() -> None:
        b.branch(b.apply("eq", _add(b, log, cuda_log.FAULTS, 1), 0), describe)
        b.emit(Stop("a check failed"))

    b.branch(fold(b, "or", failed), stop)
