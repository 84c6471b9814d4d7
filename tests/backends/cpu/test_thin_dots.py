"""A dot of a few rows reads its right operand once, where it lies."""

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.backends.cpu import arena
from tilax.ir import dtypes


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [((), 1, 203, 300), ((3,), 2, 64, 40), ((), 5, 99, 257), ((), 8, 128, 512), ((2,), 1, 5, 9)],
)
def test_a_computed_right_operand_is_never_stored(batch, rows, depth, columns):
    def body(b, x, y, start):
        right = b.apply("mul", b.convert(b.load(y), dtypes.FLOAT32), 2.0)
        return {"out": b.dot(b.load(x), right, dtypes.FLOAT32, b.load(start))}

    random = np.random.default_rng(0)
    forms = ((rows, depth), np.float32), ((depth, columns), np.int8), ((rows, columns), np.float32)
    inputs = [random.integers(-3, 4, (*batch, *shape)).astype(dtype) for shape, dtype in forms]
    kernel = build(body, inputs)
    Machine(cpu.native()).agrees(kernel, inputs)
    scratch = arena.lay_out(cpu.to_statements(kernel, cpu.native()).body, lambda _: False).size
    assert scratch <= 2 * (inputs[0].nbytes + inputs[2].nbytes) + 256
