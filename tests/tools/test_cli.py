"""The `tilax` command."""

import json
import re

import jax.numpy as jnp
import pytest

from tilax import ops
from tilax.errors import SetupError
from tilax.timing.measure import Case, measure
from tilax.tools.cli import main

QUICK = ["bench", "--size", "small", "--seconds", "0.01"]


def test_bench_checks_and_times_a_family(capsys):
    assert main([*QUICK, "matmul", "matmul-tpu"]) == 0
    rows = re.findall(r"\d+%  (\S+ \w+)(?: +[\d.]+x?){6}  ok", capsys.readouterr().out)
    assert rows == ["matmul-tpu float32", "matmul-triton bfloat16", "matmul-int8 int8"]


def test_bench_prints_json(capsys):
    assert main([*QUICK, "matmul-tpu", "--json", "--scale", "2"]) == 0
    report = json.loads(capsys.readouterr().out)
    (kernel,) = report["kernels"]
    assert (report["version"], kernel["name"], kernel["correct"]) == (1, "matmul-tpu", True)
    assert (kernel["operations"], kernel["bytes"]) == (2 * 144 * 72 * 72, 4 * 5 * 72 * 72)
    assert kernel["speed"] == kernel["reference_seconds"] / kernel["kernel_seconds"]
    assert report["peaks"]["operations_per_second"]["float32"] > 0 < report["peaks"]["bytes_per_second"]


@pytest.mark.parametrize("fault", [0.5, jnp.nan])
def test_bench_fails_on_one_wrong_element(capsys, monkeypatch, fault):
    monkeypatch.setattr(ops, "matmul", lambda x, y: jnp.dot(x, y).at[3, 5].add(fault))
    assert main([*QUICK, "matmul-tpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_integer_results_must_be_exact():
    counts = jnp.full(8, 1 << 30)
    assert not measure("off by one", Case(lambda x: x.at[3].add(1), lambda x: x, [counts], 8), 0.001).correct


def test_a_setup_error_is_one_message(capsys, monkeypatch):
    def broken(*args, **kwargs):
        raise SetupError("no compiler", fix="install one")

    monkeypatch.setattr(ops, "matmul", broken)
    assert main([*QUICK, "matmul"]) == 1
    assert capsys.readouterr().err == "tilax: no compiler\nFix: install one\n"


@pytest.mark.parametrize("arguments", [[], ["bench", "sort"], [*QUICK, "--scale", "0"], [*QUICK, "--seconds", "inf"]])
def test_bad_arguments_print_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: tilax" in capsys.readouterr().err
