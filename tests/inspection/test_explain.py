"""`explain` finds each kernel, tells the truth about it, and its page works in a browser."""

import ast
import html
import importlib.util
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu
from tilax.inspection import explain
from tilax.passes import pipeline

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
HOSTILE = "a\"b'c %n %s */ </script><script>document.title='run'</script> \\"
X = jnp.ones((64, 128))


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def matmul_kernel(x_ref, y_ref, o_ref, acc_ref):
    @pl.when(pl.program_id(2) == 0)
    def _():
        acc_ref[...] = jnp.zeros_like(acc_ref)

    acc_ref[...] += x_ref[...] @ y_ref[...]

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _():
        o_ref[...] = acc_ref[...]


def matmul(x, y, size=64):
    return pl.pallas_call(
        matmul_kernel,
        out_shape=shape(len(x), y.shape[1]),
        grid=(len(x) // size, y.shape[1] // size, len(y) // size),
        in_specs=[
            pl.BlockSpec((size, size), lambda i, j, k: (i, k)),
            pl.BlockSpec((size, size), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((size, size), lambda i, j, k: (i, j)),
        scratch_shapes=[tpu.VMEM((size, size), jnp.float32)],
    )(x, y)


def scale(x, factor=2.0, name="scale", text=None):
    def kernel(x_ref, o_ref):
        if text:
            pl.debug_print(text)
        o_ref[...] = x_ref[...] * factor

    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    grid = (pl.cdiv(len(x), 8),)
    return pl.pallas_call(kernel, out_shape=shape(*x.shape), grid=grid, in_specs=[spec], out_specs=spec, name=name)(x)


def gather(order, x):
    def kernel(order_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...]

    spec = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(len(order),),
        in_specs=[pl.BlockSpec((16, 128), lambda i, order_ref: (order_ref[i], 0))],
        out_specs=pl.BlockSpec((16, 128), lambda i, _: (i, 0)),
    )
    return pl.pallas_call(kernel, out_shape=shape(*x.shape), grid_spec=spec)(order, x)


def source_line(loc):
    return inspect.getsource(sys.modules[__name__]).splitlines()[loc.line - 1].strip()


def test_a_matmul():
    report = explain(matmul)(jnp.ones((128, 256)), jnp.ones((256, 192)))
    [kernel] = report.kernels
    assert [(axis.size, axis.parallel) for axis in kernel.axes] == [(2, True), (3, True), (4, False)]
    assert "acc_ref" in kernel.axes[2].reason
    assert source_line(kernel.axes[2].loc).startswith("acc_ref[...] +=")
    assert (kernel.work.flops, kernel.work.exact) == (2 * 128 * 256 * 192, True)
    assert kernel.work.bytes == 4 * (128 * 256 + 256 * 192 + 128 * 192)
    assert kernel.checks == [] and kernel.speed is not None
    assert kernel.passes[0][0] == "frontend" and "promote_memory" in dict(kernel.passes)
    assert "of the roofline" in str(report) and "sums in registers" in str(report)
    whole = report.text(passes=True, code=True)
    assert "IR after promote_memory" in whole and kernel.code.strip().splitlines()[0] in whole


def test_an_unproven_index_is_a_check_and_a_doubt():
    def kernel(at_ref, o_ref):
        o_ref[at_ref[pl.program_id(0)]] = 1.0

    at = jax.ShapeDtypeStruct((8,), jnp.int32)
    [found] = explain(pl.pallas_call(kernel, out_shape=shape(8), grid=(8,)))(at).kernels
    assert [(check.kind, source_line(check.loc)[:12]) for check in found.checks] == [("stops", "o_ref[at_ref")]
    assert not found.axes[0].parallel and "could not be proven" in found.axes[0].reason
    assert found.speed is None and "shapes" in found.unmeasured


def test_an_axis_gives_the_reason_of_the_pass_that_kept_it_in_order():
    [batch, axis] = explain(jax.vmap(partial(scale, text="hello")), "cpu")(shape(2, 16, 128)).kernels[0].axes
    assert batch.parallel and not axis.parallel and source_line(axis.loc) == "pl.debug_print(text)"
    assert axis.reason == "Its steps print, and the lines keep their order."


def shuffled(x):
    """Each step has its own block and scratch, which takes every kind of proof to show."""

    def kernel(x_ref, o_ref, rows_ref):
        @pl.loop(0, 4)
        def _(k):
            rows_ref[k * 3 % 4] = 2 * x_ref[k]

        o_ref[...] = rows_ref[...]

    spec = pl.BlockSpec((4, 128), lambda i: (i * 3 % 16, 0))
    params = tpu.CompilerParams(dimension_semantics=("parallel",))
    scratch = [tpu.VMEM((4, 128), jnp.float32)]
    options = {"in_specs": [spec], "out_specs": spec, "scratch_shapes": scratch, "compiler_params": params}
    return pl.pallas_call(kernel, out_shape=x, grid=(16,), **options)(x)


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("coverage._VISITS", -1, "The proof that rows_ref is written before it is read"),
        ("simulation._STEPS", 2, "rows_ref is too large, or used too often"),
        ("dependence._ENUMERATED", 0, "o_ref has too many accesses"),
        ("points._POINTS", 8, "A loop runs over 8 times"),
        ("points._BUDGET", 4, "too many values to be listed"),
    ],
)
def test_a_proof_that_runs_out_of_budget_is_reported(limit, value, words, monkeypatch):
    [kernel] = explain(shuffled, "cpu")(shape(64, 128)).kernels
    assert kernel.axes[0].parallel and not any(remark.kind == "budget" for remark in kernel.remarks)
    monkeypatch.setattr(f"tilax.analysis.{limit}", value)
    report = explain(shuffled, "cpu")(shape(64, 128))
    assert any(remark.kind == "budget" and words in remark.text for remark in report.kernels[0].remarks)
    assert re.search(f"Remarks\n.*budget: [^\n]*{words}", str(report), re.DOTALL) and words in report.html()


