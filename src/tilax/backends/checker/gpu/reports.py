"""The words of the reports about a GPU's threads, barriers and asynchronous work."""

from collections.abc import Sequence

from tilax.backends.checker.gpu.clocks import Access, Clock, Queue, WorkKind, sees
from tilax.backends.checker.gpu.counters import WHOLE, Arrival, Counter, Doubt, Wait
from tilax.backends.checker.gpu.histories import Reason
from tilax.backends.checker.gpu.turns import Waiter
from tilax.backends.checker.places import Place
from tilax.backends.checker.reports import excerpt
from tilax.errors import KernelError, Location, RaceError

_LISTED = 16  # Waiters at one line.
_ARRIVAL = "Give it a barrier, or call tcgen05_commit_arrive after it, and barrier_wait on that first."
# The name of each kind of work, and how to wait for it.
_WORK: dict[WorkKind, tuple[str, str]] = {
    "fetch": ("copy_gmem_to_smem", "barrier_wait for that phase first. Count each copy of a phase in num_arrivals."),
    "cluster store": ("async_store_smem", "barrier_wait for that phase first, in the block that it writes to."),
    "grouped fetch": ("copy_gmem_to_smem", "Call wait_gmem_to_smem(n) first, with n at most the copies issued since."),
    "send": ("copy_smem_to_gmem", "Call wait_smem_to_gmem(n) first, with n at most the groups committed since."),
    "wgmma": (
        "wgmma",
        "Call wgmma_wait(0) first, or before arriving at the barrier that frees the operand. A pipeline whose body "
        "leaves a wgmma running needs delay_release=1 on its operands.",
    ),
    "product": ("tcgen05_mma", _ARRIVAL),
    "tcgen05": ("copy to TMEM", _ARRIVAL),
    "tmem load": ("async_load_tmem", "Call wait_load_tmem() first, or before arriving at the barrier that frees it."),
    "tmem store": ("async_store_tmem", "Call commit_tmem() first, or before arriving at the barrier that hands it on."),
}


def _who(access: Access) -> str:
    return f"the {_WORK[access.work.kind][0]} of {access.place}" if access.work else str(access.place)


def _deed(access: Access) -> str:
    return "atomically updates" if access.verb == "update" else f"{access.verb}s"


def _unawaited(access: Access, clock: Clock) -> tuple[str, str]:
    """Why some work is not known to have ended, and the fix."""
    work = access.work
    assert work is not None
    name, fix = _WORK[work.kind]
    if work.end is None:
        return f"It arrives in {work.arrival}, and no wait for that phase comes before.", fix
    entry, count = work.end
    if work.kind == "send" and access.thread.issued.get(entry, 0) < count:
        return (
            "Its group is still open, and a wait covers only closed groups.",
            "Call commit_smem_to_gmem_group(), then wait_smem_to_gmem(0).",
        )
    if work.kind == "send" and sees(clock, (entry - Queue.LANDED + Queue.SENT, count)):
        return (
            "It was awaited only with wait_read_only=True, which does not wait for its writes.",
            "Call wait_smem_to_gmem without wait_read_only first.",
        )
    if work.kind in ("product", "tcgen05"):
        return "No wait for an arrival that covers it comes before.", fix
    return f"No wait for that {name} comes before, and only the thread or warp that issued it can wait for it.", fix


def _ordering(first: Access, second: Access) -> str:
    """How to order two accesses of different threads or warps."""
    if first.thread.block == second.thread.block and first.thread.cluster is second.thread.cluster:
        return "barrier_arrive after the first access, and barrier_wait on that barrier before the second."
    if first.thread.cluster is second.thread.cluster:
        return "barrier_arrive at a ClusterBarrier after the first access, and barrier_wait on it before the second."
    return "Give each block its own elements, use atomics, or order the two with a semaphore from pl.get_global."


