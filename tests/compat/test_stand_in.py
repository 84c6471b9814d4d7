"""Standing in for an accelerator. It changes the process, so one script asks every question."""

import ast

import jax
import pytest
from support.processes import python

import tilax
from tilax import _jax
from tilax.errors import SetupError

SCRIPT = """
import jax, numpy as np, tilax
from jax import default_backend
from jax._src import test_util as jtu
from jax.extend.backend import get_backend
from tilax import tpu, triton

tilax.install()
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import tuned_block_sizes

def asked_within(module):
    return eval("jax.default_backend(), jax.devices()[0].device_kind", {"__name__": module, "jax": jax})

@jax.jit
def is_on_cpu():
    return default_backend() == "cpu"

def answers():
    device, info, mesh = jax.devices()[5], tpu.get_tpu_info(), jax.make_mesh((8,), ("x",))
    names = "num_cores", "core_count", "coords", "core_on_chip", "compute_capability"
    with jax.set_mesh(mesh):
        assert (info, tpu.is_tpu_device()) == (tpu.get_tpu_info(), device.platform == "tpu")
    assert device.platform == default_backend() == get_backend().platform == jtu.device_under_test()
    assert jax.devices(device.platform) == jax.local_devices(backend=device.platform) == jax.devices()
    assert mesh.abstract_mesh.abstract_device.device_kind == device.device_kind
    assert asked_within("jax._src.api") == asked_within("tilax.launch") == ("cpu", "cpu")
    assert asked_within("jaxtyping") == (device.platform, device.device_kind)
    assert info.sparse_core is None and is_on_cpu() == (device.platform == "cpu")
    is_hopper_or_later = jtu.is_cuda_compute_capability_at_least("9.0")
    return {
        "is": (device.platform, device.device_kind),
        "has": {name: getattr(device, name) for name in names if hasattr(device, name)},
        "tpu": (str(info.chip_version), info.num_cores, tuned_block_sizes.get_tpu_version()),
        "gpu": triton.is_gpu_device() and triton.get_gpu_info().compute_capability,
        "jtu": (jtu.is_device_tpu(5, "e"), jtu.is_device_tpu_at_least(6), is_hopper_or_later),
        "chips": len({tuple(getattr(other, "coords", ())) for other in jax.devices()}),
    }

found = {"": answers()}
for name in "tpu-v5e", "v5p", "tpu-v6e", "7x", "a100", "H100", "gpu-b200":
    tilax.install(name)
    found[name] = answers()
x = np.float32([1, 2])
assert tilax.pallas_call(lambda x_ref, out_ref: out_ref.set(-x_ref[...]), x)(x).tolist() == [-1, -2]
assert len(jax.devices("cuda")) == 8 and not tilax.launch.handlers.local_gpus()
print(found)
"""


def tpu(kind, chip, generation, jtu, cores=1, coords=(1, 2, 0), core=0, chips=8):
    has = {"num_cores": cores, "core_count": cores, "coords": list(coords), "core_on_chip": core}
    return {"is": ("tpu", kind), "has": has, "tpu": (chip, cores, generation), "gpu": False, "jtu": jtu, "chips": chips}


def other(platform, kind, has, capability):
    jtu = (False, False, capability >= 90)
    return {"is": (platform, kind), "has": has, "tpu": ("v6e", 1, 6), "gpu": capability, "jtu": jtu, "chips": 1}


def test_users_get_the_answers_of_each_device_and_only_on_request():
    assert ast.literal_eval(python("-c", SCRIPT, JAX_NUM_CPU_DEVICES="8")) == {
        "": other("cpu", "cpu", {"core_count": 132}, False),
        "tpu-v5e": tpu("TPU v5 lite", "v5e", 5, (True, False, False)),
        "v5p": tpu("TPU v5", "v5p", 5, (False, False, False), cores=2),
        "tpu-v6e": tpu("TPU v6 lite", "v6e", 6, (False, True, False)),
        "7x": tpu("TPU7x", "7x", 7, (False, True, False), coords=(0, 1, 0), core=1, chips=4),
        "a100": other("gpu", "NVIDIA A100-SXM4-80GB", {"core_count": 108, "compute_capability": "8.0"}, 80),
        "H100": other("gpu", "NVIDIA H100 80GB HBM3", {"core_count": 132, "compute_capability": "9.0"}, 90),
        "gpu-b200": other("gpu", "NVIDIA B200", {"core_count": 148, "compute_capability": "10.0"}, 100),
    }


@pytest.mark.parametrize("name", ["tpu", "", "tpu-h100", 6])
def test_an_unknown_device_lists_the_known_ones(name):
    with pytest.raises(SetupError, match=rf"(?s)for {name!r}.*test_stand_in.py.*Choose one of tpu-v5e, .*, b200"):
        tilax.install(name)


def test_an_unknown_device_in_the_environment_names_the_variable(monkeypatch):
    monkeypatch.setenv("TILAX_AS", "v9")
    with pytest.raises(SetupError, match="'v9', which TILAX_AS names"):
        tilax.install()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_real_accelerator_is_an_error_that_changes_nothing(monkeypatch, platform):
    before = jax.default_backend()
    monkeypatch.setattr(_jax, "expected_platform", lambda: platform)
    with pytest.raises(SetupError, match=rf"(?s)JAX runs on '{platform}'.*JAX_PLATFORMS=cpu"):
        tilax.install("tpu-v6e")
    assert jax.default_backend() == before
