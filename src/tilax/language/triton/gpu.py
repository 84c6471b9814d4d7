"""What only the Triton dialect has: PTX, and questions about the GPU."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from tilax.compat import stand_in
from tilax.errors import ArgumentTypeError, SpecError, UnsupportedError

CUSTOM_CALL_TARGET_NAME = "__gpu$xla.gpu.triton"  # JAX's own. Tilax does not emit it.

_LONE_TANH = re.compile(r"\s*tanh\.approx\.(f32|f16|bf16)(x2)?\s+\$0\s*,\s*\$1\s*;?\s*")
_PTX_FLOATS = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}

assembly_p = Primitive("tilax_assembly")
assembly_p.multiple_results = True
assembly_p.def_abstract_eval(lambda *_, results, **__: results)


def approx_tanh(x: jax.Array) -> jax.Array:
    """`tanh`. The dialect allows a relative error of 2^-11, and Tilax does not use the allowance."""
    if x.dtype not in (*_PTX_FLOATS.values(), np.float64):
        raise ArgumentTypeError.here(
            "approx_tanh takes floats of 16, 32 or 64 bits.",
            cause=f"It was given {x.dtype}.",
            fix="Convert with .astype(jnp.float32).",
        )
    return jnp.tanh(x)


def debug_barrier() -> None:
    """Order the memory accesses of one program. Tilax always keeps them in order, so this adds nothing."""


def elementwise_inline_asm(
    asm: str, *, args: Sequence[jax.Array], constraints: str, pack: int, result_shape_dtypes: Sequence[Any]
) -> list[jax.Array]:
    """Run the PTX in `asm` on `pack` elements of `args` at a time. It must have no side effects.

    It needs a GPU, unless it is a lone `tanh.approx`.
    """
    args = [jnp.asarray(x) for x in args]
    results = tuple(jax.core.ShapedArray(tuple(x.shape), np.dtype(x.dtype)) for x in result_shape_dtypes)
    shapes = {x.shape for x in args} | {x.shape for x in results}
    if len(shapes) != 1 or pack < 1:
        raise SpecError.here(
            "elementwise_inline_asm needs arguments and results of one shape, and a positive `pack`.",
            cause=f"They have shapes {sorted(shapes)}, and `pack` is {pack}.",
            fix="Use jnp.broadcast_to.",
        )
    tanh = _LONE_TANH.fullmatch(asm)
    if tanh and [x.dtype for x in args] == [x.dtype for x in results] == [_PTX_FLOATS[tanh[1]]]:
        return [jnp.tanh(args[0])]
    return assembly_p.bind(*args, code=asm, constraints=constraints, pack=pack, results=results)


class GpuVersion(enum.Enum):
    """A GPU, by the start of its `device_kind`."""

    A10 = "NVIDIA A10"
    A30 = "NVIDIA A30"
    A100 = "NVIDIA A100"
    H100 = "NVIDIA H100"
    H200 = "NVIDIA H200"
    GH200 = "NVIDIA GH200"
    B200 = "NVIDIA B200"
    GB200 = "NVIDIA GB200"
    B300 = "NVIDIA B300"
    GB300 = "NVIDIA GB300"
    GB10 = "NVIDIA GB10"
    L4 = "NVIDIA L4"
    L40 = "NVIDIA L40"
    T4 = "Tesla T4"
    RTX_4090 = "NVIDIA GeForce RTX 4090"
    RTX_PRO_4500 = "NVIDIA RTX PRO 4500"
    RTX_PRO_5000 = "NVIDIA RTX PRO 5000"
    RTX_PRO_6000 = "NVIDIA RTX PRO 6000"
    THOR = "NVIDIA Thor"
    VR200 = "NVIDIA VR200"

    def __str__(self) -> str:
        return self.value


_CAPABILITIES = {
    75: "T4",
    80: "A30 A100",
    86: "A10",
    89: "L4 L40 RTX_4090",
    90: "H100 H200 GH200",
    100: "B200 GB200",
    103: "B300 GB300",
    107: "VR200",
    110: "THOR",
    120: "RTX_PRO_4500 RTX_PRO_5000 RTX_PRO_6000",
    121: "GB10",
}


@dataclass(frozen=True, kw_only=True)
class GpuInfo:
    gpu_version: GpuVersion | None  # None for a GPU that `GpuVersion` does not list.
    arch_name: str
    compute_capability: int


def get_gpu_info_from_version(gpu_version: GpuVersion) -> GpuInfo:
    """The figures of a named GPU."""
    version = GpuVersion(gpu_version)
    return _info(version, next(n for n, names in _CAPABILITIES.items() if version.name in names.split()))


def get_gpu_info() -> GpuInfo:
    """The GPU that the abstract mesh names, or else the default device or the GPU that it stands in for."""
    if (info := _current_gpu()) is None:
        raise UnsupportedError.here(
            "get_gpu_info found no NVIDIA GPU.",
            cause=f"The default device is {jax.devices()[0].device_kind!r}.",
            fix="Ask is_gpu_device() first, or use get_gpu_info_from_version.",
        )
    return info


def is_gpu_device() -> bool:
    """Whether `get_gpu_info` has an answer."""
    return _current_gpu() is not None


def _current_gpu() -> GpuInfo | None:
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    kind = device.device_kind
    if kind == "cpu" and (gpu := stand_in.current("gpu")):
        kind = gpu.kind
    versions = (version for version in GpuVersion if re.match(rf"{version.value}(?!\d)", kind))
    version = next(versions, None)
    if found := re.fullmatch(r"(\d+)\.(\d)", str(getattr(device, "compute_capability", ""))):
        return _info(version, int(found[1] + found[2]))
    return None if version is None else get_gpu_info_from_version(version)


def _info(version: GpuVersion | None, capability: int) -> GpuInfo:
    return GpuInfo(
        gpu_version=version, arch_name=f"{capability // 10}.{capability % 10}", compute_capability=capability
    )
