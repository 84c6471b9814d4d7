"""Timing a call, beside the peaks of this machine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilax.analysis.work import Work
from tilax.timing import measure
from tilax.timing.peaks import Peaks, measure_peaks

_SECONDS = 0.1  # For each timing.
_NEAR = 0.5  # A peak is what limits a kernel only if the kernel gets this close to it.
_MOST_PEAKS = 3  # How often a process measures them.

_peaks: list[Peaks] = []


@dataclass(frozen=True, slots=True)
class Speed:
    seconds: float
    compute_seconds: float  # What the arithmetic takes at the machine's peak, or 0 if that is beaten.
    memory_seconds: float  # The same for the bytes.
    peaks: str
    beaten: tuple[str, ...] = ()  # Of "arithmetic" and "memory", the peaks that the kernel is faster than.

    @property
    def of_roofline(self) -> float:
        return max(self.compute_seconds, self.memory_seconds) / self.seconds

    @property
    def limit(self) -> str:
        """The nearer of the two peaks."""
        return "arithmetic" if self.compute_seconds > self.memory_seconds else "memory"

    @property
    def is_near_peak(self) -> bool:
        return self.of_roofline >= _NEAR

    @property
    def waits(self) -> bool:
        """Whether it moves its bytes about as fast as memory can, or faster."""
        return "memory" in self.beaten or (self.is_near_peak and self.limit == "memory")

    @property
    def of_peaks(self) -> dict[str, float]:
        times = {"arithmetic": self.compute_seconds, "memory": self.memory_seconds}
        return {name: seconds / self.seconds for name, seconds in times.items() if name not in self.beaten}


def time_call(run: Callable[[], Any], work: Work) -> Speed:
    """Other work on the machine lowers the peaks, so one that is beaten is measured again."""
    [seconds] = measure.time_together([run], _SECONDS)
    if not _peaks or (_beside_peaks(seconds, work).beaten and len(_peaks) < _MOST_PEAKS):
        _peaks.append(measure_peaks(_SECONDS))
        return time_call(run, work) if _beside_peaks(seconds, work).beaten else _beside_peaks(seconds, work)
    return _beside_peaks(seconds, work)


def _beside_peaks(seconds: float, work: Work) -> Speed:
    rates = {dtype: max(x.operations_per_second[dtype] for x in _peaks) for dtype in _peaks[0].operations_per_second}
    best = Peaks(rates, max(x.bytes_per_second for x in _peaks))
    least = {
        "arithmetic": sum(best.least_seconds(count, dtype, 0) for dtype, count in work.operations.items()),
        "memory": work.bytes / best.bytes_per_second,
    }
    beaten = tuple(name for name, time in least.items() if time > seconds)
    computing, moving = (0.0 if name in beaten else time for name, time in least.items())
    return Speed(seconds, computing, moving, best.describe(without=beaten), beaten)
