"""What a user sees in eager mode: values in prints and debuggers, the start, and errors."""

import functools
import io
import json
import os
import pdb
import subprocess
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax.errors import ArgumentTypeError, SetupError, SpecError

X = np.arange(12, dtype=np.float32).reshape(6, 2)
ROW = pl.BlockSpec((None, 2), lambda i, j: (3 * i + j, 0))


def by_rows(kernel, **options):
    return pl.pallas_call(kernel, X, grid=(2, 3), in_specs=[ROW], out_specs=ROW, **options)


def running_sums(look):
    def running_sum(x_ref, out_ref, total_ref):
        total = total_ref[...] + x_ref[...]
        look(total)
        out_ref[...] = total_ref[...] = total

    return by_rows(running_sum, scratch_shapes=[pltpu.VMEM((2,), np.float32)])


def is_real(x):
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


FLASH_ATTENTION = """
import numpy as np
import tilax

tilax.install()
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 384, 128), np.float32)
with tilax.eager(start=(0, 1, 2, 1)):
    breakpoint()
    out = flash_attention(q, k, v)
scores = q @ k.mT
weights = np.exp(scores - scores.max(-1, keepdims=True))
np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-4)
print("expected:", scores[0, 1, 256:259, :256].max(1).tolist())
"""


def test_pdb_stops_in_flash_attention_and_prints_the_running_maximum(tmp_path):
    path = Path(jax.__file__).parent / "experimental/pallas/ops/tpu/flash_attention.py"
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if "alpha = jnp.exp(m_prev" in text)
    (tmp_path / "attend.py").write_text(FLASH_ATTENTION)
    commands = [
        f"tbreak {path}:{line}",
        "continue",
        "print('point:', [int(pl.program_id(axis)) for axis in range(4)])",
        "print('maximum:', m_next[:3, 0].tolist())",
        "p m_scratch_ref",
        "continue",
    ]
    output = subprocess.check_output([sys.executable, tmp_path / "attend.py"], input="\n".join(commands), text=True)

    def printed(label):
        return json.loads(output.partition(f"{label}: ")[2].partition("\n")[0])

    assert printed("point") == [0, 1, 2, 1]
    np.testing.assert_allclose(printed("maximum"), printed("expected"), rtol=1e-5)
    assert "Ref m_scratch_ref: float32[1, 1, 128, 128] =\n[[[" in output


def test_the_body_runs_once_a_point_on_real_arrays_even_in_a_compiled_function():
    seen = []
    f = jax.jit(running_sums(seen.append))
    compiled = f(X)
    with pl.eager():
        np.testing.assert_array_equal(f(X), compiled)
    f(X)
    assert list(map(is_real, seen)) == [False] + [True] * len(X)
    np.testing.assert_array_equal(seen[1:], X.cumsum(0))


@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_a_ref_that_is_kept_can_be_read_and_is_no_operand_of_the_next_call():
    kept = []
    call = by_rows(lambda x_ref, out_ref: kept.append(x_ref))
    with pl.eager():
        call(X), call(-X)
    np.testing.assert_array_equal([kept[5][...], kept[11][...]], [X[-1], -X[-1]])


@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_refs_and_views_print_their_name_type_and_contents(capsys):
    def kernel(x_ref, out_ref):
        print(x_ref, f"{x_ref.at[1]}", sep="\n")
        pl.run_scoped(lambda count_ref: print([count_ref]), pltpu.SMEM((), np.int32))

    with pl.eager():
        pl.pallas_call(kernel, X)(X[:2])
    assert capsys.readouterr().out.splitlines() == [
        "Ref x_ref: float32[2, 2] =",
        "[[0. 1.]",
        " [2. 3.]]",
        "Ref x_ref.at[...]: float32[2] = [2. 3.]",
        "[Ref count_ref: int32[] = 0]",
    ]


def test_values_are_real_in_every_kind_of_scope():
    seen = {}

    def look(where, x):
        assert is_real(x), where
        seen[where] = seen.get(where, 0) + 1
        return x

    def kernel(x_ref, out_ref):
        one = x_ref[0, 1]
        pl.when(one > 0)(lambda: seen.update(when=int(look("when", one + 0))))
        pl.loop(0, 2)(lambda i: look("loop", i))
        lax.fori_loop(0, one.astype(int), lambda i, c: look("fori", c + i), 0)
        lax.while_loop(lambda c: c < 3, lambda c: look("while", c) + 1, 0)
        lax.scan(lambda c, x: (look("scan", c), x), 0.0, np.arange(2))
        lax.cond(one > 0, functools.partial(look, "cond"), lambda x: x, 1)
        jax.jit(lambda x: look("jit", x * 2))(one)
        pl.run_scoped(lambda ref: look("scoped", ref[...]), pltpu.VMEM((2,), np.float32))

        def step(in_ref, o_ref):
            o_ref[...] = look("pipeline", in_ref[...] + pl.program_id(0))

        rows = pl.BlockSpec((2, 2), lambda i: (i, 0))
        pltpu.emit_pipeline(step, grid=3, in_specs=[rows], out_specs=rows)(x_ref, out_ref)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    with pl.eager():
        out = pl.pallas_call(kernel, X, in_specs=[anywhere], out_specs=anywhere)(X)
    np.testing.assert_array_equal(out, X + np.arange(6)[:, None] // 2)
    counts = {"when": 1, "loop": 2, "fori": 1, "while": 3, "scan": 2, "cond": 1, "jit": 1, "scoped": 1, "pipeline": 3}
    assert seen == counts


@pytest.mark.parametrize("show", [lambda x: x, lambda x: np.asarray(x)], ids=["traceable", "untraceable"])
def test_points_before_the_start_run_without_printing_or_stopping(show, capsys, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(int(pl.program_id(1))))

    def look(total):
        print(show(total))
        pl.debug_print("at {}", pl.program_id(1))
        breakpoint()

    with pl.eager(start=(1, 1)):
        np.testing.assert_array_equal(running_sums(look)(X), X.cumsum(0))
    assert capsys.readouterr().out.splitlines() == ["[20. 25.]", "at 1", "[30. 36.]", "at 2"]
    assert stops == [1, 2]


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="sys.monitoring came with Python 3.12")
def test_points_before_the_start_are_hidden_from_a_monitoring_debugger():
    def look(total):
        float(total[0])

    monitoring, lines = sys.monitoring, []
    tool, event = monitoring.DEBUGGER_ID, monitoring.events.LINE
    monitoring.use_tool_id(tool, "test")
    try:
        monitoring.register_callback(tool, event, lambda code, line: lines.append(line))
        monitoring.set_local_events(tool, look.__code__, event)
        with pl.eager(start=(1, 1)):
            running_sums(look)(X)
    finally:
        monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)
    assert len(lines) == 2


