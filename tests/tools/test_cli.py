"""The `tilax` command."""

import re

import jax.numpy as jnp
import pytest

from tilax import ops
from tilax.errors import SetupError
from tilax.tools.cli import main

QUICK = ["bench", "matmul", "--size", "40", "--seconds", "0.01"]


def test_bench_checks_and_times_each_dtype(capsys):
    assert main(QUICK) == 0
    rows = re.findall(r"matmul 40\^3 (\w+)(?: +[\d.]+){5}x  ok", capsys.readouterr().out)
    assert rows == ["float32", "bfloat16", "int8"]


@pytest.mark.parametrize(("dtype", "fault"), [("float32", 0.5), ("float32", jnp.nan), ("int8", 1)])
def test_bench_fails_on_one_wrong_element(capsys, monkeypatch, dtype, fault):
    def faulty(x, y, out_dtype):
        return jnp.dot(x, y, preferred_element_type=out_dtype).at[3, 5].add(fault)

    monkeypatch.setattr(ops, "matmul", faulty)
    assert main([*QUICK, "--dtype", dtype]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_setup_error_is_one_message(capsys, monkeypatch):
    def broken(*args, **kwargs):
        raise SetupError("no compiler", fix="install one")

    monkeypatch.setattr(ops, "matmul", broken)
    assert main(QUICK) == 1
    assert capsys.readouterr().err == "tilax: no compiler\nFix: install one\n"


@pytest.mark.parametrize("arguments", [[], ["bench", "sort"], [*QUICK, "--size", "0"], [*QUICK, "--seconds", "inf"]])
def test_bad_arguments_print_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: tilax" in capsys.readouterr().err
