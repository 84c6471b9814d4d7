"""The emulator reports each mistake that is planted in PTX, and whatever it does not know."""

import re

import numpy as np
import pytest

from rig import ptx
from rig.handwritten import run
from rig.ptx import Fault, Unsupported, scheduler

# Each thread's word of shared memory, and that of its opposite number in the other warp.
PLACES = (
    "mad.lo.u32 %r1, %t, 4, %smem;  xor.b32 %r2, %r1, 128;  xor.b64 %d1, %index, 32;  mad.lo.u64 %d2, %d1, 4, %base0;"
)


def run_two_warps(body, **options):
    return run(
        PLACES + body, np.zeros(64 * options.get("programs", 1), np.int32), threads=64, shared_bytes=256, **options
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("frobnicate.b32 %r1, %r2;", "unknown instruction"),
        ("add.quickly.s32 %r1, %r2, %r2;", "unknown modifier .quickly"),
        ("add.ftz.s32 %r1, %r2, %r2;", "unknown modifier .ftz"),
        ("prmt.b32.f4e %r1, %r2, %r2, 1;", "unknown modifier .f4e"),
        ("ld.global.mmio.b32 %r1, [%d1];", "unknown modifier .mmio"),
        ("cvt.rn.f32.e2m1 %r1, %r2;", "expected one of"),
        ("max.f32 %r1, %r2, %r2, %r2;", "4 operands"),
        ("add.s64 %d1, %r2, 1;", "does not hold"),
        ("mov.u32 %r1, %clock;", "unknown register %clock"),
        ("mov.u32 %r1, %r99;", "unknown register %r99"),
        ("call vprintf;", "not a known function"),
        ("bar.arrive 1, 64;", "expected one of .sync"),
    ],
)
def test_what_is_unknown_is_refused_even_if_it_never_runs(code, message):
    with pytest.raises(Unsupported, match=f"{message}.*{re.escape(code[:-1])}"):
        run(f"ret; {code}")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("ld.global.u32 %r3, [%mine0+4];", "illegal global address .* thread 63"),
        ("st.global.u32 [%mine0+-4], 1;", "illegal global address .* thread 0"),
        ("ld.global.u32 %r3, [%d5];", "misaligned|illegal"),
        ("ld.global.v2.u32 {%r3, %r4}, [%mine0];", "misaligned"),
        ("atom.global.add.u32 %r3, [%base0+256], 1;", "illegal global address"),
        ("st.shared.u32 [%r1+4], 1;", "illegal shared address .* thread 63"),
        ("ld.shared.u32 %r3, [%r1+-4];", "illegal shared address .* thread 0"),
        ("ld.shared.u32 %r3, [%r1+2];", "misaligned"),
        (".local .b8 depot[8]; st.local.u32 [depot+8], 1;", "illegal local address"),
        ("cp.async.ca.shared.global [%r1], [%mine0+4], 4;", "illegal global address"),
        ("setp.eq.u32 %p1, %t, 40; @%p1 trap;", "trap, by thread 40"),
        ("setp.lt.u32 %p1, %t, 32; @%p1 bra on; bar.sync 0; ret; on: bar.sync 0;", "different barriers"),
        ("setp.lt.u32 %p1, %t, 8; @%p1 shfl.sync.bfly.b32 %r3, %t, 1, 31, -1;", "member mask"),
        ("setp.lt.u32 %p1, %t, 8; @%p1 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [smem];", "only some"),
        ("@%p1 st.global.u32 [%mine0], 1;", "guard has never been set"),
        ("@%p1 ret;", "branch .* never been set"),
        ("again: bra again;", "deadlock"),
        ("mbarrier.try_wait.parity.shared.b64 %p1, [smem], 0;", "not initialised"),
        (
            "mbarrier.init.shared.b64 [smem], 65; mbarrier.arrive.shared.b64 _, [smem];"
            "wait: mbarrier.try_wait.parity.shared.b64 %p1, [smem], 0; @!%p1 bra wait;",
            "deadlock.*try_wait",
        ),
    ],
)
def test_faults(code, message):
    with pytest.raises(Fault, match=message):
        run_two_warps(code)


