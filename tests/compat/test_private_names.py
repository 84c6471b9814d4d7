"""Pallas's names, under the private modules of JAX that define them."""

import warnings

from jax.experimental import pallas
from jax.experimental.pallas import fuser, mosaic_gpu, tpu, triton
from support.processes import python

SCRIPT = """
import importlib, sys, jax, numpy as np, tilax
tilax.install()
assert "jax._src.pallas.mosaic.primitives" not in sys.modules
assert jax._src.pallas.mosaic.primitives.AsyncCopyDescriptor is tilax.language.tpu.copies.AsyncCopy
assert not hasattr(jax._src.pallas.mosaic, "absent")

for dialect, home, name in {homes!r}:
    if getattr(importlib.import_module(home), name) is not getattr(sys.modules[dialect], name):
        print("Not Tilax's:", home, name)

from jax._src.pallas import core, pallas_call, primitives
assert pallas_call.pallas_call_p is not tilax.pallas_call_p
assert eval("core.BlockSpec", dict(__name__="jax._src.pallas.helpers", core=core)) is not tilax.BlockSpec

def kernel(x_ref, out_ref):
    primitives.store(out_ref, (tilax.ds(None),), -primitives.load(x_ref, slice(None)))

x = np.float32([1, 2])
print(tilax.pallas_call(kernel, x)(x))

def private(x_ref, out_ref):
    out_ref[...] = primitives.reciprocal_p.bind(x_ref[...], approx=False, full_range=True)

try:
    tilax.pallas_call(private, x, interpret=True)(x)
except tilax.UnsupportedError as error:
    print(error)
"""


def homes():
    """Where this version of JAX defines each public name. This process has its own Pallas."""
    for module in pallas, tpu, triton, fuser, mosaic_gpu:
        dialect = module.__name__.replace(pallas.__name__, "tilax")
        with warnings.catch_warnings(action="ignore"):
            for name, value in vars(module).items():
                home = getattr(value, "__module__", "")
                is_defined = getattr(value, "__name__", None) == name and home.startswith("jax._src.pallas.")
                if is_defined and name != "LoweringException":  # Its module is the TPU's whole compiler.
                    yield dialect, home, name


def test_public_names_are_tilax_s_and_other_primitives_are_refused():
    found = list(homes())
    assert len(found) > 100
    values, summary, location, *rest = python("-c", SCRIPT.format(homes=found)).splitlines()
    assert (values, summary) == ("[-1. -2.]", "`reciprocal` is a private primitive of JAX's own Pallas.")
    assert "in private" in location and "Fix: " in rest[-1]
