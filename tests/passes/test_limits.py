"""Long kernels: the passes do work in proportion to their length, and refuse those past the limit."""

import sys

import pytest
from support.passes import CPU, build, grid, when

from tilax.errors import LimitError, Location
from tilax.ir import Affine, Window, lane
from tilax.ir.dtypes import INT32
from tilax.passes import optimize, refuse


def test_too_long_a_kernel_is_refused_at_the_line_that_repeats(monkeypatch):
    monkeypatch.setattr(refuse, "MOST_OPS", 1000)

    def body(b, out):
        x = b.load(out)
        with b.at(Location("model.py", 7)):
            for _ in range(1000):
                x = b.apply("add", x, x)
        b.store(out, None, x)

    with pytest.raises(LimitError, match=r"(?s)limit is 1,000.*model\.py:7.*pl\.loop"):
        optimize(build(body, (4,)), CPU)


def unrolled(steps):
    def body(b, x, out):
        def program(i):
            def row(n):
                return Window((4,), (Affine.of(i), Affine.of(n), lane(0)))

            def step(n):
                kept = b.allocate("kept", (4,), INT32)
                b.loop(0, 3, lambda k: b.store(kept, None, b.apply("add", b.load(kept), b.load(x, row(k)))))
                when(b, "eq", i, n % 2, lambda: b.store(out, row(n), b.load(kept)))

            for n in range(steps):
                step(n)

        grid(b, (2,), program)

    return build(body, (2, steps, 4), (2, steps, 4))


def calls_to_optimize(kernel):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        optimize(kernel, CPU)
    finally:
        sys.setprofile(None)
    return count


def test_work_grows_linearly():
    assert calls_to_optimize(unrolled(80)) < 5 * calls_to_optimize(unrolled(20))
