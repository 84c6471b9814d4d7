"""Kernels that loop over small tiles: forces in three dimensions, and the factors of many small matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

import tilax as pl
from tilax.timing.measure import Case
from tilax.tools.suite.workload import Ref, Workload, on_cpu


def n_body(work: Workload) -> Case:
    """The pull of every body on each. The last axis holds three coordinates, and the sum is over the middle one."""
    bodies, block = work.pick((32, 16), (2048, 64), (32768, 32))
    bodies, softening, dtype = work.scaled(bodies, block, power=2), 0.01, work.float_type()

    def kernel(own_ref: Ref, places_ref: Ref, charges_ref: Ref, out_ref: Ref) -> None:
        own = own_ref[...].astype(jnp.float32)

        def step(j: Array, pull: Array) -> Array:
            others = pl.ds(j * block, block)
            apart = places_ref[others, :].astype(jnp.float32)[None] - own[:, None]
            strength = charges_ref[others] * lax.rsqrt((apart * apart).sum(2) + softening) ** 3
            return pull + (apart * strength[:, :, None]).sum(1)

        out_ref[...] = lax.fori_loop(0, bodies // block, step, jnp.zeros_like(own)).astype(dtype)

    def reference(places: Array, charges: Array) -> Array:
        coordinates = places.astype(jnp.float32).T  # XLA's vectors, too, run along the last axis.

        def pull(own: Array) -> Array:
            x, y, z = (coordinates[axis] - own[axis] for axis in range(3))
            strength = charges * lax.rsqrt(x * x + y * y + z * z + softening) ** 3
            return jnp.stack([(apart * strength).sum() for apart in (x, y, z)])

        return lax.map(pull, coordinates.T, batch_size=block if on_cpu() else bodies).astype(dtype)

    blocks = pl.BlockSpec((block, 3), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((bodies, 3), dtype),
        grid=(bodies // block,),
        in_specs=[blocks, pl.no_block_spec, pl.no_block_spec],
        out_specs=blocks,
    )
    inputs = work.random(dtype, (bodies, 3), (bodies,))
    return Case(lambda places, charges: call(places, places, charges), reference, inputs, 19 * bodies**2)


def cholesky(work: Workload) -> Case:
    """A program makes the covariance of some points and factors it. Masks pick and write each column of the tile."""
    batch, n = work.pick((3, 8), (2048, 32), (65536, 32))
    batch, dtype = work.scaled(batch), work.float_type()

    def covariance(points: Array) -> Array:
        points = points.astype(jnp.float32)
        return 1 / (1 + (points[:, None] - points[None, :]) ** 2) + jnp.eye(n)

    def kernel(points_ref: Ref, out_ref: Ref) -> None:
        index = jnp.arange(n)

        def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            rest, factor = state
            column = jnp.where(index[None, :] == j, rest, 0).sum(1)
            pivot = jnp.where(index == j, column, 0).sum()
            column = jnp.where(index >= j, column * lax.rsqrt(pivot), 0)
            return rest - column[:, None] * column[None, :], jnp.where(index[None, :] == j, column[:, None], factor)

        start = covariance(points_ref[...]), jnp.zeros((n, n), jnp.float32)
        out_ref[...] = lax.fori_loop(0, n, step, start)[1].astype(dtype)

    def reference(points: Array) -> Array:
        return lax.linalg.cholesky(jax.vmap(covariance)(points), symmetrize_input=False).astype(dtype)

    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((batch, n, n), dtype),
        grid=(batch,),
        in_specs=[pl.BlockSpec((None, n), lambda i: (i, 0))],
        out_specs=pl.BlockSpec((None, n, n), lambda i: (i, 0, 0)),
    )
    return Case(call, reference, work.random(dtype, (batch, n)), batch * n**3 // 3)
