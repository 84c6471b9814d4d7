"""What the tests of calls share."""

import jax

import tilax as pl


def in_kernel(function, *arrays, **options):
    """`function` of whole arrays, as a kernel computes it."""
    with jax.debug_key_reuse(False):
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), jax.eval_shape(function, *arrays))

    def kernel(*refs):
        values = function(*(ref[...] for ref in refs[: len(arrays)]))
        for ref, value in zip(refs[len(arrays) :], jax.tree.leaves(values), strict=True):
            ref[...] = value

    return pl.pallas_call(kernel, types, **options)(*arrays)
