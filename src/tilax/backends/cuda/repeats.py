"""Load folding for `jnp.tile` and `jnp.repeat`: the tile comes straight from its operand, so any chunk of it can.

    %0: [512, 128] = load @x[l0, l1]
    %1: [512, 4, 128] = reindex %0[l0, l2]      =>      %3: [1, 512] = rem (index l1), 128
    %2: [512, 512] = reshape %1                         %2: [512, 512] = load @x[l0, %3]

Sound where the kernel never writes the operand, since the load is then rematerialised.
"""

from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser
from tilax.ir import Affine, Builder, Kernel, Op, Shape, Value, Window, dtypes, lanes, ops, traverse
from tilax.ir.builder import extent
from tilax.ir.rewrite import rewrite

_LEAST_LANES = 4096  # A smaller tile is never cut, and is cheaper to repeat in registers.


def load_repeats(kernel: Kernel) -> Kernel:
    views = {op.result: op for op in traverse.walk(kernel.body) if isinstance(op, ops.Load | ops.Reindex)}

    def rule(b: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Reshape) or op.result.size <= _LEAST_LANES:
            return None
        copies, trial, shape = views.get(op.source), Builder(op.loc), op.result.shape
        if not isinstance(copies, ops.Reindex) or copies.source.size >= op.result.size:
            return None
        again = Rematerialiser(trial, views, kernel.read_only, lambda value, _: not value.shape)
        try:
            loaded = again.value(op.source, Window(shape, _split_lanes(trial, shape, op.source.shape)))
        except CannotRematerialise:
            return None
        b.ops += trial.ops
        return b.broadcast(loaded, shape)

    return rewrite(kernel, rule)


def _split_lanes(b: Builder, merged: Shape, shape: Shape) -> tuple[Affine, ...]:
    """Where each lane of `merged` lies in `shape`, if a reshape from that only merges neighbouring axes."""
    sizes, index = list(shape), list[Affine]()
    for position, size in zip(lanes(merged), merged, strict=True):
        stride = size
        while stride > 1:
            if stride % (part := sizes.pop(0)):
                raise CannotRematerialise
            is_first, stride = stride == size, stride // part
            digit = b.apply("div", b.index(position, extent(position, merged), dtypes.INT32), stride)
            index.append(Affine.of(digit if is_first else b.apply("rem", digit, part)))
    return (*index, *(Affine() for _ in sizes))