def race(
    access: Access, earlier: Access, elements: str, reason: Reason, clock: Clock, doubt: Doubt | None
) -> RaceError:
    if reason == "unordered" and earlier.work and not access.work:  # Which of them ran first is chance.
        access, earlier = earlier, access
    summary = f"A race: {_who(access)} {_deed(access)} {elements}, which {_who(earlier)} {_deed(earlier)}"
    if reason == "running":
        summary += " and may not have finished with"
        cause, fix = _unawaited(earlier, clock)
        if access.work and access.work.kind == "fetch" and earlier.work and earlier.work.kind == "fetch":
            fix = "Refill a slot only after a barrier_wait on a second barrier, at which its readers arrive."
    elif reason == "uncommitted":
        cause = "No commit_smem() lies between the two, so the copy or product may not come after the plain write."
        fix = "Call commit_smem() after the write, and before any barrier_arrive that hands the buffer on."
    elif reason == "plain barrier":
        cause = "The barrier between the two threads lacks orders_tensor_core, so it does not order work on TMEM."
        fix = "Allocate that barrier with orders_tensor_core=True."
    else:
        cause, fix = "No barrier or semaphore orders the two.", _ordering(earlier, access)
        for work in dict.fromkeys(x.work for x in (access, earlier) if x.work):
            cause += f" The {_WORK[work.kind][0]} arrives in {work.arrival}." * bool(work.arrival)
            fix += f" If the {_WORK[work.kind][0]} is meant to come first: {_WORK[work.kind][1]}"
    if alias := access.alias or earlier.alias:
        cause += f" The write is to {alias} of the same RefUnion, which shares that memory."
    cause += excerpt("The other access", earlier.loc)
    return _doubted(f"{summary}.", access.loc, cause, fix, doubt)


def _doubted(summary: str, loc: Location | None, cause: str, fix: str, doubt: Doubt | None) -> RaceError:
    """A race. With a `doubt`, it shows only under another pairing of arrivals with waits."""
    if doubt is not None:
        what, wait = "arrivals" if doubt.barrier else "signals", doubt.wait
        cause += (
            f"\nThe wait of {wait.place} on {doubt.counter} does not order them: more {what} can come than it needs."
        )
        cause += excerpt("The wait", wait.loc) + excerpt(
            f"\nOne of the {what}, by {doubt.rival.place}", doubt.rival.loc
        )
        fix = (
            f"Raise num_arrivals of {doubt.counter} to cover them all, or give each its own barrier."
            if doubt.barrier
            else "Wait for all of the signals, or give each its own semaphore."
        )
    return RaceError(summary, loc, cause=cause, fix=fix)


def multicast(access: Access, earlier: Access, name: str, block: int, doubt: Doubt | None) -> RaceError:
    return _doubted(
        f"A race: the collective copy of {access.place} overwrites {name} in block {block}, "
        f"which {_who(earlier)} {earlier.verb}s and may not have finished with.",
        access.loc,
        "A collective copy writes to all of its blocks from the first issue on, and nothing tells this block that the "
        "other is done." + excerpt("The other access", earlier.loc),
        "When a block is done with the buffer, barrier_arrive at a ClusterBarrier. barrier_wait on it before the copy.",
        doubt,
    )


def unlike(access: Access, other: Access, difference: str) -> KernelError:
    return KernelError(
        f"A mismatch: {access.place} and {other.place} issue a collective copy with different {difference}.",
        access.loc,
        cause="Each block moves a part of it for all, so they must issue the very same copy."
        + excerpt("The other block's", other.loc),
        fix="Keep the block's own index out of it, or drop collective_axes.",
    )


def lonely(access: Access, name: str, block: int) -> KernelError:
    return KernelError(
        f"A mismatch: {access.place} issues a collective copy to {name}, and block {block} never does.",
        access.loc,
        cause="Each block moves a part of it for all, so the copy never ends.",
        fix="Issue the same copy, to the same place, in every block along collective_axes.",
    )


