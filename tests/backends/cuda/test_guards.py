"""Guards have the sign that exact arithmetic gives them, whatever their integers hold."""

import itertools

import numpy as np
import pytest

from tilax.backends.cuda import simulator
from tilax.backends.cuda.lower import lower
from tilax.ir import Affine, Window, lane

GUARDS = [
    lambda x, y, position: y - x - 1,
    lambda x, y, position: x + y,
    lambda x, y, position: 4 * x - 4 * y + position - 3,
    lambda x, y, position: x - 1_760_000_000_000_000_001,
    lambda x, y, position: x - (2**62 + 1),
    lambda x, y, position: 2**63 - 1 - x - position,
    lambda x, y, position: 3 * x - 2**65,
    lambda x, y, position: 9 - position - 1024 * x,
    lambda x, y, position: 2**70 * x - (2**70 + 1) * y,
    lambda x, y, position: 2**61 * position - y,
]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32])
def test_a_guard_on_extreme_integers_is_exact(kernel_of, dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    now = 1_760_000_000_000_000_000
    numbers = {lowest, lowest + 1, -1, 0, 1, 2**32, now, now + 1, 2**62, 2**62 + 1, 2**63, highest - 1, highest}
    pairs = list(itertools.product(sorted(n for n in numbers if lowest <= n <= highest), repeat=2))

    def body(b, xs, ys, one):
        x, y = Affine.of(b.load(xs)), Affine.of(b.load(ys))
        return [b.load(one, Window(xs.shape, (), (guard(x, y, lane(0)),))) for guard in GUARDS]

    inputs = [*np.array(pairs, dtype).T.copy(), np.array(1, np.int32)]
    kernel = kernel_of(body, inputs)
    for n, got in enumerate(simulator.run(kernel, lower(kernel, 90), inputs)):
        want = [GUARDS[n](x, y, position) >= 0 for position, (x, y) in enumerate(pairs)]
        np.testing.assert_array_equal(got, want, err_msg=f"guard {n}")
