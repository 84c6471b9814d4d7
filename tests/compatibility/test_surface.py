"""Code that was written for a release still works: nothing in its `api.json` is dropped or narrowed.

The files in a release's folder were made by that release, and are never made again. Additions pass.
"""

import argparse
import enum
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilax
from tilax.tools import cli

API = json.loads((Path(__file__).parent / "0.1.0/api.json").read_text())


def check_calls(function, old, where):
    """Each way of calling it that worked still binds each argument to the same parameter."""
    signature = inspect.signature(function.__call__ if isinstance(function, enum.Enum) else function)
    kinds = {parameter.kind.name for parameter in signature.parameters.values()}
    assert {p["kind"] for p in old if p["kind"].startswith("VAR_")} <= kinds, where
    fixed = [p for p in old if not p["kind"].startswith("VAR_")]
    for given in (fixed, [p for p in fixed if "default" not in p]):
        for by_position in (["POSITIONAL_ONLY"], ["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"]):
            args = [p["name"] for p in given if p["kind"] in by_position]
            bound = signature.bind(*args, **{p["name"]: p["name"] for p in given if p["name"] not in args})
            named = [p["name"] for p in given if p["kind"] != "POSITIONAL_ONLY" and p["name"] in signature.parameters]
            assert [bound.arguments.get(name) for name in named] == named, where
    for p in fixed:
        if p.get("default", "...") != "..." and p["name"] in signature.parameters:  # "..." is no plain value.
            now = signature.parameters[p["name"]].default
            assert (now.name if isinstance(now, enum.Enum) else repr(now)) == p["default"], (where, p["name"])


def check_members(owner, members, prefix):
    for name, old in members.items():
        where = f"{prefix}.{name}"
        assert hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()), f"{where} is gone"
        thing = getattr(owner, name, None)
        is_kind = {"module": inspect.ismodule, "class": inspect.isclass, "callable": callable}.get(old["kind"])
        assert is_kind is None or is_kind(thing), f"{where} is no longer a {old['kind']}"
        if "parameters" in old:
            check_calls(thing, old["parameters"], where)
        if "bases" in old:
            assert set(old["bases"]) <= {base.__name__ for base in thing.__mro__}, where
        check_members(thing, old.get("members", {}), where)


@pytest.mark.parametrize("module", API["modules"])
def test_names_parameters_defaults_and_bases(module):
    check_members(importlib.import_module(module), API["modules"][module], module)


@pytest.mark.parametrize(
    "narrowed",
    [lambda x: x, lambda y, x=1: x, lambda x, y=2: x, lambda x, y: x, lambda x, *, y=1: x, lambda x, y=1, /: x],
)
def test_the_check_notices_a_narrower_function(narrowed):
    old = [
        {"name": "x", "kind": "POSITIONAL_OR_KEYWORD"},
        {"name": "y", "kind": "POSITIONAL_OR_KEYWORD", "default": "1"},
    ]
    check_calls(lambda x, y=1, z=0: x, old, "wider")
    with pytest.raises((AssertionError, TypeError)):
        check_calls(narrowed, old, "narrower")


@pytest.mark.parametrize("command", API["commands"])
def test_commands_and_their_arguments(command, monkeypatch):
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser, *_: sys.exit(parsers.append(parser)))
    with pytest.raises(SystemExit):
        cli.main([])
    actions = parsers[0]._subparsers._group_actions[0].choices[command]._actions
    now = {name: action for action in actions for name in action.option_strings or [f"<{action.dest}>"]}
    old = API["commands"][command]
    for name, was in old.items():
        takes = str(1 if now[name].nargs is None else now[name].nargs)
        assert takes in (was["takes"], *{"1": "?+*", "?": "*", "+": "*"}.get(was["takes"], "")), name
        assert not now[name].choices or set(was["choices"] or [None]) <= set(map(str, now[name].choices)), name
    assert all(old.get(name, {}).get("required") for name, action in now.items() if action.required)


def test_variables_are_still_read():
    source = "".join(path.read_text() for path in Path(tilax.__file__).parent.rglob("*.py"))
    assert [name for name in API["variables"] if f'"{name}"' not in source] == []


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(max(map(len, API["variables"].values()))))
def test_a_kernel_runs_under_each_value_of_each_variable(turn):
    settings = {name: values[turn] for name, values in API["variables"].items() if turn < len(values)}
    if settings.get("TILAX_BACKEND") == "triton-interpreter":
        pytest.importorskip("triton")
    script = "import numpy, tilax; x = numpy.float32(3); print(tilax.pallas_call(lambda x, o: o.set(-x[...]), x)(x))"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings) == b"-3.0\n"
