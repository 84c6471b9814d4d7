"""What the tests of first mistakes share: kernels made from source text, and the parts of a report."""

import functools
import itertools
import linecache
import math
import re
import textwrap
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax import tpu as pltpu
from tilax import triton as pltriton
from tilax.backends.interpreter import interpret
from tilax.launch.primitive import trace_kernels

X = np.arange(8, dtype=np.float32)
_NAMES = {"jax": jax, "jnp": jnp, "np": np, "lax": lax, "math": math, "functools": functools, "X": X}
_NAMES |= {"pl": pl, "pltpu": pltpu, "pltriton": pltriton, "plgpu": plgpu}
_numbers = itertools.count()


class Report(NamedTuple):
    summary: str
    line: str  # The innermost that it quotes.
    cause: str
    fix: str


def parts(error):
    found = re.match(r"(?s)([^\n]*)\n(.*)\nCause: ([^\n]*)\nFix: ([^\n]*)", str(error))
    assert found, str(error)
    quotes = [line.strip() for line in found[2].splitlines() if line.startswith("    ") and line.strip(" ^")]
    return Report(found[1], quotes[-1] if quotes else "", found[3], found[4])


def defined(source, has_source=True):
    """The names that `source` defines. Reports can quote its lines, unless it is to be like code typed at a prompt."""
    path, names = f"/written/by/hand/{next(_numbers)}.py", dict(_NAMES)
    if has_source:
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), names)
    return names


def kernel_of(body, has_source=True):
    """A kernel whose `body` has `x_ref`, `o_ref`, their `view`, the value `x` and the program's index `i`."""
    start = "def kernel(x_ref, o_ref):\n    i, x, view = pl.program_id(0), x_ref[...], x_ref.at[:]\n"
    return defined(start + textwrap.indent(body, "    ") + "\n", has_source)["kernel"]


def result_of(function, x=X):
    """The output of the one call that `function(x)` makes, with no compiler."""
    (kernel,) = trace_kernels(function, x)
    return interpret(kernel, [x])[0]
