"""What starts Tilax in a program that never mentions it: `tilax run`, and the options of pytest that are defined here.

It lives outside the package so that it loads without JAX, which reads its environment variables on import: the program
may still want to set them.
"""

from typing import Any

from tilax_hook import devices, imports

COUNTER_VARIABLE = "_TILAX_CALL_COUNTER"  # Names the file in which `tilax/runtime/calls.py` counts for `tally.py`.


def pytest_addoption(parser: Any) -> None:
    add = parser.getgroup("tilax").addoption
    add("--tilax", action="store_true", help="run Pallas kernels with Tilax")
    add("--tilax-as", metavar="DEVICE", help=f"also let the CPU stand in for one of: {', '.join(devices.KNOWN)}")
    add("--tilax-require-kernels", action="store_true", help="also fail the run if no kernel ran")


def pytest_load_initial_conftests(early_config: Any) -> None:
    options = early_config.known_args_namespace
    if not (options.tilax or options.tilax_as is not None or options.tilax_require_kernels):
        return
    import pytest

    from tilax_hook.tally import Tally

    try:
        device = devices.requested(options.tilax_as)
    except devices.UnknownDeviceError as error:
        raise pytest.UsageError(f"{error} {devices.CHOICES}") from None
    if device:
        devices.request(device)
    early_config.pluginmanager.register(Tally(device, is_required=options.tilax_require_kernels), "tilax-tally")
    imports.install_when_needed()
