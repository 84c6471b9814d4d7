"""The decorator, on real kernels."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax.errors import InternalError, SetupError, SpecError
from tilax.launch.options import use_backend
from tilax.tuning import autotune, search

X = np.arange(256, dtype=np.float32).reshape(32, 8)


def double(x, rows=8):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    spec = pl.BlockSpec((rows, 8), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, shape, grid=(len(x) // rows,), in_specs=[spec], out_specs=spec)(x)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.json"


@pytest.fixture
def tune(file, monkeypatch):
    """Decorates afresh, as a new process would, and records the values that are traced."""
    monkeypatch.setattr(search, "_DUEL_SECONDS", 0)
    monkeypatch.setattr(search, "_FINAL_SHARE", 0)

    def decorate(function=double, values=(8, 16), **options):
        def recorded(x, rows=8):
            seen.append(rows)
            return function(x, rows)

        seen = []
        options = {"file": file, "compiler": False, "progress": False, "budget": 600} | options
        return autotune({"rows": values}, **options)(recorded), seen

    return decorate


def entries(file):
    return json.loads(file.read_text())["results"]


def sharded(f):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "grad": lambda f: jax.jit(jax.grad(lambda x: (f(x) ** 2).sum() / 4)),
    "scan": lambda f: lambda x: jax.lax.map(f, x[None])[0],
    "shard_map": sharded,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_one_search_under_a_transformation(tune, file, transform):
    tuned, seen = tune()
    np.testing.assert_array_equal(TRANSFORMS[transform](tuned)(X), 2 * X)
    assert seen[:-1] == [8, 16]
    again, seen = tune()
    TRANSFORMS[transform](again)(X)
    assert seen == [entries(file)[0]["arguments"]["rows"]]


def test_each_shape_has_a_result_and_new_candidates_replace_it(tune, file):
    tuned, _ = tune()
    tuned(X), tuned(X[:16])
    assert [entry["inputs"] for entry in entries(file)] == ["x=float32[32, 8]", "x=float32[16, 8]"]
    tuned, seen = tune(values=(8, 32))
    tuned(X)
    assert 32 in seen and len(entries(file)) == 2


def test_failing_and_wrong_candidates_are_dropped(tune, file):
    def flawed(x, rows):
        assert rows != 16
        return x if rows == 32 else double(x, rows)

    with pytest.warns(pl.TilaxWarning, match="rows=32, result 0 differs in 255 of 256"):
        np.testing.assert_array_equal(tune(flawed, (8, 16, 32))[0](X), 2 * X)
    assert entries(file)[0]["arguments"] == {"rows": 8}


def test_a_bug_in_tilax_is_never_taken_for_a_bad_candidate(tune):
    def broken(x, rows):
        if rows > 8:
            raise InternalError("invalid IR")
        return 2 * x

    with pytest.warns(pl.TilaxWarning, match=r"(?s)dropped 1 .* a bug in Tilax.*rows=16: InternalError: invalid IR"):
        np.testing.assert_array_equal(tune(broken)[0](X), 2 * X)
    with pytest.raises(InternalError, match="invalid IR"):
        tune(lambda x, rows: broken(x, 16), name="hopeless")[0](X)


def test_no_candidate_runs(tune, file):
    with pytest.raises(SpecError, match=r"(?s)None of the 2 .*test_autotune.py.*ZeroDivisionError"):
        tune(lambda x, rows: rows / 0)[0](X)
    assert not file.exists()


def test_an_interrupted_search_resumes(tune, file):
    def interrupted(x, rows):
        if rows == 32:
            raise KeyboardInterrupt
        return double(x, rows)

    tune(values=(8, 16, 32))[0](X.repeat(2, 0))
    earlier = entries(file)[0]
    with pytest.raises(KeyboardInterrupt):
        tune(interrupted, (8, 16, 32))[0](X)
    first, second = entries(file)
    assert first == earlier
    assert [tried["arguments"]["rows"] for tried in second["unfinished"]] == [8, 16]
    tuned, seen = tune(values=(8, 16, 32))
    tuned(X)
    assert set(seen[:-1]) == {8, second["arguments"]["rows"], 32}
    assert "unfinished" not in entries(file)[1]


def test_a_spent_budget_ends_the_search(tune, capsys):
    tuned, seen = tune(budget=1e-9, progress=True)
    tuned(X)
    assert seen == [8, 8]
    assert "[####################]" in capsys.readouterr().err


def test_what_runs_no_search(tune, file):
    tuned, seen = tune()
    tuned(X, rows=4), tuned(X, 2)
    with use_backend("interpreter"):
        tuned(X)
    unbudgeted, more = tune(budget=0)
    unbudgeted(X)
    assert (seen, more, file.exists()) == ([4, 2, 8], [8], False)


def test_an_edited_value_is_used_if_it_has_the_right_type(tune, file):
    tune(values=(8,))[0](X)
    text = file.read_text()
    file.write_text(text.replace('"rows": 8', '"rows": 4.0'))
    tuned, seen = tune(values=(8,))
    tuned(X)
    assert repr(seen) == "[4]"
    file.write_text(text.replace('"rows": 8', '"rows": "4"'))
    with pytest.raises(SetupError, match=r'(?s)tuning.json:8.*rows is "4"'):
        tune(values=(8,))[0](X)


def test_a_search_leaves_a_ref_alone(tune):
    def update(ref, rows):
        ref[...] = double(ref[...], rows)

    ref = jax.new_ref(jnp.asarray(X))
    tune(update)[0](ref)
    np.testing.assert_array_equal(ref[...], 2 * X)


def test_given_inputs_are_searched_on(tune):
    def flawed_on_sevens(x, rows):
        return jnp.where(x == 7, rows, x)

    tuned, _ = tune(flawed_on_sevens, inputs=lambda x: (jnp.full(x.shape, 7, x.dtype),))
    with pytest.warns(pl.TilaxWarning, match="another answer"):
        jax.jit(tuned)(X)


def test_an_unwritable_file_only_warns(tune, file):
    file.write_text("")
    with pytest.warns(pl.TilaxWarning, match="cannot save"):
        np.testing.assert_array_equal(tune(file=file / "inside.json")[0](X), 2 * X)


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        (double, {}, "dict of candidates"),
        ({"rows": []}, {}, "candidates for rows"),
        ({"rows": 8}, {}, "candidates for rows"),
        ({"rows": [object()]}, {}, "stored as JSON"),
        ({"cols": [8]}, {}, "takes no 'cols'"),
        ({}, {"budget": -1}, "budget is -1"),
    ],
)
def test_bad_arguments(candidates, options, message):
    with pytest.raises(pl.TilaxError, match=message) as caught:
        autotune(candidates, **options)(double)
    assert caught.value.loc.file == __file__


def test_a_second_process_runs_no_search(file):
    script = (
        "import sys, jax, tilax.tuning\n"
        "@tilax.tuning.autotune({'n': [1, 2]}, file=sys.argv[1], budget=5, compiler=False)\n"
        "def f(x, n):\n    print(n)\n    return x + 1\n"
        "jax.jit(f)(jax.numpy.ones(4))"
    )
    command = [sys.executable, "-c", script, str(file)]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    assert "Tuned f" in first.stderr and "Tun" not in second.stderr
    assert second.stdout.split() == first.stdout.split()[-1:]
