"""What ptxas and Triton report of each tiling decides which one is kept."""

from dataclasses import replace

import pytest
from support.tiled_kernels import matmul

from tilax.backends.cuda.backend import build
from tilax.errors import LimitError

assemble = pytest.importorskip("tilax.backends.cuda.assemble")
CLEAN = assemble.Binary(b"", "", 128, 0, tensor_columns=0, spilled_bytes=0, is_serialised=False, tensor_maps=[])
SERIALISED = replace(CLEAN, is_serialised=True)


def spilling(size):
    return replace(CLEAN, spilled_bytes=size)


def chosen(monkeypatch, reports):
    """The position of the attempt that is kept, and the number made. The last report repeats."""
    made = []

    def pretend(*_):
        made.append(replace(reports[min(len(made), len(reports) - 1)], ptx=str(len(made))))
        return made[-1]

    monkeypatch.setattr(assemble, "assemble", pretend)
    return int(build(matmul(4096, 4096, 4096), 90).binaries[0].ptx), len(made)


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([CLEAN], (0, 1)),
        ([SERIALISED, CLEAN], (1, 2)),
        ([SERIALISED, SERIALISED, CLEAN], (0, 2)),
        ([spilling(8), SERIALISED, spilling(4)], (1, 4)),
        ([spilling(80), spilling(8), spilling(16)], (1, 4)),
        ([replace(CLEAN, tensor_columns=513), replace(CLEAN, tensor_columns=512)], (1, 2)),
        ([replace(CLEAN, shared_bytes=228 << 10), spilling(8)], (1, 4)),
    ],
)
def test_the_first_tiling_without_a_flaw_is_kept(monkeypatch, reports, expected):
    assert chosen(monkeypatch, reports) == expected


def test_a_kernel_that_never_fits_tensor_memory_is_refused(monkeypatch):
    with pytest.raises(LimitError, match="1024 columns of tensor memory, and this GPU has 512"):
        chosen(monkeypatch, [replace(CLEAN, tensor_columns=1024)])


@pytest.mark.slow
def test_serialised_code_is_noticed(monkeypatch):
    """Without its own registers, an accumulator that may skip its loop makes ptxas wait after each `wgmma`."""
    from tilax.backends.cuda import backend
    from tilax.launch.primitive import trace_kernels
    from tilax.tools.suite import KERNELS, Workload

    case = KERNELS["attention-triton"](Workload("gpu", abstract=True))
    monkeypatch.setattr("tilax.backends.cuda.lower.hide_constant_accumulators", lambda block, capability: block)
    monkeypatch.setattr(backend, "_MOST_SERIALISED", 1)
    assert build(*trace_kernels(case.kernel, *case.inputs), 90).is_serialised
