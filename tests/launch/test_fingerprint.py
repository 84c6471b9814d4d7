"""A kernel's fingerprint depends on all that it says, and on nothing else."""

from support.tiled_kernels import F32, unary

from tilax.ir import verify
from tilax.launch.fingerprint import fingerprint
from tilax.passes import optimize
from tilax.passes.target import Target


def scaling(factor):
    def body(b, x, out):
        b.store(out, None, b.apply("mul", b.load(x), factor))

    return unary(body, (8,), dtype=F32)


def test_kernels_that_are_built_alike_have_one_fingerprint():
    assert fingerprint(scaling(2)) == fingerprint(scaling(2)) != fingerprint(scaling(3))
    assert fingerprint(scaling(0.0)) != fingerprint(scaling(-0.0))


def test_what_the_analyses_cache_on_a_kernel_is_no_part_of_its_fingerprint():
    analysed = scaling(2)
    verify(optimize(analysed, Target(can_stop=True)))
    assert fingerprint(analysed) == fingerprint(scaling(2))
