import pytest
from support.passes import CPU, GPU, assert_final_form, assert_same_results
from support.random_kernels import random_case

from tilax.backends.interpreter import interpret
from tilax.errors import BoundsError
from tilax.passes import optimize
from tilax.passes.pipeline import OPTIONAL
from tilax.passes.refuse import drop_asserts


def check(seed):
    kernel, inputs = random_case(seed)
    target = GPU if seed % 3 == 0 else CPU
    without = [OPTIONAL[seed // 5 % len(OPTIONAL)]] if seed % 5 == 0 else []
    try:
        optimized = optimize(kernel, target, without=without)
        assert_final_form(optimized)
        interpret(optimized, inputs)
    except BoundsError:
        with pytest.raises(BoundsError):
            interpret(kernel, inputs)
    else:
        assert_same_results(kernel if target.can_stop else drop_asserts(kernel), optimized, inputs)


@pytest.mark.parametrize("first", [*range(0, 100, 25), pytest.param(1000, marks=pytest.mark.slow)])
def test_passes_keep_meaning(first):
    for seed in range(first, first + (25 if first < 1000 else 1500)):
        check(seed)
