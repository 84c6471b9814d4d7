"""Run Python with JAX's CUDA plugin on the mock driver: `python -m rig [OPTIONS] ARGUMENTS...`.

Every kernel, XLA's too, runs in the PTX emulator, and so do those of any process that the program starts.
There is no cuBLAS, cuDNN or NCCL, and the emulator is slow, so compute references with NumPy or on the CPU device.
"""

import argparse
import os
import sys

from rig.driver import setup


def main():
    parser = argparse.ArgumentParser(prog="python -m rig", description=__doc__, allow_abbrev=False)
    parser.add_argument("--devices", type=int, help="how many GPUs there are (default: one for each capability)")
    parser.add_argument("--capability", default="90", help="of all GPUs, or of each, such as 90,80 (default: 90)")
    parser.add_argument("--driver", default=setup.DRIVER, help="the CUDA version of the driver (default: %(default)s)")
    parser.add_argument("--install", action="store_true", help="install the plugin, where only the rig finds it")

    # The options end at the first word that is not the rig's own, such as -m or a script.
    words, end = sys.argv[1:], 0
    while end < len(words) and (words[end].startswith("--") or words[end] == "-h"):
        end += 2 if words[end] in ("--devices", "--capability", "--driver") else 1
    options = parser.parse_args(words[:end])
    if options.install:
        return setup.install_plugin()
    if not setup.has_plugin():
        parser.error("JAX's CUDA plugin is missing. Run `python -m rig --install`.")

    try:
        capabilities = [int(word) for word in options.capability.split(",")]
        if options.devices is not None and len(capabilities) == 1:
            capabilities *= options.devices
        if options.devices not in (None, len(capabilities)):
            parser.error("--capability takes one value, or one for each device")
        environment = setup.environment(capabilities, options.driver)
    except ValueError as error:
        parser.error(str(error))
    os.execve(sys.executable, [sys.executable, *words[end:]], environment)


if __name__ == "__main__":
    main()
