"""A fault reaches whoever started its kernel, and no one else."""

import contextlib
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.launch import checking, faults
from tilax.launch.options import use_backend

X = np.arange(8, dtype=np.float32).reshape(4, 2)


def pick(row, **options):
    return pl.pallas_call(lambda at_ref, x_ref, o_ref: o_ref.set(x_ref[at_ref[...]]), X[0], **options)(np.int32(row), X)


def fail_under_jit(row, **options):
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: pick(row, **options))().block_until_ready()


def test_a_caught_fault_is_not_raised_by_later_kernels():
    options = {"interpret": pltpu.InterpretParams()}
    fail_under_jit(7, **options)
    np.testing.assert_array_equal(pick(1, **options), X[1])
    fail_under_jit(8, **options)
    with pytest.raises(pl.BoundsError, match="index is 9"):
        pick(9, **options)
    fail_under_jit(8, **options)
    with pl.checked():
        pass


def test_a_block_raises_its_own_fault_once_however_many_kernels_follow():
    finished = []
    with pytest.raises(pl.BoundsError, match="index is 7"), pl.checked():
        with pytest.raises(pl.BoundsError, match="index is 9"):
            pick(9)
        fail_under_jit(7)
        with pl.checked():
            finished.append(pick(1))
    np.testing.assert_array_equal(finished, [X[1]])


def test_a_block_does_not_raise_the_fault_of_another_thread():
    has_failed, may_end, caught = threading.Event(), threading.Event(), []

    def other():
        try:
            with pl.checked():
                fail_under_jit(7)
                has_failed.set()
                may_end.wait(60)
        except pl.BoundsError as fault:
            caught.append(str(fault))

    thread = threading.Thread(target=other)
    try:
        with pl.checked():
            thread.start()
            has_failed.wait(60)
            np.testing.assert_array_equal(pick(1), X[1])
    finally:
        may_end.set()
        thread.join()
    assert "index is 7" in caught[0]


def test_what_crosses_xla_is_utf8_and_names_no_file_of_the_users():
    error = faults.for_xla(pl.KernelError("caf\udce9\0!"))
    assert str(error).endswith("caf\\udce9\\x00!\n")
    assert (error.__traceback__.tb_frame.f_code.co_filename, error.__traceback__.tb_frame.f_back) == ("<tilax>", None)


SCRIPT = """
import os, numpy as np, tilax as pl

def reads_too_far(at_ref, o_ref):
    pl.debug_print("caf\\udce9")
    o_ref[0] = at_ref[at_ref[0]]

try:
    np.asarray(pl.pallas_call(reads_too_far, np.int32([0]))(np.int32([7])))
except Exception as error:
    print("caught", "caf\\\\udce9" in str(error), flush=True)
os._exit(0)  # JAX would report the failure again.
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("setting", ["TILAX_CHECK=1", "TILAX_BACKEND=interpreter"])
def test_faults_in_a_file_whose_path_is_not_utf8(tmp_path, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    (script := tmp_path / "caf\udce9.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"caf\\udce9\ncaught True\n"), done.stderr


def sharded(x):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))


@pytest.mark.parametrize("scope", [pl.checked, lambda: use_backend("interpreter")], ids=["checker", "interpreter"])
def test_a_sharded_operand_needs_no_shard_map(scope, capfd):
    def kernel(x_ref, o_ref):
        pl.debug_print("once")
        o_ref[...] = x_ref[...][::-1] + 2**40

    with jax.enable_x64(True), scope():
        x = sharded(np.arange(4))
        np.testing.assert_array_equal(jax.jit(pl.pallas_call(kernel, x))(x), np.arange(4)[::-1] + 2**40)
        jax.effects_barrier()
    assert capfd.readouterr().out == "once\n"


@pytest.mark.parametrize("screened_from", [2**62, pytest.param(0, marks=pytest.mark.slow)])
def test_a_fault_on_a_sharded_operand(monkeypatch, screened_from):
    monkeypatch.setattr(checking, "SCREENED_FROM", screened_from)
    call = pl.pallas_call(lambda at_ref, x_ref, o_ref: o_ref.set(x_ref[at_ref[...]]), X[0])
    with pl.checked():
        with pytest.raises(pl.BoundsError, match="index is 7"):
            call(np.int32(7), sharded(X))
        np.testing.assert_array_equal(jax.jit(call)(np.int32(3), sharded(X)), X[3])