def test_the_optimiser_runs_once_for_the_code_and_once_for_the_sharding_rule():
    with mock.patch.object(pipeline, "PassManager", wraps=pipeline.PassManager) as made:
        [kernel] = explain(scale, "cpu")(X, 7.25).kernels
    assert made.call_count == 2 and kernel.code and kernel.sharding


@needs_triton
def test_a_gpu_report_has_the_passes_of_the_tiling_that_was_chosen():
    [kernel] = explain(partial(matmul, size=1024), "sm_80")(shape(4096, 4096), shape(4096, 4096)).kernels
    names = [name for name, _ in kernel.passes]
    assert names[0] == "frontend" and names.count("split_programs") == 1
    assert any("copies y_ref" in remark.text for remark in kernel.remarks)


def test_work_follows_branches_on_the_grid_point():
    def kernel(x_ref, o_ref):
        @pl.when(pl.program_id(1) <= pl.program_id(0))
        def _():
            o_ref[...] = jnp.exp(x_ref[...])

    spec = pl.BlockSpec((8, 8), lambda i, j: (i, j))
    f = pl.pallas_call(kernel, out_shape=shape(32, 32), grid=(4, 4), in_specs=[spec], out_specs=spec)
    work = explain(f)(shape(32, 32)).kernels[0].work
    assert (work.flops, work.exact) == (10 * 64, True)


@jax.custom_vjp
def with_rule(x):
    return scale(x)


with_rule.defvjp(lambda x: (scale(x), None), lambda _, g: (scale(g, 3.0, "backward"),))


def sharded(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
    return jax.shard_map(scale, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)(x)


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (jax.jit(lambda x: scale(scale(x))), 1),
        (lambda x: jax.lax.scan(lambda c, _: (scale(c), None), x, length=3)[0], 1),
        (lambda x: jax.vmap(scale)(x.reshape(2, 32, 128)), 1),
        (sharded, 1),
        (with_rule, 1),
        (jax.value_and_grad(lambda x: with_rule(x).sum()), 2),
        (lambda x: jax.vjp(scale, x)[1](x), None),
    ],
    ids=["jit", "scan", "vmap", "shard_map", "custom_vjp", "its gradient", "derived gradient"],
)
def test_kernels_are_found_under_transformations(f, count):
    kernels = explain(f)(X).kernels
    if count is None:
        kernels = [kernel for kernel in kernels if kernel.walk is None]
    assert len(kernels) == (count or 1)
    assert all(kernel.speed and kernel.axes and all(axis.parallel for axis in kernel.axes) for kernel in kernels)


