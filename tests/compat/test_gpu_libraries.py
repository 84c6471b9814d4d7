"""What libraries of Mosaic GPU kernels ask of the device, and the helpers that Tokamax writes in MLIR."""

import types

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import interpreted, ints, launch, ops_of
from support.processes import python

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.compat.gpu_facts import _CpuAttribute
from tilax.compat.tokamax import know_tokamax
from tilax.ir import ops

SCRIPT = """
import jax, tilax
from jax._src import lib, xla_bridge
tilax.install()
assert not xla_bridge.backends_are_initialized()
from jax.experimental.pallas.ops.gpu import attention_mgpu, hopper_matmul_mgpu

def answers():
    names = "core_count", "shared_memory_per_block_optin", "compute_capability"
    return [getattr(jax.devices()[0], name, None) for name in names]

with jax.set_mesh(jax.make_mesh((1,), ("x",))):
    print(hopper_matmul_mgpu.get_num_sms(), jax.devices()[0].platform, *answers())
assert lib.cuda_versions or attention_mgpu.cuda_versions.cuda_runtime_get_version() == 13000
for name in "a100", "tpu-v5p":
    tilax.install(name)
    print(*answers())
"""


def test_a_cpu_has_a_card_s_sizes_and_no_compute_capability():
    assert python("-c", SCRIPT).splitlines() == ["132 cpu 132 232448 None", "108 166912 8.0", "2 None None"]


def test_a_real_card_keeps_its_own_answer():
    class Device:
        platform, core_count = "gpu", _CpuAttribute("core_count", 132)

        def __getattr__(self, name):
            return 58

    assert Device().core_count == 58


# Functions with the names and the closures of Tokamax's. None of them may run.
LIBRARY = """
meet_warps = plgpu.inline_mgpu()(lambda _: 1 / 0)

def named(name, **types):
    def function(_, *args):
        1 / 0
    function.__name__ = name
    return plgpu.inline_mgpu(**types)(function)

def bar(operation, barrier_id, num_threads):
    if isinstance(barrier_id, int):
        def bar_op(_):
            return operation, barrier_id, num_threads, 1 / 0
        return plgpu.inline_mgpu()(bar_op)()
    def bar_op(_, barrier_id):
        return operation, num_threads, 1 / 0
    return plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT,))(bar_op)(barrier_id)

def unpack(x):
    plgpu.Layout.TCGEN05_TMEM_NATIVE.to_mgpu()
    return named("unpack_booleans", return_type=plgpu.ShapeDtypeStruct((len(x), 8 * x.shape[1]), bool, None))(x)
"""


@pytest.fixture(scope="module")
def library():
    know_tokamax()
    module = types.ModuleType("tokamax._src.mosaic_gpu")
    module.plgpu = plgpu
    exec(compile(LIBRARY, "library.py", "exec"), vars(module))
    return module


def test_fences_are_known_and_other_functions_are_refused(library):
    @launch(ints())
    def run(_out_ref):
        library.meet_warps()
        for name in "fence_async_shared_cta", "tcgen05_wait_ld", "tcgen05_fence_before_thread_sync", "tcgen05_wait_st":
            library.named(name)()

    kinds = [op.kind for op in ops_of(run) if isinstance(op, ops.Fence)]
    assert kinds == ["commit_smem", "wait_load_tmem", "order_tensor_core", "commit_tmem"]
    with pytest.raises(pl.UnsupportedError, match="encode is an inline_mgpu function"):
        launch(ints())(lambda out_ref: library.named("encode")())()


@interpreted
def test_bits_and_votes(library, backend):
    x = np.int8([[-128, 5], [0, 0]])

    @launch(ints(2, 16))
    def run(x_ref, out_ref):
        votes = [library.named("warp_any")(x_ref[row] != 0) for row in range(2)]
        out_ref[...] = library.unpack(x_ref[...]) + 2 * jnp.stack(votes)[:, None]

    np.testing.assert_array_equal(run(x), np.unpackbits(x.view(np.uint8), 1, bitorder="little") + np.int32([[2], [0]]))


@pytest.mark.parametrize("interpret", [False, plgpu.InterpretGPUParams(detect_races=True)], ids=["compiled", "checker"])
def test_named_barriers_count_threads_and_warps(library, interpret):
    """One warp produces for two threads, so a phase takes 32 + 2 * 128 lanes."""

    @launch(ints(2, 4), plgpu.SMEM((2,), np.int32), threads=3, interpret=interpret)
    def run(out_ref, slots):
        thread = lax.axis_index("thread")

        @pl.loop(0, 4)
        def _(step):
            def produce():
                slots[step % 2] = 10 + step
                library.bar("arrive", 1 + step % 2, 288)
                library.bar("sync", 3, 288)

            pl.when(thread == 2)(lambda: plgpu.warp_map(lambda warp: pl.when(warp == 1)(produce)))

            @pl.when(thread < 2)
            def _():
                library.bar("sync", 1 + step % 2, 288)
                out_ref[thread, step] = slots[step % 2]
                library.bar("arrive", 3, 288)

    np.testing.assert_array_equal(run(), [10 + np.arange(4)] * 2)
