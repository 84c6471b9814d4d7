"""The devices that a CPU can stand in for, and the request that a process hands down to those that it starts."""

import os
from typing import NamedTuple

STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
_VARIABLE = "TILAX_AS"


class Device(NamedTuple):
    name: str
    platform: str
    kind: str
    cores: int  # A TPU's TensorCores, or a GPU's SMs.
    per_chip: int = 1  # How many such devices JAX makes of one chip.
    compute_capability: str | None = None
    shared_bytes: int | None = None  # The most shared memory that a GPU gives one block.


KNOWN = {
    device.name: device
    for device in (
        Device("tpu-v5e", "tpu", "TPU v5 lite", 1),
        Device("tpu-v5p", "tpu", "TPU v5", 2),
        Device("tpu-v6e", "tpu", "TPU v6 lite", 1),
        Device("tpu-7x", "tpu", "TPU7x", 1, per_chip=2),
        Device("a100", "gpu", "NVIDIA A100-SXM4-80GB", 108, compute_capability="8.0", shared_bytes=166912),
        Device("h100", "gpu", "NVIDIA H100 80GB HBM3", 132, compute_capability="9.0", shared_bytes=232448),
        Device("b200", "gpu", "NVIDIA B200", 148, compute_capability="10.0", shared_bytes=232448),
    )
}
CHOICES = f"Choose one of {', '.join(KNOWN)}."


class UnknownDeviceError(ValueError):
    pass


def requested(name: str | None = None) -> Device | None:
    """The device with this name, or else the one that this process inherits. `tpu-` and `gpu-` are optional."""
    inherited = os.environ.get(_VARIABLE)
    if name is None and not inherited:
        return None
    wanted = inherited if name is None else name
    for device in KNOWN.values():
        short = device.name.removeprefix("tpu-")
        if str(wanted).lower() in (short, f"{device.platform}-{short}"):
            return device
    source = f", which {_VARIABLE} names" if name is None else ""
    raise UnknownDeviceError(f"Tilax cannot stand in for {wanted!r}{source}.")


def request(device: Device) -> None:
    """Make each Python that this process starts install Tilax as `device`, through `startup/sitecustomize.py`."""
    os.environ[_VARIABLE] = device.name
    path = os.environ.get("PYTHONPATH")
    if not path:
        os.environ["PYTHONPATH"] = STARTUP_FOLDER
    elif STARTUP_FOLDER not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = STARTUP_FOLDER + os.pathsep + path


def is_requested() -> bool:
    return bool(os.environ.get(_VARIABLE))
