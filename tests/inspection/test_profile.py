"""The profiling build is the kernel's own code, its samples lead to lines, and loops are counted as they ran."""

import io
import platform
import re
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from jax import lax

import tilax as pl
from tilax import tpu
from tilax.analysis.work import Work
from tilax.backends import cpu
from tilax.errors import Location
from tilax.inspection import profile, speed
from tilax.inspection.build import build_cpu
from tilax.inspection.listing import list_source, stretches
from tilax.inspection.report import KernelReport
from tilax.launch.primitive import prepare
from tilax.timing.peaks import Peaks

X = np.random.default_rng(0).standard_normal((64, 256), np.float32)


def waves(x):
    for _ in range(8):
        x = jnp.sin(x)
    return x


def kernel(x_ref, out_ref):
    x = x_ref[...] + 1
    out_ref[...] = waves(x @ jnp.ones((256, 256)) / 64)


def prepared_of(call, *args):
    [equation] = [x for x in jax.make_jaxpr(call)(*args).eqns if x.primitive is pl.pallas_call_p]
    return prepare(equation.params["program"])


def profiling_build(call, *args):
    prepared = prepared_of(call, *args)
    return build_cpu(prepared.kernel, prepared.choices, ()).profiling


def instructions(library):
    return ELFFile(io.BytesIO(library[library.index(b"\x7fELF") :])).get_section_by_name(".text").data()


def test_the_profiling_build_has_the_same_instructions_and_results():
    call = pl.pallas_call(kernel, X)
    run, library, _ = profiling_build(call, X).load([X])
    np.testing.assert_array_equal(run()[0], call(X))
    assert instructions(library) == instructions(cpu.compile_kernel(prepared_of(call, X).kernel).payload)


