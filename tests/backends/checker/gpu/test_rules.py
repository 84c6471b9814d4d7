"""Each mistake is reported at its lines, whichever thread plays which role, and its mended twin passes."""

import inspect
import re

import jax
import numpy as np
import pytest
from backends.checker.gpu import copying, ordering, products  # noqa: F401
from backends.checker.gpu.cases import MISTAKES, TOLERATED

import tilax


def with_roles(kernels):
    swapped = [pytest.param(x, True, id=f"{name}-swapped") for name, x in kernels.items() if x.has_roles]
    return [pytest.param(x, False, id=name) for name, x in kernels.items()] + swapped


@pytest.mark.parametrize(("kernel", "is_swapped"), with_roles(MISTAKES))
def test_the_mistake_is_reported_at_its_lines(kernel, is_swapped):
    with pytest.raises(tilax.KernelError) as caught, tilax.checked():
        jax.block_until_ready(kernel(True, is_swapped))
    report = str(caught.value)
    assert re.search(kernel.pattern, report, re.DOTALL), report
    assert "\nFix: " in report
    source, first = inspect.getsourcelines(kernel.body)
    for line in (n for n, text in enumerate(source, first) if text.rstrip().endswith("# here")):
        assert f"{inspect.getfile(kernel.body)}:{line}," in report, report


@pytest.mark.parametrize(("kernel", "is_swapped"), with_roles(MISTAKES | TOLERATED))
def test_the_right_kernel_passes(kernel, is_swapped):
    with tilax.checked():
        np.testing.assert_array_equal(kernel(False, is_swapped), kernel.expected)
