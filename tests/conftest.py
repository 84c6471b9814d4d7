"""What all tests share: the `backend` fixture, the flags that choose tests, and a cache of their own."""

import argparse
import contextlib
import gc
import importlib.util
import os
import zlib
from unittest import mock

import gpus
import jax
import pytest

from tilax.launch.options import use_backend

jax.config.update("jax_num_cpu_devices", 8)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Many tests start a process, which would compile all of Tilax again.
# Each worker, and each process that a test starts, would otherwise claim three quarters of a GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

BACKENDS = ("cpu", "interpreter", "triton-interpreter", "ptx", "cuda")
_USUAL_PTX_SHARE = 0.02  # Each case compiles for about a second.


def _share(text):
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(text)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption(
        "--ptx-share",
        type=_share,
        help=f"the share of cases to run as PTX, always the same ones ({_USUAL_PTX_SHARE}, or with --slow, 1)",
    )
    parser.addoption(
        "--ptx-capability", type=int, choices=(80, 90), default=90, help="what the backend ptx compiles for"
    )
    parser.addoption("--kernels", type=int, help="how many random kernels each test in tests/fuzz draws")
    parser.addoption("--kernel-seed", type=int, default=0, help="the seed of those kernels")
    parser.addoption("--no-shrink", action="store_true", help="report a failing random kernel as it was drawn")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "ptx: runs compiled PTX in the emulator")
    config.addinivalue_line("markers", "gpu: runs on a GPU, and is left out without one")
    gpus.prefer_platform("cpu")
    _make_xla_compile_quickly()


def _make_xla_compile_quickly():
    """XLA compiles thousands of small references here. The processes that tests start keep its defaults."""
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            jax.numpy.zeros(1)  # XLA reads its flags once.


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    is_slow, share = config.getoption("--slow"), config.getoption("--ptx-share")
    if share is None:
        share = 1 if is_slow else _USUAL_PTX_SHARE
    kept, dropped = [], []
    for item in items:
        name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        checks_ir = "check" in item.fixturenames and item.path.parent.name == "cuda"  # It runs machine code itself.
        is_sampled = zlib.crc32(item.nodeid.encode()) < share * 2**32
        if is_sampled and (name == "ptx" or checks_ir):
            item.add_marker("ptx")
        if name == "cuda" or (checks_ir and gpus.card()):
            item.add_marker("gpu")
        is_left_out = (
            (name == "ptx" and not is_sampled)
            or (item.get_closest_marker("slow") and not is_slow)
            or (item.get_closest_marker("gpu") and not gpus.card())
        )
        (dropped if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_runtest_logfinish():
    """JAX's caches grow throughout a run. Once frozen, they are not scanned by every full collection."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report what is still alive at exit as leaks.


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in mark.args[0] for mark in marks):
        metafunc.parametrize("backend", BACKENDS, indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILAX_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("tilax-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _processes_on_the_cpu():
    """The processes that tests start leave a GPU alone, unless their backend is "cuda"."""
    with pytest.MonkeyPatch.context() as patch:
        if gpus.card():
            patch.setenv("JAX_PLATFORMS", "cpu")
        yield


@pytest.fixture
def backend(request, monkeypatch):
    """Runs a test once on each backend, and gives its name.

    To choose fewer: `@pytest.mark.parametrize("backend", ["cpu"], indirect=True)`. Tests hold float32 dots to float32's
    accuracy, so on "ptx" and "cuda" the default precision is `highest`. To meet TF32 there, a test asks for it.
    """
    name = request.param
    if name not in ("cpu", "interpreter") and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed: it comes with the extra `cuda`, on Linux")
    ptx = f"ptx-{request.config.getoption('--ptx-capability')}"
    setting = {"cpu": "", "cuda": "", "ptx": ptx}.get(name, name)
    monkeypatch.setenv("TILAX_BACKEND", setting)  # For the threads and processes that a test starts.
    with contextlib.ExitStack() as stack:
        if name == "cuda":
            monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
            stack.enter_context(gpus.on_card())
        else:
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if name == "ptx":
            stack.enter_context(gpus.ptx_backends())
        if name in ("ptx", "cuda"):
            stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(use_backend(setting or "compiled"))
        yield name
