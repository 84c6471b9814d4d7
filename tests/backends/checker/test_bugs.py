"""Each kernel of `bugs.py` is reported at its line, and its mended twin passes."""

import inspect
import re

import jax
import numpy as np
import pytest
from backends.checker.bugs import BUGS

import tilax
from tilax.launch.options import use_backend


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", BUGS)
@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
@pytest.mark.filterwarnings("ignore:The grid does not cover the output")
def test_the_fault_is_reported_at_its_line(name, wrap):
    case, pattern = BUGS[name]
    source, first = inspect.getsourcelines(case)
    (line,) = (n for n, text in enumerate(source, first) if text.rstrip().endswith("# here"))
    with pytest.raises(tilax.KernelError) as caught, tilax.checked(nans="NaN" in pattern):
        jax.block_until_ready(wrap(lambda: case(True))())
    report = str(caught.value)
    assert re.search(pattern, report, re.DOTALL), report
    assert f"bugs.py:{line}," in report.partition("Cause:")[0], report
    assert "^" in report


@pytest.mark.parametrize("name", BUGS)
def test_the_twin_passes_with_the_interpreters_result(name):
    case, _ = BUGS[name]
    with tilax.checked(nans=True):
        found = case(False)
    with use_backend("interpreter"):
        np.testing.assert_array_equal(jax.tree.leaves(found)[0], jax.tree.leaves(case(False))[0])
