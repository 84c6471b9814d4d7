"""Running Python in a process of its own."""

import os
import subprocess
import sys
import textwrap


def python(*arguments, cwd=None, status=0, **variables):
    """What it prints, on the CPU. After a failure, that includes its errors."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, *map(textwrap.dedent, map(str, arguments))]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)
