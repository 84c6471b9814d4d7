"""Names that tune a TPU and mean nothing elsewhere, and those that Tilax refuses."""

from typing import Any, TypeVar

from tilax.language.refusals import Refused

T = TypeVar("T")


def delay(nanos: Any) -> None:
    """A hint to pause. It does nothing."""


def touch(ref: Any) -> None:
    """A hint that `ref` is in use. It does nothing."""


def trace_value(label: str, value: Any) -> None:
    """A hint for a TPU's profiler. It does nothing."""


def request_p_state(p_state: int) -> None:
    """A hint for a TPU's clock. It does nothing."""


def annotate(
    ref: T,
    *,
    no_store: bool = False,
    no_bank_conflict: bool = False,
    no_hazard: bool = False,
    no_hazard_no_deps: bool = False,
) -> T:
    """Return `ref`. The flags are hints."""
    return ref


_MATRIX_UNIT = "It drives a TPU's matrix unit directly.", "Use jnp.dot, with an accumulator in VMEM."
ACC = Refused("ACC", *_MATRIX_UNIT)
matmul_push_rhs = Refused("matmul_push_rhs", *_MATRIX_UNIT)
matmul_acc_lhs = Refused("matmul_acc_lhs", *_MATRIX_UNIT)
matmul_pop = Refused("matmul_pop", *_MATRIX_UNIT)
matmul_lhs_fifo = Refused("matmul_lhs_fifo", *_MATRIX_UNIT)
matmul_pop_fifo = Refused("matmul_pop_fifo", *_MATRIX_UNIT)
