"""The tiler's policy for a CPU: enough tasks for every thread, and none that costs more to hand out than to do."""

from functools import partial

from tilax.ir import Kernel
from tilax.tiling.dimensions import Cuts, Dimension, ProgramBody
from tilax.tiling.share_reductions import Sharing
from tilax.tiling.split_dimensions import split_programs

_PROGRAMS = 64  # With fewer, reductions are shared. That reorders sums, so the number is the same on every machine.
_LEAST_PART = 2**18
_LEAST_TASK = 2**15  # Work below which a task costs more to hand out than to do.
_TASK_ROW = 64
_SHORT = 4  # Vectors pass over a last axis that is no longer.
_TASKS_PER_THREAD = 4
_STRAGGLING = 0.5  # The share of a task by which some thread starts late or runs slowly.


def sharing() -> Sharing:
    def available(program: ProgramBody) -> int:
        cuts = program.refine_until({}, partial(_halve, _TASK_ROW), lambda cuts: program.count_after(cuts) >= _PROGRAMS)
        return program.count_after(cuts)

    return Sharing(available, _PROGRAMS, 2 * _PROGRAMS, _LEAST_PART)


def split_for_tasks(kernel: Kernel, threads: int) -> Kernel:
    """Cut programs for as long as `threads` threads would finish sooner. No result changes by a bit."""
    return split_programs(kernel, partial(_task_cuts, threads=threads))


def _task_cuts(program: ProgramBody, threads: int) -> Cuts:
    def time(cuts: Cuts) -> float:
        count = program.count_after(cuts)
        return program.work(cuts) / count * (-(-count // threads) + _STRAGGLING)

    def narrow_dots(dimension: Dimension, size: int) -> int:
        return _halve(16, dimension, size) if dimension.spans_dot else size

    cuts: Cuts = {}
    # Each task packs the operands of its dots anew, so they only become narrow to keep threads from standing idle.
    phases = (threads * _TASKS_PER_THREAD, partial(_halve, 128), None), (threads, narrow_dots, 1.8)
    for most, smaller, most_added in phases:
        while (count := program.count_after(cuts)) < most and count < program.count * program.work({}) // _LEAST_TASK:
            finer = program.refine(cuts, smaller, most_added)
            if finer is None or time(finer) >= time(cuts):
                break
            cuts = finer
    return cuts


def _halve(dot_side: int, dimension: Dimension, size: int) -> int:
    """A dot with a very short side, or a reduction whose last axes become short, would not fill its vectors."""
    unit = _TASK_ROW if dimension.is_contiguous else min(dot_side, _TASK_ROW) if dimension.spans_dot else 1
    least = dot_side if dimension.spans_dot else 2 * _SHORT if dimension.shapes_a_sum(_SHORT) else 1
    return min(size, max(least, -(-size // (2 * unit)) * unit))
