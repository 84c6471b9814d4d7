"""Loading a repeated tile straight from its operand, so that any chunk of it can be made with no workspace.

    %0: [512, 128] = load @x[l0, l1]
    %1: [512, 4, 128] = reindex %0[l0, l2]      =>      %3: [1, 512] = rem (index l1), 128
    %2: [512, 512] = reshape %1                         %2: [512, 512] = load @x[l0, %3]

That is `jnp.tile`. `jnp.repeat` divides instead. Sound where the kernel never writes the operand, and the load has
no mask or other tile among its operands.
"""

from dataclasses import replace

from tilax.ir import Affine, Builder, Kernel, Lane, Op, Shape, Window, dtypes, lanes, ops, traverse
from tilax.ir.builder import extent
from tilax.ir.rewrite import replace_ops

_LEAST_LANES = 4096  # A smaller tile is never cut, and is cheaper to repeat in registers.


def load_repeats(kernel: Kernel) -> Kernel:
    definitions, replacements = traverse.definitions(kernel.body), dict[Op, list[Op]]()
    read_only = set(kernel.inputs) - set(kernel.outputs)
    for op in traverse.walk(kernel.body):
        if not isinstance(op, ops.Reshape) or op.result.size <= _LEAST_LANES:
            continue
        copies = definitions.get(op.source)
        if not (isinstance(copies, ops.Reindex) and copies.window.is_total and copies.source.size < op.result.size):
            continue
        load = definitions.get(copies.source)
        if not isinstance(load, ops.Load) or load.volatile or load.buffer not in read_only:
            continue
        if any(value.shape for value in (*traverse.operands(load), *traverse.operands(copies)[1:])):
            continue
        b = Builder(op.loc)
        if (index := _split_lanes(b, op.result.shape, op.source.shape)) is not None:
            window = _seen_through(_seen_through(load.window, copies.window), Window(op.result.shape, index))
            replacements[op] = [*b.ops, replace(load, result=op.result, window=window)]
    return replace(kernel, body=replace_ops(kernel.body, replacements)) if replacements else kernel


def _split_lanes(b: Builder, merged: Shape, shape: Shape) -> tuple[Affine, ...] | None:
    """Where each lane of `merged` lies in `shape`, if a reshape from that only merges neighbouring axes."""
    sizes, index = list(shape), list[Affine]()
    for position, size in zip(lanes(merged), merged, strict=True):
        stride = size
        while stride > 1:
            if stride % (part := sizes.pop(0)):
                return None
            is_first, stride = stride == size, stride // part
            digit = b.apply("div", b.index(position, extent(position, merged), dtypes.INT32), stride)
            index.append(Affine.of(digit if is_first else b.apply("rem", digit, part)))
    return (*index, *(Affine() for _ in sizes))


def _seen_through(window: Window, view: Window) -> Window:
    composed = window.map_expressions(
        lambda x: x.substitute(lambda a: view.index[a.axis] if isinstance(a, Lane) else a)
    )
    return replace(composed, shape=view.shape)
