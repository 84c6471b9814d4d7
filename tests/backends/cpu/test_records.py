"""Short rows in memory become long ones, and back, without gathers."""

import numpy as np
import pytest
from backends.cpu.standalone import every_machine
from support.passes import build

from tilax.backends import cpu
from tilax.backends.cpu import statements
from tilax.backends.cpu.isa import ISAS
from tilax.ir import Affine, Window, lanes


def there_and_back(b, source, target, window):
    """The two sides must not cancel, so each field is changed in its own way between them."""
    rank = len(window.shape)
    rows = b.transpose(b.load(source, window), [*range(1, rank), 0])
    changed = b.apply("add", rows, b.index(lanes(rows.shape)[0] * 100, rows.shape, rows.dtype))
    b.store(target, window, b.transpose(changed, [rank - 1, *range(rank - 1)]))


def in_blocks(b, source, target, record):
    """Two blocks of 19 records, of which the second overhangs."""

    def block(number):
        row, *fields = lanes((19, *record))
        row += Affine.of(number) * 19
        there_and_back(b, source, target, Window((19, *record), (row, *fields), (source.shape[0] - 1 - row,)))

    b.loop(0, 2, block)


@every_machine
def test_records_of_each_kind(machine):
    records = [(3,), (2, 2), (5,), (3, 3), (3, 1, 7)]
    shapes = [(30, *record) for record in records] + [(30, 4, 4)]

    def body(b, *buffers):
        sources, targets = buffers[: len(shapes)], buffers[len(shapes) :]
        for source, target, record in zip(sources, targets, records, strict=False):
            in_blocks(b, source, target, record)
        there_and_back(b, sources[-1], targets[-1], Window.whole((30, 3, 3)))  # Its fields are not adjacent.

    rng = np.random.default_rng(0)
    machine.agrees(
        build(body, *shapes * 2, outputs=len(shapes)), [rng.integers(0, 99, x, np.int32) for x in shapes * 2]
    )


@pytest.mark.parametrize(("record", "transposes"), [((3,), 0), ((3, 3), 2)])
def test_the_fields_of_a_record_are_transposed_as_one_axis(record, transposes):
    shape = (32, *record)
    kernel = build(lambda b, x, out: there_and_back(b, x, out, Window.whole(shape)), shape, shape)
    lowered = cpu.to_statements(kernel, ISAS["avx2"])
    assert sum(isinstance(op, statements.Transpose) for op in statements.walk(lowered.body)) == transposes
    source = cpu.generate(kernel, ISAS["avx2"])
    assert "gather" not in source and "scatter" not in source