@pytest.mark.filterwarnings("ignore:Python iterable type")  # JAX flattens the variables of pytest's frames too.
def test_the_debugger_of_jax_stops_in_the_body():
    output = io.StringIO()

    def kernel(x_ref, out_ref):
        doubled = 2 * x_ref[...]
        commands = io.StringIO("up\np doubled\np x_ref\np x_ref[1] + 1\nc\n")
        pl.loop(0, 1)(lambda _: jax.debug.breakpoint(backend="cli", stdin=commands, stdout=output))
        out_ref[...] = doubled

    with pl.eager(start=(1, 2)):
        np.testing.assert_array_equal(jax.jit(by_rows(kernel))(X), 2 * X)
    assert output.getvalue().split("(jdb) ")[2:] == [
        "Array([20., 22.], dtype=float32)\n",
        "Ref x_ref: float32[2] = [10. 11.]\n",
        "Array(12., dtype=float32)\n",
        "",
    ]


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda ref: 1 / 0, ZeroDivisionError),
        (lambda ref: ref[pl.program_id(1)], pl.BoundsError),
        (lambda ref: ref.set(jnp.zeros(5)), SpecError),
        (lambda ref: ref[...] @ jnp.zeros(5), TypeError),
    ],
)
@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_an_error_names_its_point_and_leaves_a_debugger_in_the_users_frame(mistake, kind):
    def kernel(x_ref, out_ref):
        if x_ref[0] == 4:
            mistake(x_ref)

    with pytest.raises(kind, match=r"This happened in kernel, at grid point \(0, 2\)\.") as caught, pl.eager():
        jax.jit(by_rows(kernel))(X)
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["kernel", "<lambda>"]
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("p ref\np ref[1]\nc\n"), stdout=output, nosigint=True, readrc=False)
    debugger.reset()
    debugger.interaction(None, caught.tb)
    assert "Ref x_ref: float32[2] = [4. 5.]" in output.getvalue() and "Array(5., " in output.getvalue()


@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_an_error_names_the_element_of_a_vmap():
    def kernel(x_ref, out_ref):
        assert x_ref[0] != 102

    with pytest.raises(AssertionError, match=r"point \(0, 1\), in element 1 of vmap"), pl.eager():
        jax.vmap(by_rows(kernel))(np.stack([X, X + 100]))


@pytest.mark.parametrize("start", [(2, 0), (0, -1), (1,), (0, 0, 0), 0])
def test_a_start_outside_the_grid_is_an_error(start):
    with pytest.raises(SpecError, match=r"(?s)not a point of the grid of running_sum.*is \(2, 3\)"), pl.eager(start):
        running_sums(print)(X)


@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_a_start_is_checked_against_a_dynamic_grid():
    call = pl.pallas_call(lambda out_ref: None, X, grid=(jnp.int32(2),))
    with pytest.raises(SpecError, match=r"The grid is \(2,\)"), pl.eager(2):
        call()


@pytest.mark.parametrize("arguments", [{"start": "1"}, {"start": (0.5,)}, {"kernel": print}])
def test_arguments_of_the_wrong_type(arguments):
    with pytest.raises(ArgumentTypeError), pl.eager(**arguments):
        pass


def test_a_name_picks_one_kernel():
    chosen, other = [], []
    add_one = pl.pallas_call(lambda x_ref, o_ref: other.append(x_ref[...]) or o_ref.set(x_ref[...] + 1), X)
    with pl.eager((0, 0), kernel="running_sum"):
        out = running_sums(chosen.append)(add_one(X))
    np.testing.assert_array_equal(out, (X + 1).cumsum(0))
    assert list(map(is_real, chosen)) == [True] * 6 and list(map(is_real, other)) == [False]


@pytest.mark.parametrize(("value", "count"), [("1", 6), ("1,1", 2), ("running_sum:", 6), ("running_sum:(1, 2)", 1)])
def test_the_values_of_the_variable(value, count, monkeypatch, capsys):
    monkeypatch.setenv("TILAX_EAGER", value)
    running_sums(print)(X)
    assert capsys.readouterr().out.splitlines() == list(map(str, X.cumsum(0)[-count:]))


def test_a_bad_value_of_the_variable(monkeypatch):
    monkeypatch.setenv("TILAX_EAGER", "yes")
    with pytest.raises(SetupError, match="TILAX_EAGER is 'yes'"):
        running_sums(print)(X)


def test_the_variable_reaches_into_an_unmodified_program():
    script = """
import jax, numpy, tilax
def kernel(out_ref):
    print(tilax.program_id(0))
jax.jit(tilax.pallas_call(kernel, numpy.float32(0), grid=3))()
"""
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"TILAX_EAGER": "1,"}) == b"1\n2\n"
