"""The two ways in which tests run a GPU's machine code: as PTX in the rig's emulator, and on a card if there is one."""

import contextlib
import functools
import uuid
from dataclasses import replace
from unittest import mock

import jax
import jax.extend.backend
import numpy as np

from tilax.backends.choices import DEFAULTS
from tilax.backends.interpreter.machine import poison
from tilax.launch import callback, options
from tilax.launch.custom_call import custom_call_p
from tilax.launch.prepared import PreparedKernel

# The name of a backend is in the key of each cache, JAX's and Tilax's, so no two of these share compiled code.
PTX_BACKENDS = {"ptx-80": 80, "ptx-90": 90}


def ptx_backends():
    """A context in which `use_backend` and TILAX_BACKEND take those names too."""
    products_own = callback._interpreter

    @functools.cache
    def interpreter(prepared, backend):
        if backend not in PTX_BACKENDS:
            return products_own(prepared, backend)
        from rig import launcher

        return launcher.simulate(prepared.kernel, checks=prepared.checks, capability=PTX_BACKENDS[backend])

    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(options, "_BACKENDS", (*options._BACKENDS, *PTX_BACKENDS)))
    stack.enter_context(mock.patch.object(callback, "_interpreter", interpreter))
    return stack


@functools.cache
def card():
    """The first NVIDIA GPU, or None."""
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None


def card_capability():
    return int(card().compute_capability.replace(".", ""))


def prefer_platform(name):
    """Make `jax.devices()` and `jax.default_backend()` mean this platform. The others stay within reach."""
    jax.config.update("jax_platform_name", name)
    jax.extend.backend.get_backend.cache_clear()
    jax.local_devices.cache_clear()


@contextlib.contextmanager
def on_card():
    """JAX as a user with a GPU has it. Outside this, tests see the CPU as the default on every machine."""
    prefer_platform("cuda")
    try:
        with jax.default_device(card()):
            yield
    finally:
        prefer_platform("cpu")


def run_on_card(kernel, inputs):
    """The outputs of IR that is compiled now, past every cache of whole kernels, and launched by the real handler."""
    fresh = tuple(buffer for buffer in kernel.outputs if buffer not in kernel.inputs)
    kernel = replace(kernel, inputs=kernel.inputs + fresh)  # What it leaves unwritten is then as in the interpreter.
    launch = PreparedKernel(
        fingerprint=uuid.uuid4().bytes,
        header=kernel,
        build=lambda: kernel,
        result_types=tuple(buffer.dtype for buffer in kernel.outputs),
        has_side_effects=False,
        checks=False,
        debug=False,
        choices=DEFAULTS,
        refusal=None,
    )
    with on_card(), jax.enable_x64(True):
        call = jax.jit(functools.partial(custom_call_p.bind, prepared=launch))
        return [np.asarray(x) for x in call(*inputs, *map(poison, fresh))]
