"""Running the passes under the interpreter's eye."""

import numpy as np

from tilax.backends.interpreter import interpret
from tilax.ir import Buffer, Builder, Kernel, Order, Window, lanes, ops, traverse
from tilax.ir.dtypes import INT32
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target

CPU, GPU = Target(can_stop=True), Target(can_stop=False)


def build(body, *shapes, outputs=1, dtype=INT32):
    """The kernel that `body(builder, *buffers)` emits. The last buffers are outputs, which start as inputs."""
    buffers = tuple(Buffer(f"b{n}", shape, dtype) for n, shape in enumerate(shapes))
    b = Builder()
    body(b, *buffers)
    return Kernel("test", buffers, buffers[-outputs:], ops.Block(ops=tuple(b.ops)))


def grid(b, sizes, body, orders=()):
    def nest(*point):
        axis = len(point)
        if axis == len(sizes):
            body(*point)
        else:
            order = orders[axis] if axis < len(orders) else Order.SEQUENTIAL
            b.loop(0, sizes[axis], lambda counter: nest(*point, counter), order=order, grid_axis=axis)

    nest()


def block(buffer, shape, *position):
    """The window of one block, guarded at the edges."""
    index = tuple(x + p for x, p in zip(lanes(shape), map(_scaled, position, shape), strict=True))
    return Window(shape, index, (*index, *(n - 1 - x for x, n in zip(index, buffer.shape, strict=True))))


def _scaled(position, size):
    return ops.Affine.of(position) * size


def when(b, function, x, y, body):
    b.branch(b.apply(function, b.index(x, (), INT32), b.index(y, (), INT32)), lambda: body() and ())


def find(root, kind):
    return [op for op in traverse.walk(root.body if isinstance(root, Kernel) else root) if isinstance(op, kind)]


def orders(kernel):
    return [loop.order.value for loop in find(kernel, ops.For)]


def assert_final_form(kernel):
    for loop in find(kernel, ops.For):
        assert loop.order is not Order.DECLARED
        nest = [inner for inner in find(loop, ops.For) if inner.order is Order.PARALLEL]
        if loop.order is Order.PARALLEL:
            assert not any(value.shape for value in traverse.free_values(loop))
            assert len(nest) == 1 or loop.body.ops == (nest[1],)
            assert all(loop.counter not in traverse.operands(inner) for inner in nest)


def assert_same_results(original, optimized, inputs):
    expected = interpret(original, inputs)
    for backwards in (False, True):
        for got, want in zip(interpret(optimized, inputs, reverse_parallel=backwards), expected, strict=True):
            np.testing.assert_array_equal(got, want)


def checked(kernel, target=CPU, inputs=None, **options):
    """Optimise, and check the result's form and meaning."""
    rng = np.random.default_rng(0)
    inputs = inputs or [rng.integers(0, 4, buffer.shape).astype(buffer.dtype) for buffer in kernel.inputs]
    optimized = optimize(kernel, target, verify_each=True, **options)
    assert_final_form(optimized)
    assert_same_results(kernel, optimized, inputs)
    return optimized


def checked_call(call, *args, target=CPU):
    """As `checked`, for the one kernel that `call(*args)` runs. Also returns its first output."""
    (kernel,) = trace_kernels(call, *args)
    optimized = checked(kernel, target, list(args))
    return optimized, interpret(optimized, args, reverse_parallel=True)[0]


def parallel_axes(kernel):
    return sorted({loop.grid_axis for loop in find(kernel, ops.For) if loop.order is Order.PARALLEL} - {None})
