"""A finding names the line that is slow, and the cause. No test here depends on how fast the machine is."""

import importlib.util
import linecache
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import tpu
from tilax.analysis.repeats import repeats
from tilax.backends.choices import DEFAULTS
from tilax.backends.cpu import c_sites
from tilax.backends.cpu.c_sites import Site
from tilax.errors import Location
from tilax.inspection.build import build_cpu
from tilax.inspection.findings import ARITHMETIC, Tally
from tilax.ir import ops
from tilax.ir.remarks import Cost
from tilax.launch.primitive import trace_kernels
from tilax.runtime import host

benchmark = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "explain.py")))
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(host, "usable_cpus", lambda: 2)


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def findings(call, args, target="cpu"):
    """With only shapes, the compiler's estimates order them."""
    return pl.explain(call, target)(*(shape(*x.shape, dtype=x.dtype) for x in args)).kernels[0].findings


def causes(kernel, x, *whole, **options):
    return {finding.cause for finding in findings(*benchmark.by_rows(kernel, x, *whole, **options))}


@pytest.mark.parametrize("name", [name for name in benchmark.CASES if name not in ("whole_sort", "general_power")])
def test_planted_waste_is_found_without_a_run(name):
    found = findings(*benchmark.CASES[name]())
    assert any(map(benchmark.is_planted, found)), found
    assert all(finding.share is None and finding.fix for finding in found)


@pytest.mark.parametrize("name", ["whole_sort", "general_power"])
def test_costly_work_is_found_by_sampling(name):
    call, args = benchmark.CASES[name]()
    report = pl.explain(call, "cpu")(*args)
    [kernel] = report.kernels
    [planted] = filter(benchmark.is_planted, kernel.findings)
    assert 0 < planted.share <= 1 and sum(line.share for line in kernel.lines) <= 1.001
    assert f"line {planted.loc.line}: {planted.text}; {planted.share:.0%} of the time; {planted.fix}." in str(report)
    [line] = [line for line in kernel.lines if line.number == planted.loc.line]
    assert f"{line.share:.0%} {line.number:>5}  {line.text}" in str(report).partition("Findings")[0]


def test_a_sound_kernel_has_no_waste():
    def kernel(x_ref, rows_ref, out_ref):
        x = x_ref[...] + rows_ref[pl.ds(pl.program_id(0) % 4 * 8, 8)]
        out_ref[...] = x - x.max(1, keepdims=True)

    assert causes(kernel, shape(2048, 1024), shape(32, 1024)) == set()


def test_a_start_plus_an_arange_is_no_gather():
    def kernel(x_ref, table_ref, out_ref):
        out_ref[...] = x_ref[...] + table_ref[(x_ref[0, 0] + jnp.arange(1024)) % 4096]

    assert "gather" not in causes(kernel, shape(64, 1024, dtype=jnp.int32), shape(4096, dtype=jnp.int32))


def test_a_gather_from_a_value_has_its_own_line_though_it_is_fused():
    def kernel(x_ref, at_ref, out_ref):
        picked = jnp.take_along_axis(x_ref[...], at_ref[...], 1)
        out_ref[...] = picked + 1

    first, *_ = findings(*benchmark.by_rows(kernel, shape(2048, 4096), shape(8, 4096, dtype=jnp.int32)))
    assert first.cause == "gather" and source(first).startswith("picked =")


def test_a_scatter_at_the_same_indices_is_no_recomputation():
    def kernel(x_ref, at_ref, out_ref):
        out_ref[:, at_ref[...]] = x_ref[...]

    found = causes(kernel, shape(64, 4096), shape(4096, dtype=jnp.int32))
    assert "gather" in found and "recomputation" not in found


def test_a_parallel_loop_that_is_too_small_to_wake_a_thread_counts_as_serial(monkeypatch):
    handler = (Path(pl.__file__).parent / "runtime" / "cpu_handler.c").read_text()
    assert f"CYCLES_PER_THREAD = {c_sites._CYCLES_PER_THREAD}," in handler

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    assert causes(kernel, shape(4096, 1024)) == set()
    monkeypatch.setattr(c_sites, "_CYCLES_PER_THREAD", 10**9)
    assert causes(kernel, shape(4096, 1024)) == {"serial"}


def test_only_a_division_by_a_variable_is_remarked_on():
    def remarks(divisor):
        def kernel(x_ref, out_ref):
            out_ref[...] = x_ref[...] // divisor(x_ref[...])

        call, args = benchmark.by_rows(kernel, shape(64, 1024, dtype=jnp.int32))
        sites = build_cpu(*trace_kernels(call, *args), DEFAULTS, ()).profiling.writer.numbers
        return {site.cost.cause for site in sites if site.cost}

    assert "function" in remarks(lambda x: x + 1) and "function" not in remarks(lambda _: 7)


