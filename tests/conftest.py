"""What all tests share: the `backend` fixture, the `--slow` flag, and a cache of their own."""

import importlib.util
import os
from unittest import mock

import jax
import pytest

from tilax.call import use_backend

jax.config.update("jax_num_cpu_devices", 8)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Many tests start a process, which would compile all of Tilax again.

BACKENDS = {"cpu": "", "interpreter": "interpreter", "triton-interpreter": "triton-interpreter", "cuda": ""}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--kernels", type=int, help="how many random kernels each test in tests/fuzz draws")
    parser.addoption("--kernel-seed", type=int, default=0, help="the seed of those kernels")
    parser.addoption("--no-shrink", action="store_true", help="report a failing random kernel as it was drawn")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    _make_xla_compile_quickly()


def _make_xla_compile_quickly():
    """XLA compiles thousands of small references here. The processes that tests start keep its defaults."""
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            jax.numpy.zeros(1)  # XLA reads its flags once.


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in mark.args[0] for mark in marks):
        has_gpu = jax.default_backend() == "gpu"
        metafunc.parametrize("backend", [name for name in BACKENDS if name != "cuda" or has_gpu], indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILAX_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("tilax-cache")))
        yield


@pytest.fixture
def backend(request, monkeypatch):
    """Runs a test once on each backend, and gives its name.

    To choose fewer: `@pytest.mark.parametrize("backend", ["cpu"], indirect=True)`.
    """
    name = request.param
    if name in ("triton-interpreter", "cuda") and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed: it comes with the extra `cuda`, on Linux")
    monkeypatch.setenv("TILAX_BACKEND", BACKENDS[name])  # For the threads and processes that a test starts.
    device = jax.devices("gpu" if name == "cuda" else "cpu")[0]
    with use_backend(BACKENDS[name] or "compiled"), jax.default_device(device):
        yield name
