"""The instruction sets that the CPU backend prints code for. All that differs between them is in this table."""

from dataclasses import dataclass, replace

from tilax.backends.choices import DEFAULTS, Choices
from tilax.errors import SetupError
from tilax.runtime import host, settings


@dataclass(frozen=True, slots=True)
class Isa:
    name: str
    machine: str
    lanes: int  # 32-bit lanes in a register.
    registers: int
    features: tuple[str, ...]  # Named as in /proc/cpuinfo.
    extensions: tuple[str, ...] = ()  # Used where the processor has them.
    choices: Choices = DEFAULTS  # How to suit the caches, which the instruction set does not tell.

    @property
    def flags(self) -> list[str]:
        if self.machine == "x86_64":
            return [f"-m{feature.replace('_', '')}" for feature in self.features]
        extras = "".join(f"+{name}" for feature, name in _ARM_NAMES.items() if feature in self.features)
        return [f"-march=armv8.2-a{extras}"] if extras else []

    @property
    def masked_widths(self) -> tuple[int, ...]:
        """The widths of element for which a masked load or store is one instruction."""
        return (8, 16, 32) if "avx512bw" in self.features else (32,) if "avx2" in self.features else ()

    @property
    def has_mask_registers(self) -> bool:
        """Whether a masked store costs no more than a plain one, and a gather of words less than scalar loads."""
        return "avx512f" in self.features

    @property
    def longest_table(self) -> int:
        """The most entries for which permutes find a lane's entry sooner than a gather does."""
        return 0 if self.name == "portable" else 4 * self.lanes

    def extended(self, available: frozenset[str]) -> "Isa":
        return replace(self, features=self.features + tuple(name for name in self.extensions if name in available))


_ARM_NAMES = {"asimddp": "dotprod", "bf16": "bf16"}
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", "x86_64", 16, 32, _AVX512, ("avx512_vnni", "avx512_bf16")),
        Isa("avx2", "x86_64", 8, 16, _AVX2, ("avx_vnni",)),
        Isa("neon", "aarch64", 4, 32, (), tuple(_ARM_NAMES)),
        Isa("portable", "", 4, 16, ()),
    )
}


def usable() -> list[Isa]:
    """The instruction sets that this processor runs, best first."""
    machines, available = (host.architecture(), ""), host.cpu_features()
    return [isa for isa in ISAS.values() if isa.machine in machines and available.issuperset(isa.features)]


def native() -> Isa:
    """The best instruction set of this processor, or the one that `TILAX_CPU_ISA` names."""
    names = [isa.name for isa in usable()]
    wanted = settings.cpu_isa() or names[0]
    if wanted not in names:
        raise SetupError(
            f"TILAX_CPU_ISA is {wanted!r}, which this processor does not run.",
            fix=f"unset it, or choose one of {', '.join(names)}.",
        )
    return ISAS[wanted].extended(host.cpu_features())
