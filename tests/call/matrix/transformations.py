"""JAX's transformations and settings. Each turns a function of `(x, w)` into another, so any two of them compose."""

from contextlib import ExitStack, contextmanager

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import AxisType


def jit(f):
    return jax.jit(f)


def vmap(f):
    def run(x, w):
        first, second = jax.vmap(f, (1, None))(jnp.stack([x, x / 2], 1), w)
        return first - 2 * second

    return run


def grad(f):
    def run(x, w):
        of_x, of_w = jax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))(x, w)
        return of_x + (of_w * w).sum(0)

    return run


def checkpoint(f):
    return jax.checkpoint(f)


def scan(f):
    def step(x, w):
        return (x + f(x, w)) / 2, None

    return lambda x, w: lax.scan(step, x, jnp.stack([w, w.T]))[0]


def shard_map(f):
    """Without `jit`, JAX allows no Ref in it."""
    rows = jax.P("manual")
    return jax.jit(jax.shard_map(f, in_specs=(rows, jax.P()), out_specs=rows, axis_names={"manual"}))


def explicit(f):
    return lambda x, w: jax.reshard(f(jax.reshard(x, jax.P("explicit")), w), jax.P())


def automatic(f):
    def constrain(x, *spec):
        return lax.with_sharding_constraint(x, jax.P(*spec))

    return lambda x, w: constrain(f(constrain(x, None, "automatic"), constrain(w, "automatic")), None, "automatic")


def x64_on(f):
    def run(x, w):
        with jax.enable_x64(True):
            return f(x.astype(jnp.float64), w.astype(jnp.float64)).astype(x.dtype)

    return run


def x64_off(f):
    """The program around it has 64-bit types on."""

    def run(x, w):
        narrow = x.astype(jnp.float32), w.astype(jnp.float32)
        with jax.enable_x64(False):
            result = f(*narrow)
        return result.astype(x.dtype)

    return run


def debug_nans(f):
    def run(x, w):
        with jax.debug_nans(True):
            return f(x, w)

    return run


def refs(f):
    def run(x, w):
        state = jax.new_ref(x)
        state[:] += f(state[...], w)  # Under vmap, JAX 0.10 misplaces the batch axis of a write to `[...]`.
        return jax.freeze(state)

    return run


def export(f):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in ("tilax_cpu", "tilax_cuda")]

    def run(x, w):
        types = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_on_mesh(a)) for a in (x, w))
        return jax.export.export(jax.jit(f), disabled_checks=allowed)(*types).call(x, w)

    return run


def serialised(f):
    def run(x, w):
        stored = serialize_executable.serialize(jax.jit(f).lower(x, w).compile())
        devices = sorted(x.devices(), key=lambda device: device.id)
        return serialize_executable.deserialize_and_load(*stored, execution_devices=devices)(x, w)

    return run


def _on_mesh(x):
    sharding = jax.typeof(x).sharding
    return None if sharding.mesh.empty else sharding


# Each is more often found outside those after it.
TRANSFORMATIONS = [
    serialised,
    export,
    jit,
    grad,
    checkpoint,
    scan,
    vmap,
    explicit,
    automatic,
    shard_map,
    refs,
    debug_nans,
    x64_on,
    x64_off,
]
# These do not change how a kernel is launched, so the interpreter can stand in for the C compiler.
BEFORE_LOWERING = {jit, grad, checkpoint, scan, vmap, refs, debug_nans}
_AXES = {
    shard_map: ("manual", AxisType.Auto),
    explicit: ("explicit", AxisType.Explicit),
    automatic: ("automatic", AxisType.Auto),
}


@contextmanager
def surroundings(*chosen):
    """What these transformations need around the whole program: a mesh with an axis for each, or 64-bit types."""
    with ExitStack() as stack:
        if axes := [axis for transformation, axis in _AXES.items() if transformation in chosen]:
            names, kinds = zip(*axes, strict=True)
            devices = jax.devices("cpu")[: 2 ** len(axes)]
            stack.enter_context(jax.set_mesh(jax.make_mesh((2,) * len(axes), names, kinds, devices=devices)))
        stack.enter_context(jax.enable_x64(x64_off in chosen))
        yield