def test_a_loop_that_never_repeats_its_state_is_stopped(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_STEPS", 3000)
    with pytest.raises(Fault, match="hangs"):
        run("again: add.u32 %t, %t, 1; bra again;")


@pytest.mark.parametrize("programs", [1, 9])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("st.shared.u32 [%r1], %t;", "ld.shared.u32 %r3, [%r2];"),
        ("ld.shared.u32 %r3, [%r2];", "st.shared.u32 [%r1], %t;"),
        ("st.shared.u32 [%r1], %t;", "st.shared.u8 [%r2+1], 9;"),
        ("st.shared.u32 [%r1], 0;", "atom.shared.add.u32 %r3, [%r2], 1;"),
        ("ld.shared.u32 %r3, [smem];", "st.shared.u32 [smem], 1;"),
        ("cp.async.ca.shared.global [%r1], [%mine0], 4; bar.sync 0; cp.async.wait_all;", "ld.shared.u32 %r3, [%r2];"),
        ("st.global.u32 [%mine0], %t;", "ld.global.u32 %r3, [%d2];"),
        ("\n.loc 1 1 1\nst.global.u32 [%mine0], %t;", "\n.loc 1 2 1\nst.global.u32 [%d2], %t;"),
    ],
)
def test_a_missing_barrier_is_a_race(first, second, programs):
    run_two_warps(f"{first} bar.sync 0; {second}", programs=programs)
    with pytest.raises(Fault, match=r"(?s)race.*warp 0"):
        run_two_warps(f"{first} {second}", programs=programs)


def test_a_barrier_counts_only_for_the_program_that_passes_it():
    body = "st.shared.u32 [%r1], %t; setp.ne.u32 %p1, %program, 1; @%p1 bar.sync 0; ld.shared.u32 %r3, [%r2];"
    with pytest.raises(Fault, match=r"race .* program 1"):
        run_two_warps(body, programs=3)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("st.shared.u32 [smem], 7; ld.shared.u32 %r3, [smem];", 7),
        ("shr.u32 %r4, %t, 5; add.u32 %r4, %r4, %smem; st.shared.u8 [%r4], 7; ld.shared.u8 %r3, [%r4];", 7),
        ("ld.shared.u32 %r3, [%r1];", 0x7FFF_7FFF),
        ("", 0x7FFF_7FFF),
    ],
    ids=["warps store one value", "warps store neighbouring bytes", "unwritten memory", "unwritten register"],
)
def test_what_is_no_fault(body, expected):
    np.testing.assert_array_equal(run_two_warps(f"{body} st.global.u32 [%mine0], %r3;"), expected)


LOAD = """
    mbarrier.init.shared.b64 [smem+128], 1;  mbarrier.arrive.expect_tx.shared.b64 _, [smem+128], 32;
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%d1, {0}], [smem+128];
"""
WAIT = "wait: mbarrier.try_wait.parity.shared.b64 %p1, [smem+128], 0;  @!%p1 bra wait;"
STORE = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%d1, {0}], [smem];  cp.async.bulk.commit_group;"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (LOAD, "may still be writing"),
        (LOAD.replace("32;", "64;") + WAIT, "deadlock"),
        (LOAD.replace("{0}", "{1}") + WAIT, "misaligned box"),
        (LOAD.replace("[smem],", "[smem+16],") + WAIT, "misaligned box"),
        (LOAD.replace("{0}", "{12}") + WAIT, "illegal global address"),
        (STORE.replace("{0}", "{-4}"), "before the array's start"),
        (STORE + "st.shared.u32 [smem], 1;", "changed while"),
    ],
)
def test_faults_of_the_copy_engine(code, message):
    x = np.zeros(16, np.float32)
    too_long = ptx.TensorMap(x.ctypes.data, 4, (32,), (), (8,), 0).encode()
    with pytest.raises(Fault, match=message):
        run(f"mov.u64 %d1, extra0; cvta.param.u64 %d1, %d1; {code}", x, threads=1, shared_bytes=136, extra=[too_long])


@pytest.mark.parametrize(
    "change", [{"address": 8}, {"strides": (72,)}, {"box": (2, 8)}, {"box": (8, 512)}, {"box": (16, 8), "swizzle": 1}]
)
def test_a_tensor_map_obeys_the_drivers_rules(change):
    valid = {"address": 256, "element_bytes": 4, "sizes": (16, 8), "strides": (64,), "box": (8, 8), "swizzle": 0}
    assert ptx.TensorMap.decode(ptx.TensorMap(**valid).encode()) == ptx.TensorMap(**valid)
    with pytest.raises(ValueError, match="A tensor map must"):
        ptx.TensorMap(**valid | change).encode()


def test_a_launch_must_match_its_kernel_and_its_memory():
    text = ".entry k(.param .u64 p) .reqntid 64 { .reg .b64 %d; ld.param.u64 %d, [p]; st.global.u64 [%d], 5; }"
    entry, memory, x = ptx.Module(text).entries["k"], ptx.Memory(), np.zeros(1, np.int64)
    address = x.ctypes.data.to_bytes(8, "little")
    memory.map(x.ctypes.data, 8)
    ptx.launch(entry, memory, [address], (1, 1, 1), (64, 1, 1), 0)
    assert x[0] == 5
    memory.unmap(x.ctypes.data)
    for argument, threads, message in (address[:4], 64, "arguments"), (address, 32, "block"), (address, 64, "illegal"):
        with pytest.raises(Fault, match=message):
            ptx.launch(entry, memory, [argument], (1, 1, 1), (threads, 1, 1), 0)
