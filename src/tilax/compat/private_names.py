"""Pallas's names under the private modules of JAX that define them, as in `jax._src.pallas.primitives.load`.

Such a module is still JAX's, and loads only if the user's code imports it. The user then gets Tilax's version of each
public name from it. JAX's own files see no change.
"""

import functools
import importlib
import importlib.util
import sys
from types import FrameType, ModuleType
from typing import Any

from tilax.compat.patches import answer_users, edit_on_import
from tilax.language.tpu.copies import AsyncCopy

_ROOT = "jax._src.pallas"
_PACKAGES = (_ROOT, f"{_ROOT}.mosaic", f"{_ROOT}.mosaic_gpu", f"{_ROOT}.triton", f"{_ROOT}.fuser")
_DEFINED_IN = {
    "tilax": "core cost_estimate helpers pallas_call primitives utils",
    "tilax.tpu": """
        einshape mosaic.core mosaic.helpers mosaic.interpret.interpret_pallas_call mosaic.interpret.params
        mosaic.pipeline mosaic.prefetch mosaic.primitives mosaic.random mosaic.tpu_info
    """,
    "tilax.triton": "triton.core triton.gpu_info triton.primitives",
    "tilax.mosaic_gpu": """
        mosaic_gpu.core mosaic_gpu.helpers mosaic_gpu.interpret.params mosaic_gpu.pipeline mosaic_gpu.primitives
        mosaic_gpu.torch
    """,
    "tilax.fuser": """
        fuser.block_spec fuser.custom_evaluate fuser.custom_fusion_lib fuser.fuser_utils fuser.fusible fuser.fusion
        fuser.jaxpr_fusion
    """,
}
_PRIVATE = {"mosaic.primitives": {"AsyncCopyDescriptor": AsyncCopy}}


def offer_private_names() -> None:
    for dialect, homes in _DEFINED_IN.items():
        public = {name: getattr(sys.modules[dialect], name) for name in sys.modules[dialect].__all__}
        names = {name: value for name, value in public.items() if not isinstance(value, ModuleType)}
        names.pop("pallas_call_p", None)  # Code that patches or binds JAX's primitive expects JAX's parameters.
        for home in homes.split():
            edit_on_import(f"{_ROOT}.{home}", functools.partial(_overlay, names | _PRIVATE.get(home, {})))
    for package in _PACKAGES:
        edit_on_import(package, _load_parts_on_demand)


def _overlay(names: dict[str, Any], module: ModuleType) -> None:
    module.__class__ = type("module", (ModuleType,), {})
    answer_users(module.__class__, names, lambda _, name: names[name], _is_user)


def _is_user(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return not module.startswith(("jax._src.", "jax.extend.", "jax.experimental.mosaic."))


def _load_parts_on_demand(package: ModuleType) -> None:
    """Importing JAX's Pallas loads all these modules, so code reaches them from `jax` without importing them."""

    def load(name: str) -> ModuleType:
        part = f"{package.__name__}.{name}"
        if name.startswith("_") or not _is_user(sys._getframe(1)) or not importlib.util.find_spec(part):
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return importlib.import_module(part)

    vars(package)["__getattr__"] = load