def test_a_branch_that_is_not_taken_is_reported_but_not_timed():
    report = explain(lambda x: jax.lax.cond(x[0, 0] > 0, scale, lambda x: scale(x, 3.0, "other"), x))(X)
    assert {kernel.name: kernel.speed is not None for kernel in report.kernels} == {"scale": True, "other": False}
    assert "Not measured: it did not run" in str(report)


@needs_triton
@pytest.mark.parametrize(("target", "name"), [("cuda", "sm_90"), ("sm_80", "sm_80")])
def test_triton_code_without_a_gpu(target, name):
    if jax.default_backend() != "cpu":
        pytest.skip("There is a GPU")
    report = explain(matmul, target)(X, X.T)
    assert report.target == name and report.kernels[0].speed is None
    assert all(part in str(report) for part in ("tl.dot", "warps", "Not measured: there is no GPU"))


@pytest.mark.parametrize("setting", [jax.disable_jit, jax.debug_nans])
def test_the_aids_to_debugging_are_set_aside(setting):
    with setting(True):
        assert explain(scale)(X).kernels[0].speed


def test_a_call_that_xla_drops_has_a_report():
    call = pl.pallas_call(lambda x_ref, o_ref: o_ref.set(x_ref[...]), X[:0])
    [kernel] = explain(call)(X[:0]).kernels
    assert kernel.speed and not kernel.hotspots.profile


def test_bad_arguments():
    with pytest.raises(pl.TilaxError, match="no target named 'tpu'"):
        explain(scale, "tpu")
    with pytest.raises(TypeError, match="takes a function"):
        explain(X)
    with pytest.raises(pl.UnsupportedError, match="in eager mode"), pl.eager():
        explain(scale)(X)
    assert str(explain(jnp.sin)(X)) == "No kernel was called."


def test_a_big_grid_makes_a_small_page():
    report = explain(matmul)(shape(1 << 15, 1 << 15), shape(1 << 15, 1 << 15))
    [kernel] = report.kernels
    assert kernel.work.flops == 2 << 45
    assert [(steps[0], steps[-1]) for steps in kernel.walk.steps] == [(0, 511)] * 3
    assert len(report.html()) < 300_000


def test_text_stays_text_in_c(capfd):
    report = explain(scale, "cpu")(X[:16], name=HOSTILE, text=HOSTILE)
    assert capfd.readouterr().out.splitlines() == [HOSTILE] * 2
    assert "print" in report.kernels[0].axes[0].reason and report.kernels[0].unmeasured == "it prints"
    assert html.unescape(re.search('srcdoc="([^"]*)"', report._repr_html_())[1]) == report.html()


@needs_triton
@pytest.mark.parametrize("backend", ["triton-interpreter"], indirect=True)
def test_text_stays_text_in_triton(backend, capfd):
    def structure(text):
        code = explain(scale, "sm_90")(X[:16], name=text, text=text).kernels[0].code
        return [type(node) for node in ast.walk(ast.parse(code))]

    assert structure(HOSTILE + '"""\nimport os') == structure("plain")
    scale(X[:16], name=HOSTILE, text=HOSTILE).block_until_ready()
    assert capfd.readouterr().out.splitlines() == [HOSTILE] * 2