def test_a_bounds_check_is_found_until_the_index_is_clamped():
    def rows(clamp):
        def kernel(x_ref, at_ref, out_ref):
            def step(k, total):
                return total + x_ref[0, clamp(at_ref[k])]

            out_ref[...] = jnp.full(out_ref.shape, lax.fori_loop(0, 4096, step, 0.0))

        return causes(kernel, shape(2, 64), shape(4096, dtype=jnp.int32), rows=1)

    assert "check" in rows(lambda i: i) and "check" not in rows(lambda i: jnp.clip(i, 0, 63))


def test_only_what_no_step_changes_counts_as_repeated():
    def kernel(x_ref, w_ref, out_ref, state_ref):
        out_ref[...] = jnp.sin(w_ref[...]) + jnp.cos(x_ref[...]) + jnp.tanh(state_ref[...])
        state_ref[...] = lax.fori_loop(0, 3, lambda i, x: jnp.log(x) + jnp.exp(x_ref[...]), w_ref[...])

    call, args = benchmark.by_rows(kernel, shape(32, 8), shape(8, 8), scratch_shapes=[tpu.VMEM((8, 8), jnp.float32)])
    found = {
        op.function: [loop.trips.constant for loop in loops]
        for op, loops in repeats(*trace_kernels(call, *args))
        if isinstance(op, ops.Elementwise) and op.function != "add"
    }
    assert found == {"sin": [4], "cos": [], "tanh": [], "exp": [3], "log": []}


def test_grave_waste_comes_before_the_work_and_slight_waste_after():
    def order(waste):
        tally, lines = Tally(), [Location("k.py", n) for n in range(3)]
        shares = {Site(lines[0], None, 2): 0.99 - waste, Site(lines[1], Cost("gather", "", ""), 2): waste}
        tally.add_sites(shares | {Site(lines[2], Cost("copy", "", ""), 2): 0.01}, {}, {}, ARITHMETIC)
        return [finding.cause for finding in tally.findings(is_measured=True)]

    assert order(0.2) == ["gather", "arithmetic"] and order(0.05) == ["arithmetic", "gather"]


def through_scratch(x):
    def kernel(x_ref, at_ref, out_ref, seen_ref):
        seen_ref[pl.ds(at_ref[pl.program_id(0)], 8)] = x_ref[...]
        out_ref[...] = seen_ref[pl.ds(at_ref[0], 8)].sum() + x_ref[...]

    scratch = [tpu.VMEM((256, 128), jnp.float32)]
    return benchmark.by_rows(kernel, x, np.zeros(len(x) // 8, np.int32), scratch_shapes=scratch)


def source(finding):
    return linecache.getline(finding.loc.file, finding.loc.line).strip()


@needs_triton
def test_a_gpu_has_findings_for_too_few_programs_and_for_the_workspace():
    call, args = through_scratch(shape(1024, 128))
    programs, workspace = findings(call, args, "sm_80")
    assert programs.cause == "programs" and "1 for 108 SMs" in programs.text and "seen_ref may carry" in programs.text
    assert workspace.cause == "workspace" and "seen_ref takes 131,072 bytes" in workspace.text
    assert source(programs) == source(workspace) and source(programs).startswith("seen_ref[")


@needs_triton
def test_a_gpu_has_findings_for_what_ptxas_complains_of(monkeypatch):
    from tilax.backends.cuda import assemble

    def kernel(x_ref, w_ref, out_ref):
        product = x_ref[...] @ w_ref[...]
        out_ref[...] = product.astype(out_ref.dtype)

    clean = assemble.Binary(b"", "", 128, 0, tensor_columns=0, spilled_bytes=0, is_serialised=False, tensor_maps=[])
    call, args = benchmark.by_rows(
        kernel, shape(1 << 16, 64, dtype="bfloat16"), shape(64, 64, dtype="bfloat16"), rows=64
    )
    monkeypatch.setattr(assemble, "assemble", lambda *_: clean)
    assert findings(call, args, "sm_90") == []
    monkeypatch.setattr(assemble, "assemble", lambda *_: replace(clean, spilled_bytes=96, is_serialised=True))
    spill, wgmma = findings(call, args, "sm_90")
    assert (spill.cause, wgmma.cause) == ("spill", "wgmma") and "96 bytes" in spill.text
    assert source(spill) == source(wgmma) == "product = x_ref[...] @ w_ref[...]"
