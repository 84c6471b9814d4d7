"""The words of the checker's reports."""

from tilax.backends.checker.order import Event, ParallelLoop
from tilax.backends.checker.places import Place
from tilax.backends.checker.undefined import Kind, Origin
from tilax.errors import KernelError, Location, RaceError
from tilax.ir import ops

_MASK = "Replace those lanes with jnp.where before they are used. Multiplying by 0 is not enough, as they may be NaN."
_UNDEFINED: dict[Kind, tuple[str, str, str]] = {
    "unwritten": (
        "Unwritten memory",
        "reads {} before anything has written there",
        "Write it first, for instance under pl.when(pl.program_id(axis) == 0).",
    ),
    "padding": ("Edge padding", "reads lanes of a block of {} that lie past the edge of the array", _MASK),
    "masked": ("A masked-off lane", "loads {} with a mask and no `other`", "Give the load `other=`, such as 0."),
    "empty": ("An empty array", "makes {} with unspecified contents", "Set every element, or start from jnp.zeros."),
    "leftover": (
        "Another program's scratch",
        "reads {}, which was last written at another step of a parallel axis",
        'Write it again at each step of that axis, or declare the axis "arbitrary".',
    ),
    "outside": (
        "Memory out of bounds",
        "reads past the edge of {}, where a chip may find anything",
        "Keep the index in range, or replace those lanes with jnp.where before they are used.",
    ),
    "overhang": (
        "The overhang of a copy",
        "copies from past the edge of {} under OOBFillMode.UNDEFINED",
        "Use OOBFillMode.ZEROS, or replace those lanes with jnp.where before they are used.",
    ),
    "smem": (
        "Fresh SMEM",
        "reads {} before anything has written there",
        "Write it first. The output block of a pipeline is fresh at every step.",
    ),
    "tmem": (
        "Fresh TMEM",
        "reads {} before anything has written there",
        "Write it first, or pass accumulate=False to the first tcgen05_mma.",
    ),
    "stale": (
        "A stale group of a RefUnion",
        "reads {}, which a write to another group has overwritten",
        "Read it before that write, or write it again. A RefUnion shares memory, and cannot reinterpret it.",
    ),
    "nan": ("A NaN", "meets the first NaN in {}", "Guard that operation, or mend what is given to it."),
}


def undefined(origin: Origin, effect: str, use: Location | None, use_label: str) -> KernelError:
    noun, deed, fix = _UNDEFINED[origin.kind]
    cause = f"Here {origin.place} {deed.format(origin.what)}."
    cause += excerpt("That write", origin.spoiled_by)
    if use != origin.loc:
        cause += excerpt(use_label, use)
    return KernelError(f"{noun} {effect}.", origin.loc, cause=cause, fix=fix)


def never_written(elements: str, loc: Location | None) -> KernelError:
    return KernelError(
        f"The kernel never writes {elements}.",
        loc,
        cause="No grid point stores to these elements of the output, so they hold whatever the memory held.",
        fix="Cover the output with the grid and its index_map, or start it from an input with input_output_aliases.",
    )


def revisit(op: ops.Visit, index: tuple[int, ...], now: Place, earlier: Place) -> KernelError:
    return KernelError(
        f"Revisited block {index} of {op.name}: {now} returns to it, after the grid left it at {earlier}.",
        op.loc,
        cause="A TPU writes an output block out when the index_map moves on, and does not fetch it again. "
        "So what the earlier steps wrote there is lost.",
        fix="Order the grid so that the steps of one block are consecutive, with the summed axes last. "
        "Or give its BlockSpec pipeline_mode=pl.Buffered(1, revisit=pl.RevisitMode.ANY).",
    )


def race(now: Event, earlier: Event, elements: str, reason: ParallelLoop | str) -> RaceError:
    if reason == "copy":
        return RaceError(
            f"At {now.place}, {'a copy ' * bool(now.copy) or 'the kernel '}{now.verb}s {elements} "
            f"while a copy that {earlier.verb}s there is in flight.",
            now.loc,
            cause="Nothing has waited for that copy." + excerpt(f"It starts at {earlier.place}", earlier.loc),
            fix="Wait for the copy first. If another core or device waits for it, wait for a signal from there.",
        )
    if now.verb == earlier.verb:
        summary = f"{earlier.place} and {now.place} both {now.verb} {elements}."
    else:
        summary = f"{now.place} {now.verb}s {elements}, which {earlier.place} {earlier.verb}s."
    if not isinstance(reason, ParallelLoop):
        cause = "No semaphore orders the two."
        fix = "Signal after the first access, and wait for that before the second."
    elif reason.axis is None:
        cause, fix = "The elements of a vmap may run at once.", "Give each element its own part of the array."
    else:
        cause = f"Grid axis {reason.axis} is declared parallel, so its steps may run at once."
        fix = f'Give each step its own elements, use atomics, or declare axis {reason.axis} "arbitrary".'
    if earlier.loc != now.loc:
        cause += excerpt("The other access", earlier.loc)
    return RaceError(f"A race: {summary}", now.loc, cause=cause, fix=fix)


def excerpt(label: str, loc: Location | None) -> str:
    """A second place in the source, to follow a cause."""
    return f" {label}:\n{loc.excerpt()}" if loc else ""
