"""How work is shared out on a CPU: there is enough for many threads, and their number changes no result."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.cpu.standalone import Machine
from support.task_kernels import KERNELS, attend, whole
from support.tiled_kernels import F32, I32, assert_same_results, attention, build, find, matmul, trips

import tilax as pl
from tilax.backends import cpu
from tilax.backends.cpu.tiling import split_for_tasks
from tilax.ir import Affine, Order, Window, ops, traverse, verify
from tilax.launch.primitive import trace_kernels
from tilax.tiling.dimensions import op_costs, trip_count
from tilax.tiling.nests import map_nests
from tilax.tools import suite

THREADS = 64


def traced(name):
    run, shapes, _ = KERNELS[name]
    (kernel,) = trace_kernels(run, *(jax.ShapeDtypeStruct(shape, F32) for shape in shapes))
    return kernel


def task_counts(kernel):
    """The tasks of each nest that does a notable part of the work. The nests must do nearly all of it."""
    verify(kernel)
    costs, nests = op_costs(kernel.body), []
    map_nests(kernel, nests.append)
    shares = [sum(costs[op] for op in op_costs(nest[0].body)) / sum(costs.values()) for nest in nests]
    assert sum(shares) > 0.9  # The calling thread copies a tile that a serial loop carries.
    return [math.prod(map(trip_count, nest)) for nest, share in zip(nests, shares, strict=True) if share > 0.05]


@pytest.mark.parametrize("name", suite.KERNELS)
def test_each_kernel_of_the_suite_has_a_task_for_each_of_many_threads(name):
    case = suite.KERNELS[name](suite.Workload("cpu", abstract=True))
    for kernel in trace_kernels(case.kernel, *case.inputs):
        assert min(task_counts(cpu.optimize(kernel, THREADS))) >= THREADS


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_with_few_programs_still_has_many_tasks(name):
    assert min(task_counts(cpu.optimize(traced(name), THREADS))) >= THREADS // 2


QUICK = ("wide dot", "turned", "scale and sum", "long dot", "attention")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in KERNELS])
def test_results_are_right_and_the_same_to_the_bit_for_any_number_of_threads(name):
    _, shapes, meaning = KERNELS[name]
    kernel, rng = traced(name), np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    operands = inputs + [np.ones(buffer.shape, F32) for buffer in kernel.inputs[len(inputs) :]]
    first, *others = (Machine(cpu.native()).run(cpu.optimize(kernel, n), operands) for n in (1, 2, THREADS))
    for got, want in zip(first, jax.tree.leaves(meaning(*inputs)), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
    for outputs in others:
        assert [x.tobytes() for x in outputs] == [x.tobytes() for x in first]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cross-entropy", "attention-tpu", "block-sparse", "scan"])
def test_narrow_cuts_of_the_suite_change_no_bit(name):
    case = suite.KERNELS[name](suite.Workload("cpu"))
    (kernel,) = trace_kernels(case.kernel, *case.inputs)
    inputs = [np.asarray(x) for x in case.inputs]
    one, many = (Machine(cpu.native()).run(cpu.optimize(kernel, n), inputs) for n in (1, THREADS))
    assert [x.tobytes() for x in one] == [x.tobytes() for x in many]


def scratch_of_a_thread(function, *shapes):
    run, *_ = whole(function, *shapes)
    (kernel,) = trace_kernels(run, *(jax.ShapeDtypeStruct(shape, F32) for shape in shapes))
    source = cpu.generate(cpu.optimize(kernel, 1), cpu.native())
    return sum(map(int, re.search(r"TX_ABI_VERSION, (\d+), (\d+)", source).groups()))


@pytest.mark.parametrize("head", [64, 128])
def test_attention_in_one_block_needs_little_scratch(head):
    assert scratch_of_a_thread(attend, *[(8192, head)] * 3) < 4e6


def test_scores_that_would_be_computed_twice_keep_whole_rows():
    def weights(q, k):
        return jax.nn.softmax(q @ k.T)

    assert 256 * 8192 * 4 < scratch_of_a_thread(weights, *[(8192, 64)] * 2) < 4 * 256 * 8192 * 4


def test_the_longest_programs_start_first():
    def body(b, i, x, out):
        def step(k, total):
            return [b.apply("add", b.apply("mul", total, 3), b.load(x, Window((), (Affine.of(k),))))]

        b.store(out, Window((), (i,)), b.loop(0, i + 1, step, [b.constant(0, I32)])[0])

    kernel = build(body, [((9,), I32)], [((9,), I32)], (9,))
    optimized = cpu.optimize(kernel, 2)
    programs, steps = find(optimized, ops.For)
    assert steps.upper.coefficient(programs.counter) == -1
    assert_same_results(kernel, optimized)


def test_a_small_kernel_is_left_whole():
    kernel = build(
        lambda b, x, out: b.store(out, None, b.reduce("add", b.load(x), [0])), [((4096,), F32)], [((1,), F32)]
    )
    assert not find(cpu.optimize(kernel, THREADS), ops.For)


def square(body, outputs=1, side=16):
    return build(body, [((side, side), I32)], [((side, side), I32)] * outputs)


def test_tasks_keep_dots_wide():
    split = split_for_tasks(matmul(1024, 1024, 1024, dtype=F32), 64)
    assert [dot.result.shape for dot in find(split, ops.Dot)] == [(128, 128)]


def test_tasks_are_not_made_when_there_are_enough_or_they_would_be_tiny():
    assert trips(split_for_tasks(matmul(4096, 512, 4096), 16), Order.PARALLEL) == [8, 8]
    assert trips(split_for_tasks(square(lambda b, x, out: b.store(out, None, b.load(x))), 64), Order.PARALLEL) == []


def test_tasks_take_rows_of_a_softmax_and_never_its_columns():
    def body(b, x, out):
        weights = b.apply("exp", b.load(x))
        b.store(out, None, b.apply("div", weights, b.reduce("add", weights, [1])))

    split = split_for_tasks(build(body, [((8, 65536), F32)], [((8, 65536), F32)]), 64)
    assert [store.window.shape for store in find(split, ops.Store)] == [(1, 65536)]


def test_tasks_take_the_queries_of_attention():
    kernel = attention(512, 512, 16)
    split = split_for_tasks(kernel, 4)
    assert math.prod(trips(split, Order.PARALLEL)) == 4
    assert_same_results(kernel, split, 1e-5)


def test_no_cut_for_threads_leaves_a_turned_axis_shorter_than_a_vector():
    def kernel(x_ref, out_ref):
        def step(t, state):
            out_ref[:, t] = state = jnp.exp(state) + x_ref[:, t]
            return state

        jax.lax.fori_loop(0, 4096, step, jnp.zeros(64))

    x = np.zeros((64, 4096), np.float32)
    (traced,) = trace_kernels(pl.pallas_call(kernel, x), x)
    computed = (op for op in traverse.walk(cpu.optimize(traced, 64).body) if isinstance(op, ops.Elementwise))
    assert [op.result.shape for op in computed if op.function == "exp"] == [(16,)]