def test_the_command(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, sys\n"
        "os.environ['JAX_ENABLE_X64'] = '1'\n"
        "import jax, jax.numpy as jnp\n"
        "from jax.experimental import pallas as pl\n"
        "def kernel(x_ref, o_ref):\n"
        "    o_ref[...] = x_ref[...] + 1\n"
        "f = lambda x: pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)\n"
        "print(f(jnp.ones(8)).sum(), jax.jit(f)(jnp.ones(16)).dtype, sys.argv[1:])\n"
        "sys.exit(3)\n"
    )
    command = [sys.executable, "-m", "tilax", "explain", "--html", "page.html", "script.py", "--flag"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith("16.0 float64 ['--flag']") and done.stdout.count("of the roofline") == 2
    assert (tmp_path / "page.html").read_text().count("<article") == 2


DRIVER = """<script>
const seen = {title: document.title, name: document.querySelector("h1").textContent, steps: []};
seen.scripts = document.scripts.length;
seen.ir = document.querySelector(".passes pre:not([hidden])").textContent;
const walk = document.querySelectorAll(".walk")[1], figure = walk.querySelectorAll("figure")[1];
function look() {
  const [array, block] = [".array", ".block"].map((x) => figure.querySelector(x).getBoundingClientRect());
  const place = [block.top - array.top, block.height].map((x) => Math.round(64 * x / array.height));
  seen.steps.push([walk.querySelector("output").textContent, figure.querySelector("code").textContent, ...place]);
}
look();
walk.querySelector(".next").click();
look();
walk.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight"}));
look();
Object.assign(walk.querySelector("input"), {value: 3}).dispatchEvent(new Event("input"));
look();
document.body.textContent = JSON.stringify(seen);
</script>"""


def seen_in_browser(report, driver, folder):
    """What `driver` puts in the place of the page."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.skip("Chromium is not installed")
    report.save(page := folder / "page.html")
    assert not re.search(r"""(src|href)=["'][^#]|url\(|@import""", page.read_text())
    page.write_text(page.read_text().replace("</body>", f"{driver}</body>"))
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has no sandbox for root.
    command = [browser, *flags, f"--user-data-dir={folder / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1]))


def test_the_page_in_a_browser(tmp_path):
    order = [2, 0, 3, 1]
    report = explain(lambda order, x: gather(order, scale(x, name=HOSTILE, text=HOSTILE)))(jnp.array(order), X)
    seen = seen_in_browser(report, DRIVER, tmp_path)
    assert seen["name"] == HOSTILE and HOSTILE in seen["title"] and seen["scripts"] == 2
    assert "</script><script>" in seen["ir"]
    assert seen["steps"] == [
        [f"grid point ({i})", f"[{16 * n}:{16 * n + 16}, 0:128]", 16 * n, 16] for i, n in enumerate(order)
    ]


MARKUP = "</code></div><script>document.title='run'</script><b x='&amp;'>\x1b[2J"
IDLE_LINES = "    pass\n" * 50
HOT_SOURCE = f"""
def look_up(table_ref, x):
    return table_ref[x]  # {MARKUP}

def through(table_ref, x):
    return look_up(table_ref, x)

def kernel(x_ref, table_ref, out_ref):
{IDLE_LINES}    out_ref[...] = through(table_ref, x_ref[...])
"""
HEAT_DRIVER = """<script>
const rows = [...document.querySelectorAll(".line")], colour = (row) => getComputedStyle(row).backgroundColor;
const chain = document.querySelector(".chain"), link = document.querySelector(".findings a");
const seen = {title: document.title, scripts: document.scripts.length, file: document.querySelector("h3").textContent};
link.click();
const target = document.querySelector(":target");
seen.target = [...target.children].map((cell) => cell.textContent);
seen.isColoured = colour(target) !== colour(rows[0]);
seen.hidden = rows.filter((row) => !row.checkVisibility()).length;
seen.chain = [chain.querySelector("summary").textContent, chain.querySelector("pre").checkVisibility()];
chain.querySelector("summary").click();
seen.chain.push(chain.querySelector("pre").checkVisibility());
document.body.textContent = JSON.stringify(seen);
</script>"""


def test_the_heat_map_in_a_browser(tmp_path):
    path = tmp_path / "<img src=x>.py"
    path.write_text(HOT_SOURCE)
    x = np.random.default_rng(0).integers(0, 1 << 20, (256, 1024), np.int32)
    report = explain(pl.pallas_call(runpy.run_path(str(path))["kernel"], x), "cpu")(x, x.ravel().repeat(4))
    assert "\x1b" not in str(report) and MARKUP[:20] in str(report)
    report.kernels[0].findings.sort(key=lambda finding: finding.cause != "gather")
    seen = seen_in_browser(report, HEAT_DRIVER, tmp_path)
    assert (seen["title"], seen["scripts"], seen["file"]) == ("Tilax: kernel", 2, str(path))
    share, *line = seen["target"]
    assert re.fullmatch(r"\d+%", share) and line == ["3", f"    return table_ref[x]  # {MARKUP}"]
    assert seen["isColoured"] and seen["hidden"] > 40 and seen["chain"] == ["2 calls lead here", False, True]