def outlived(access: Access, name: str, block: int, doubt: Doubt | None) -> RaceError:
    return _doubted(
        f"A race: {_who(access)} {_deed(access)} {name} in the SMEM of block {block}, which may have ended.",
        access.loc,
        f"No thread of block {block} waits for this access before it returns, and a block's SMEM ends with it.",
        f"After the access, barrier_arrive at a ClusterBarrier, and make block {block} barrier_wait on it."
        if access.work is None
        else f"Make block {block} barrier_wait for its arrival.",
        doubt,
    )


def overrun(counter: Counter, wait: Wait, arrival: Arrival) -> RaceError:
    phase = wait.needed // counter.phase - 1
    return RaceError(
        f"An overrun: phase {phase + 1} of {counter.name} can complete before {wait.place} waits for phase {phase}.",
        wait.loc,
        cause="A GPU keeps one bit of the phase, so this wait may hang. Each thread and warp counts its own waits, and "
        "nothing holds the next phase back until this one is over."
        + excerpt(f"The arrival, by {arrival.place}", arrival.loc),
        fix="barrier_arrive at a second barrier after this wait, and barrier_wait on that before arriving again. Give "
        "threads that take turns a barrier each. If the arrivals are meant as one phase, raise num_arrivals.",
    )


def _reuse(place: Place, loc: Location | None, state: str, cause: str, fix: str) -> RaceError:
    cause = f"The new scope reuses the memory of the old one as it is. {cause}"
    return RaceError(
        f"Memory in use: {place} allocates again, but an earlier scope has left {state}.", loc, cause=cause, fix=fix
    )


def left_barrier(place: Place, loc: Location | None, counter: Counter) -> RaceError:
    phases, part = divmod(counter.total, counter.phase)
    last = counter.arrivals[-1]
    if part:
        state, fix = (
            f"phase {phases} of {counter.name} with {_arrivals(counter, phases)}",
            "Complete and await that phase",
        )
    else:
        state, fix = f"phase {phases - 1} of {counter.name} unawaited", "barrier_wait for every phase"
    cause = excerpt(f"The last arrival, by {last.place}", last.loc).lstrip()
    return _reuse(place, loc, state, cause, f"{fix} before the scope ends, or leave out the last arrival.")


def left_running(place: Place, loc: Location | None, access: Access, name: str, clock: Clock) -> RaceError:
    cause, fix = _unawaited(access, clock)
    return _reuse(place, loc, f"{name} in use by {_who(access)}", cause + excerpt("It is issued", access.loc), fix)


def _arrivals(counter: Counter, phase: int) -> str:
    made = max(0, counter.total - phase * counter.phase) / WHOLE
    return f"{made:g} of {counter.phase // WHOLE} arrivals"


def awaited(counter: Counter, phase: int, leader: int | None) -> str:
    """What a wait needs. If there is a `leader`, this block's arrivals have gone there, and none here."""
    text = f"phase {phase} of {counter.name}, which has {_arrivals(counter, phase)}"
    if leader is not None:
        text += f". They go to block {leader}, and only the leader may wait on a leader-tracked barrier"
    return text


def deadlock(waiters: Sequence[Waiter]) -> KernelError:
    by_line: dict[Location | None, list[str]] = {}
    for text, loc in waiters:
        by_line.setdefault(loc, []).append(text)
    lines = ["Deadlock: every thread that has not finished is waiting."]
    for loc, texts in by_line.items():
        lines += texts[:_LISTED] + [f"{len(texts) - _LISTED} more wait at the same line."] * (len(texts) > _LISTED)
        lines += [loc.excerpt()] if loc else []
    return KernelError(
        "\n".join(lines),
        cause="No one is left to make the arrivals or signals that these waits need.",
        fix="Give each phase exactly num_arrivals arrivals: a copy makes one, as does each thread or warp that calls "
        "barrier_arrive. Make sure that no arrival comes after a wait that depends on it.",
    )