def signals_and_timers():
    caught = int(re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    return caught >> signal.SIGURG - 1 & 1, [path.read_text() for path in Path("/proc/self").glob("timers")]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_samples_in_inlined_code_and_in_micro_kernels_lead_to_the_users_line(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(profile, "SECONDS", 0.3)
    x, before = np.tile(X, (8, 1)), signals_and_timers()
    found = profiling_build(pl.pallas_call(kernel, x), x).profile([x])
    assert sum(found.shares.values()) == pytest.approx(1)
    places = {(site.cost.cause, site.loc.function) for site in found.shares if site.cost}
    assert {("function", "waves"), ("dot", "kernel")} <= places
    assert signals_and_timers() == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only an x86 processor tells of a page fault")
def test_page_faults_go_to_the_store_and_not_to_the_op_before_it():
    def kernel(x_ref, out_ref):
        quotient = x_ref[...] / (pl.program_id(0) + x_ref[...])
        out_ref[...] = quotient

    out = jax.ShapeDtypeStruct((64 << 10, 256), jnp.float32)  # So large that the allocator never keeps it.
    call = pl.pallas_call(kernel, out, grid=1024, out_specs=pl.BlockSpec(X.shape, lambda i: (i, 0)))
    [faults] = [x for x in pl.explain(call, "cpu")(X).kernels[0].findings if x.cause == "page faults"]
    assert faults.loc.line == kernel.__code__.co_firstlineno + 2


def test_a_kernel_that_is_too_short_to_sample_says_so(monkeypatch):
    monkeypatch.setattr(profile, "_SHORTEST_SECONDS", 1000)
    report = pl.explain(pl.pallas_call(kernel, X))(X)
    assert "not sampled, as it is too small a part of its call" in str(report) and "x = x_ref[...] + 1" in str(report)
    assert report.kernels[0].findings == [] and not any(line.share for line in report.kernels[0].lines)


def test_loops_and_branches_that_depend_on_data_are_counted_as_they_ran():
    def kernel(counts_ref, x_ref, out_ref):
        count = counts_ref[pl.program_id(0)]
        x = lax.fori_loop(0, count, lambda _, x: x * 1.5, x_ref[...])
        out_ref[...] = lax.while_loop(lambda carry: carry[0] < count, lambda c: (c[0] + 2, c[1] + 1), (0, x))[1]

        @pl.when(count > 4)
        def _():
            out_ref[...] = jnp.exp(out_ref[...])

    spec, counts = pl.BlockSpec((16, 256), lambda i: (i, 0)), np.array([0, 10, -3, 3], np.int32)
    call = pl.pallas_call(kernel, X, grid=4, in_specs=[pl.no_block_spec, spec], out_specs=spec)
    work = pl.explain(call)(counts, X).kernels[0].work
    assert (work.flops, work.transcendentals, work.exact) == ((13 + 7 + 1) * 16 * 256, 16 * 256, True)
    assert not pl.explain(call)(jax.ShapeDtypeStruct((4,), jnp.int32), X).kernels[0].work.exact


def test_the_cores_of_a_mesh_are_counted_and_sampled():
    @pl.kernel(out_type=X, mesh=tpu.create_tensorcore_mesh("c", num_cores=2))
    def count_up(x_ref, out_ref):
        rows = pl.ds(lax.axis_index("c") * 32, 32)
        out_ref[rows] = lax.while_loop(lambda x: x[0, 0] < 1000, lambda x: x + 1, x_ref[rows])

    [report] = pl.explain(count_up, "cpu")(np.zeros_like(X)).kernels
    assert (report.work.flops, report.work.exact) == (1000 * X.size, True)
    assert "while_loop" in max(report.lines, key=lambda line: line.share).text


def speed_lines(monkeypatch, peaks, flops, traffic):
    """Of a call that takes a second, on a machine whose peaks are measured as these, in turn."""
    monkeypatch.setattr(speed, "_peaks", [])
    monkeypatch.setattr(speed, "measure_peaks", lambda _: Peaks({"float32": (rate := peaks.pop(0))}, rate))
    monkeypatch.setattr(speed.measure, "time_together", lambda *_: [1.0])
    work = Work({"float32": flops}, 0, traffic, True)
    found = speed.time_call(None, work)
    assert found.of_roofline <= 1
    return "\n".join(KernelReport("k", None, [], [], [], work, found, "", [], "", None).performance())


def test_a_peak_that_is_beaten_is_measured_again(monkeypatch):
    lines = speed_lines(monkeypatch, [5e9, 20e9], 10**10, 10**9)
    assert "50% of the roofline, which arithmetic sets" in lines and "20 GFLOP/s in float32, 20 GB/s" in lines


def test_a_peak_that_stays_beaten_is_not_shown(monkeypatch):
    lines = speed_lines(monkeypatch, [5e9] * 3, 10**9, 10**10)
    assert "beats the peak of memory" in lines and "roofline" not in lines and "5 GB/s" not in lines


def test_a_peak_that_is_far_off_is_not_blamed(monkeypatch):
    assert "2% of the roofline, so neither" in speed_lines(monkeypatch, [50e9], 10**8, 10**9)


def test_a_long_listing_is_folded_around_its_hot_lines(tmp_path):
    path = tmp_path / "long.py"
    path.write_text("def helper():\n    pass\n\n\ndef idle():\n    pass\n\n\ndef kernel():\n" + "    pass\n" * 60)
    call, own = (Location(str(path), n, "kernel") for n in (20, 50))
    lines = list_source({Location(str(path), 2, "helper", caller=call): 0.75, own: 0.25}, [], None, timed=True)
    assert {line.number: line.label for line in lines if line.label} == {2: "75%", 20: "(75%)", 50: "25%"}
    found = [(x.lines[0].number, x.lines[-1].number) for x in stretches(lines, []) if not x.is_folded]
    assert found == [(1, 2), (18, 22), (48, 52)] and lines[2].number == 9


@pytest.mark.parametrize("text", [None, "def kernel(:\n"])
def test_a_line_whose_source_is_missing_or_has_changed_keeps_its_share(text, tmp_path):
    path = tmp_path / "gone.py"
    if text:
        path.write_text(text)
    [line] = list_source({Location(str(path), 7, "kernel"): 1.0}, [], None, timed=True)
    assert (line.number, line.text, line.label) == (7, "", "100%")
