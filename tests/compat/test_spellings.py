"""Every name that some version of Pallas has imports from Tilax."""

import subprocess
import sys

NAMES = {
    "": """
        ANY BlockDim BlockSpec Blocked BoundedSlice Buffered CompilerParams CostEstimate DeviceIdType Element GridSpec
        HOST Indirect MemoryRef MemorySpace RevisitMode Slice Squeezed align_to atomic_add atomic_and atomic_cas
        atomic_max atomic_min atomic_or atomic_xchg atomic_xor broadcast_to cdiv core_map debug_check
        debug_checks_enabled debug_print delay dot ds dslice empty empty_like empty_ref_like enable_debug_checks
        enable_poison_buffers estimate_cost get_global kernel load loop lower_as_mlir max_contiguous multiple_of
        next_power_of_2 no_block_spec num_programs pad_ref pallas_call pallas_call_p pallas_export_experimental
        program_id reciprocal run_scoped run_state select_ref semaphore semaphore_read semaphore_signal semaphore_wait
        squeezed store strides_from_shape swap when with_scoped
    """,
    ".tpu": """
        ACC ANY BufferType BufferedRef BufferedRefBase CoreMemorySpace CoreType DeviceIdType HOST KernelType
        PipelineStep TensorCoreMesh annotate bitcast conv core create_tensorcore_mesh delay einshape
        emit_pipeline_with_async_prefetch get_barrier_semaphore get_pipeline_schedule get_tpu_info_for_chip
        has_memory_space join_bits make_async_copy make_pipeline_allocations matmul_acc_lhs matmul_lhs_fifo matmul_pop
        matmul_pop_fifo matmul_push_rhs pack_fp6 reciprocal repeat request_p_state semaphore semaphore_read
        semaphore_signal semaphore_wait split_bits sync_copy unpack_fp6
    """,
    ".tpu.core": "CompilerParams MemorySpace",
    ".triton": """
        CUSTOM_CALL_TARGET_NAME GpuInfo GpuVersion dot get_gpu_info get_gpu_info_from_version is_gpu_device
    """,
    ".fuser": "Fusion fuse fusible pull_block_spec",
    ".mosaic_gpu": "Barrier kernel load max transform_ref transpose_ref wait_gmem_to_smem",
    ".tpu_sc": "VectorSubcoreMesh",
}

SCRIPT = f"""
import importlib, warnings, tilax
tilax.install()
warnings.simplefilter("error")
for root in "jax.experimental.pallas", "jax.pallas":
    for suffix, names in {NAMES!r}.items():
        module = importlib.import_module(root + suffix)
        print(*(root + suffix + "." + name for name in names.split() if not hasattr(module, name)))

from jax.experimental.pallas.ops.tpu.ragged_paged_attention import tuned_block_sizes
assert tuned_block_sizes.get_tpu_version() == 6
"""


def test_every_spelling_resolves_under_both_roots():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == []
