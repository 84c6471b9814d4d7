"""An output that serves as scratch is copied for each step only if every step overwrites it first."""

import numpy as np
import pytest
from support.passes import CPU, assert_same_results, block, build, grid, when

from tilax.ir import Affine, Window, verify
from tilax.ir.dtypes import INT32
from tilax.passes.privatise import privatise_outputs
from tilax.passes.simplify import simplify

COUNTS = np.int32([2, 1, 0])


def always(b, count, step, start):
    start(1)
    step()


def in_either_branch(b, count, step, start):
    b.branch(b.apply("eq", count, 1), lambda: start(1), lambda: start(2))
    step()


def in_one_branch(b, count, step, start):
    when(b, "eq", count, 1, lambda: start(1))
    step()


def in_a_loop_that_may_not_run(b, count, step, start):
    b.loop(0, count, lambda _: always(b, count, step, start))


def after_a_read(b, count, step, start):
    step()
    start(1)


@pytest.mark.parametrize(
    ("order", "is_private"),
    [
        (always, True),
        (in_either_branch, True),
        (in_one_branch, False),
        (in_a_loop_that_may_not_run, False),
        (after_a_read, False),
    ],
)
def test_the_last_step_leaves_what_it_would_have(order, is_private):
    def body(b, counts, work, out):
        def program(i):
            def step():
                b.store(work, None, b.apply("mul", b.load(work), b.load(out, block(out, (1, 4), i, 0))))
                b.store(out, block(out, (1, 4), i, 0), b.load(work))

            count = b.load(counts, Window((), (Affine.of(i),)))
            order(b, count, step, lambda n: b.store(work, None, b.index(Affine.of(i) + n, (), INT32)))

        grid(b, (3,), program)

    kernel = build(body, (3,), (1, 4), (3, 4), outputs=2)
    private = privatise_outputs(kernel)
    verify(private)
    assert (private is not kernel) == is_private
    inputs = [COUNTS, np.full((1, 4), 5, np.int32), np.arange(12, dtype=np.int32).reshape(3, 4)]
    assert_same_results(kernel, simplify(private, CPU), inputs)
