"""Figures of TPU chips, from which kernels choose their block sizes."""

import enum
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tilax.compat import stand_in
from tilax.errors import SpecError

_KIB, _MIB = 2**10, 2**20


class ChipVersion(enum.Enum):
    TPU_V2 = "v2"
    TPU_V3 = "v3"
    TPU_V4I = "v4i"
    TPU_V4 = "v4"
    TPU_V5E = "v5e"
    TPU_V5P = "v5p"
    TPU_V6E = "v6e"
    TPU_7 = "7"
    TPU_7X = "7x"
    TPU_8I = "8i"
    TPU_8T = "8t"

    def __str__(self) -> str:
        return self.value

    @property
    def is_lite(self) -> bool:
        return self.value in ("v4i", "v5e", "v6e")

    @property
    def supports_megacore(self) -> bool:
        return self.value in ("v4", "v5p")

    @property
    def num_physical_tensor_cores_per_chip(self) -> int:
        return 1 if self.is_lite or self.value == "8t" else 2


@dataclass(frozen=True)
class SparseCoreInfo:
    num_cores: int
    num_subcores: int
    num_lanes: int
    vmem_capacity_bytes: int
    dma_granule_size_bytes: int


@dataclass(frozen=True, kw_only=True)
class TpuInfo:
    """Capacities and rates are those of one core."""

    chip_version: ChipVersion
    generation: int
    num_cores: int
    num_lanes: int
    num_sublanes: int
    mxu_column_size: int
    num_mxus: int = 1
    num_accumulators: int = 0
    vmem_capacity_bytes: int
    cmem_capacity_bytes: int
    smem_capacity_bytes: int
    hbm_capacity_bytes: int
    mem_bw_bytes_per_second: int
    bf16_ops_per_second: int
    int8_ops_per_second: int
    fp8_ops_per_second: int
    int4_ops_per_second: int
    sparse_core: SparseCoreInfo | None = None

    @property
    def is_lite(self) -> bool:
        return self.chip_version.is_lite

    @property
    def is_split_chip(self) -> bool:
        """Whether the device is one core of a chip that has several."""
        return self.num_cores < self.chip_version.num_physical_tensor_cores_per_chip

    @property
    def is_megacore(self) -> bool:
        return self.num_cores > 1

    def is_matmul_supported(self, lhs_dtype: DTypeLike, rhs_dtype: DTypeLike) -> bool:
        """Whether the chip multiplies these types natively."""
        lhs, rhs = jnp.dtype(lhs_dtype).name, jnp.dtype(rhs_dtype).name
        return any(lhs in left and rhs in right for left, right in _matmul_types(self.chip_version, self.generation))

    def get_sublane_tiling(self, dtype: DTypeLike) -> int:
        """The rows in one of the chip's tiles of this type."""
        width = jax.dtypes.itemsize_bits(np.dtype(dtype))
        return self.num_sublanes * (1 if width == 16 and self.generation < 7 else max(32 // width, 1))


def _matmul_types(chip: ChipVersion, generation: int) -> list[tuple[set[str], set[str]]]:
    wide, bytes_, nibbles = {"float32", "bfloat16"}, {"int8", "uint8"}, {"int4", "uint4"}
    if generation < 4:
        return [({"float32"}, {"float32"})]
    if generation == 4:
        return [(wide, wide | {"int8"})]
    if generation < 7:
        floats = wide | {"float8_e5m2", "float8_e4m3b11fnuz"}
        return [(floats, floats), (bytes_, bytes_), (nibbles, nibbles)]
    narrow = {"float8_e5m2", "float8_e4m3fn"}
    weights = {ChipVersion.TPU_8I: nibbles, ChipVersion.TPU_8T: {"int4"}}.get(chip, set())
    return [(wide, wide), (wide | narrow, narrow | weights)]


# For each chip: generation, matrix units, accumulators, MiB of VMEM, MB of CMEM, MB of HBM, MB/s of bandwidth,
# then billions of operations a second in bfloat16, int8, float8 and int4.
_FIGURES = {
    "v2": (2, 1, 0, 16, 0, 8_000, 358_000, 23_000, 0, 0, 0),
    "v3": (3, 2, 0, 16, 0, 17_200, 412_500, 70_000, 0, 0, 0),
    "v4i": (4, 4, 0, 16, 134, 8_590, 614_000, 137_000, 0, 0, 0),
    "v4": (4, 4, 0, 16, 67, 17_200, 615_000, 137_500, 0, 0, 0),
    "v5e": (5, 4, 0, 128, 0, 17_200, 820_000, 197_000, 394_000, 0, 788_000),
    "v5p": (5, 4, 0, 64, 0, 51_500, 1_230_000, 229_500, 459_000, 0, 920_000),
    "v6e": (6, 2, 0, 128, 0, 34_400, 1_640_000, 920_000, 1_840_000, 920_000, 3_680_000),
    "7": (7, 2, 128, 64, 0, 103_000, 3_700_000, 1_155_000, 0, 2_300_000, 0),
    "7x": (7, 2, 128, 64, 0, 103_000, 3_700_000, 1_155_000, 0, 2_300_000, 0),
    "8i": (8, 2, 256, 192, 0, 154_500, 4_300_000, 550_500, 0, 4_404_000, 0),
    "8t": (8, 2, 256, 128, 0, 231_000, 6_400_000, 996_100, 996_100, 5_976_900, 11_953_800),
}
_SPARSE_CORES = {
    "v5p": SparseCoreInfo(4, 16, 8, 512 * _KIB, 32),
    "v6e": SparseCoreInfo(2, 16, 8, 256 * _KIB, 32),
    "7": SparseCoreInfo(2, 16, 16, 512 * _KIB, 32),
    "7x": SparseCoreInfo(2, 16, 16, 512 * _KIB, 32),
    "8i": SparseCoreInfo(1, 4, 16, 512 * _KIB, 64),
    "8t": SparseCoreInfo(2, 16, 16, 256 * _KIB, 64),
}
# The chips whose `device_kind` is not "TPU" and then their version.
_OTHER_KINDS = {"TPU v4 lite": "v4i", "TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e"}


def get_tpu_info_for_chip(chip_version: ChipVersion, num_tensor_cores_per_logical_device: int) -> TpuInfo:
    """The figures of a named TPU, from which kernels choose their block sizes."""
    chip, cores = ChipVersion(chip_version), num_tensor_cores_per_logical_device
    if cores not in (1, 2 if chip.supports_megacore else 1):
        raise SpecError.here(
            f"A device of TPU {chip} cannot have {cores} cores.",
            cause="Only v4 and v5p join two cores into one device.",
            fix="Pass 1.",
        )
    generation, mxus, accumulators, vmem, cmem, hbm, bandwidth, bf16, int8, fp8, int4 = _FIGURES[chip.value]
    return TpuInfo(
        chip_version=chip,
        generation=generation,
        num_cores=cores,
        num_lanes=128,
        num_sublanes=16 if chip is ChipVersion.TPU_8T else 8,
        mxu_column_size=128 if generation < 6 else 256,
        num_mxus=mxus,
        num_accumulators=accumulators,
        vmem_capacity_bytes=vmem * _MIB,
        cmem_capacity_bytes=cmem * 10**6,
        smem_capacity_bytes=16 * _KIB if generation < 4 else _MIB,
        hbm_capacity_bytes=hbm * 10**6,
        mem_bw_bytes_per_second=bandwidth * 10**6,
        bf16_ops_per_second=bf16 * 10**9,
        int8_ops_per_second=int8 * 10**9,
        fp8_ops_per_second=fp8 * 10**9,
        int4_ops_per_second=int4 * 10**9,
        sparse_core=_SPARSE_CORES.get(chip.value),
    )


def get_tpu_info() -> TpuInfo:
    """The TPU that the abstract mesh names, or else the one that the CPU stands in for, or else a v6e.

    It has a SparseCore only in the first case, and never while the CPU stands in for a TPU.
    """
    chip, cores = _current_tpu() or (ChipVersion.TPU_V6E, 1)
    info = get_tpu_info_for_chip(chip, cores if cores and chip.supports_megacore else 1)
    return info if is_tpu_device() and not stand_in.current("tpu") else replace(info, sparse_core=None)


def is_tpu_device() -> bool:
    """Whether the abstract mesh names a TPU, or the CPU stands in for one."""
    return _current_tpu() is not None


def _current_tpu() -> tuple[ChipVersion, int | None] | None:
    """The chip, and the cores of one device."""
    named = jax.sharding.get_abstract_mesh().abstract_device
    if named and (chip := _chip(named.device_kind)):
        return chip, named.num_cores
    if (device := stand_in.current("tpu")) and (chip := _chip(device.kind)):
        return chip, device.cores
    return None


def _chip(kind: str) -> ChipVersion | None:
    version = _OTHER_KINDS.get(kind, kind.removeprefix("TPU").strip())
    return ChipVersion(version) if kind.startswith("TPU") and version in _FIGURES else None
