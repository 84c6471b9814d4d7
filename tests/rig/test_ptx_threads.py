"""The emulator's branches, calls, warp collectives, atomics and waits, on PTX whose results are known."""

import numpy as np
import pytest

from rig import ptx
from rig.handwritten import memory_of, run
from rig.ptx import scheduler

LANE = np.arange(32)


def zeros(*shape):
    return np.zeros(shape, np.int32)


def test_threads_leave_a_loop_at_different_turns_and_meet_again():
    body = """
        cvt.u32.u64 %r1, %index;  mov.u32 %r2, 0;
        loop: setp.eq.u32 %p1, %r1, 0;  @%p1 bra done;  add.u32 %r2, %r2, %r1;  sub.u32 %r1, %r1, 1;  bra loop;
        done: shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1;  st.global.u32 [%mine0], %r3;
    """
    n = np.arange(3 * 40) ^ 1
    np.testing.assert_array_equal(run(body, zeros(120), threads=40, programs=3), n * (n + 1) // 2)


def test_a_warp_waits_for_lanes_that_come_by_a_later_block():
    body = """
        mov.u32 %r1, 1;  setp.lt.u32 %p1, %t, 5;  @%p1 bra aside;
        join: redux.sync.add.u32 %r2, %r1, -1;  st.global.u32 [%mine0], %r2;  ret;
        aside: mov.u32 %r1, 100;  bra join;
    """
    assert run(body, zeros(64), threads=64).tolist() == [527] * 32 + [32] * 32


def test_every_program_of_a_grid_runs_once_with_its_coordinates(monkeypatch):
    monkeypatch.setattr(scheduler, "BATCH_THREADS", 160)
    steps = [f"mad.lo.u32 %r, %r, %n{name}.{axis}, %{name}.{axis};" for name in ("ctaid", "tid") for axis in "zyx"]
    text = f"""
        .entry k(.param .u64 out) {{
            .reg .b32 %r; .reg .b64 %d;
            mov.u32 %r, 0; {" ".join(steps)}
            ld.param.u64 %d, [out];  mad.wide.u32 %d, %r, 4, %d;  red.global.add.u32 [%d], %r;
        }}
    """
    out = zeros(24 * 30)
    address = out.ctypes.data.to_bytes(8, "little")
    ptx.launch(ptx.Module(text).entries["k"], memory_of([out]), [address], (2, 3, 4), (5, 3, 2), 0)
    np.testing.assert_array_equal(out, np.arange(out.size))


def test_calls_with_local_memory_and_a_table():
    outside = """
        .global .align 4 .u32 table[4] = {5, 6, 7};
        .func (.param .b32 result) look_up(.param .b32 n, .param .b64 pointer) {
            .reg .b32 %r<3>; .reg .b64 %d<3>;
            ld.param.b32 %r0, [n];  and.b32 %r0, %r0, 3;  mov.u64 %d0, table;  mad.wide.u32 %d0, %r0, 4, %d0;
            ld.global.u32 %r1, [%d0];  ld.param.b64 %d1, [pointer];  ld.u32 %r2, [%d1];
            add.u32 %r1, %r1, %r2;  st.u32 [%d1], %r1;  st.param.b32 [result], %r1;  ret;
        }
    """
    call = """{
        .param .b32 a; .param .b64 b; .param .b32 c;
        st.param.b32 [a], %t;  st.param.b64 [b], %d1;  GUARD call (c), look_up, (a, b);  ld.param.b32 %r1, [c];
    }"""
    body = f"""
        .local .align 4 .b8 total[4];
        st.local.u32 [total], %t;  mov.u64 %d1, total;  cvta.local.u64 %d1, %d1;  setp.lt.u32 %p1, %t, 9;
        {call.replace("GUARD", "@%p1")} {call.replace("GUARD", "")}
        st.global.u32 [%mine0], %r1;
    """
    expected = LANE + np.array([5, 6, 7, 0])[LANE % 4] * (1 + (LANE < 9))
    np.testing.assert_array_equal(run(body, zeros(32), outside=outside), expected)


def test_a_function_chooses_between_the_addresses_of_its_parameters():
    outside = """
        .func (.param .b32 result) choose(.param .b32 n, .param .b32 other) {
            .reg .b32 %r<4>; .reg .pred %p;
            ld.param.b32 %r0, [n];  setp.lt.u32 %p, %r0, 9;  mov.b32 %r1, n;  mov.b32 %r2, other;
            selp.b32 %r3, %r1, %r2, %p;  ld.param.b32 %r0, [%r3];  st.param.b32 [result], %r0;  ret;
        }
    """
    body = """{
        .param .b32 a; .param .b32 b; .param .b32 c;
        st.param.b32 [a], %t;  st.param.b32 [b], 9;  call (c), choose, (a, b);  ld.param.b32 %r1, [c];
        st.global.u32 [%mine0], %r1;
    }"""
    np.testing.assert_array_equal(run(body, zeros(32), outside=outside), np.minimum(LANE, 9))


def test_an_indexed_branch_and_labels_in_scopes():
    body = """
        rem.u32 %r1, %t, 3;  ways: .branchtargets a, b, c;  brx.idx %r1, ways;
        a: { bra on; trap; on: } mov.u32 %r2, 10; bra end;
        b: { bra on; trap; on: } mov.u32 %r2, 20; bra end;
        c: exit;
        end: bar.sync 0;  st.global.u32 [%mine0], %r2;
    """
    assert run(body, zeros(66), threads=66).tolist() == [10, 20, 0] * 22


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.up.b32 %r1, %t, 3, 0, -1;", np.where(LANE < 3, LANE, LANE - 3)),
        (
            "shfl.sync.up.b32 %r1|%p1, %t, 3, 0x1800, -1; selp.b32 %r1, %r1, -1, %p1;",
            np.where(LANE % 8 < 3, -1, LANE - 3),
        ),
        ("shfl.sync.down.b32 %r1, %t, 3, 0x101F, -1;", np.where(LANE % 16 > 12, LANE, LANE + 3)),
        ("shfl.sync.idx.b32 %r1, %t, 2, 0x181F, -1;", LANE // 8 * 8 + 2),
        ("sub.u32 %r2, 31, %t; shfl.sync.idx.b32 %r1, %t, %r2, 31, -1;", 31 - LANE),
        ("setp.lt.u32 %p1, %t, 4; vote.sync.ballot.b32 %r1, !%p1, -1;", -16),
        ("setp.lt.u32 %p1, %t, 4; vote.sync.any.pred %p2, %p1, -1; selp.b32 %r1, 1, 2, %p2;", 1),
        ("setp.lt.u32 %p1, %t, 4; vote.sync.all.pred %p2, %p1, -1; selp.b32 %r1, 1, 2, %p2;", 2),
        ("sub.u32 %r2, %t, 5; redux.sync.min.s32 %r1, %r2, -1;", -5),
        ("and.b32 %r2, %t, 24; shl.b32 %r2, 255, %r2; redux.sync.max.u32 %r1, %t, %r2;", LANE | 7),
        ("elect.sync _|%p1, -1; vote.sync.ballot.b32 %r1, %p1, -1; popc.b32 %r1, %r1;", 1),
        ("mov.u32 %r1, %lanemask_lt;", 2**LANE - 1),
    ],
)
def test_warp_collectives(code, expected):
    np.testing.assert_array_equal(run(f"{code} st.global.u32 [%mine0], %r1;", zeros(32)), expected)


def test_atomics_on_one_address_take_turns():
    body = (
        "and.b32 %r1, %t, 1; mad.wide.u32 %d1, %r1, 4, %base0; atom.global.add.u32 %r2, [%d1], 1; st.u32 [%mine1], %r2;"
    )
    counters = zeros(2)
    tickets = run(body, counters, zeros(128), threads=64, programs=2)
    assert counters.tolist() == [64, 64]
    assert sorted(tickets[::2]) == sorted(tickets[1::2]) == list(range(64))


@pytest.mark.parametrize(
    ("code", "before", "after"),
    [
        ("red.global.min.s32 [%base0], -3;", np.int32([2]), [-3]),
        ("red.global.min.u32 [%base0], -3;", np.int32([2]), [2]),
        ("red.global.inc.u32 [%base0], 2;", np.int32([2]), [1]),
        ("atom.global.cas.b64 %d1, [%base0], 2, 9;", np.int64([2]), [9]),
        ("atom.global.cas.b16 %h1, [%base0], 3, 9;", np.int16([2]), [2]),
        ("red.global.add.f32 [%base0], 0f00000001;", np.float32([0]), [0]),
        ("red.global.add.noftz.f16x2 [%base0], 0x40003C00;", np.float16([1, 1]), [3, 5]),
        ("atom.global.add.v2.f32 {%r1, %r2}, [%base0], {0f3F800000, 0f40000000};", np.float32([1, 1]), [3, 5]),
    ],
)
def test_atomic_updates_by_two_threads(code, before, after):
    assert run(code, before.copy(), threads=2).tolist() == after


def test_a_lock_admits_one_thread_at_a_time():
    body = """
        acquire: atom.global.acquire.gpu.cas.b32 %r1, [%base0], 0, 1;  setp.ne.u32 %p1, %r1, 0;  @%p1 bra acquire;
        ld.global.u32 %r2, [%base0+4];  add.u32 %r2, %r2, 1;  st.global.u32 [%base0+4], %r2;
        atom.global.release.gpu.exch.b32 %r1, [%base0], 0;
    """
    assert run(body, zeros(2), threads=20, programs=3).tolist() == [0, 60]


def test_only_in_a_cooperative_launch_may_a_program_wait_for_a_later_one(monkeypatch):
    monkeypatch.setattr(scheduler, "BATCH_THREADS", 64)
    body = """
        sub.u32 %r1, 4, %program;
        spin: ld.volatile.global.u32 %r2, [%base0];  setp.ne.u32 %p1, %r1, %r2;  @%p1 bra spin;
        bar.sync 0;  setp.eq.u32 %p2, %t, 0;  @%p2 red.global.add.u32 [%base0], 1;
    """
    assert run(body, zeros(1), threads=64, programs=5, cooperative=True).tolist() == [5]
    with pytest.raises(ptx.Fault, match="deadlock"):
        run(body, zeros(1), threads=64, programs=5)


def test_one_instruction_may_reach_several_arrays_and_spaces():
    body = """
        st.shared.u32 [smem], 30;  cvt.u64.u32 %d1, %smem;  cvta.shared.u64 %d1, %d1;
        setp.eq.u32 %p1, %t, 0;  selp.b64 %d1, %base0, %d1, %p1;
        setp.eq.u32 %p1, %t, 2;  selp.b64 %d1, %base1, %d1, %p1;
        ld.u32 %r1, [%d1];  st.global.u32 [%mine2], %r1;
    """
    assert run(body, np.int32([10]), np.int32([20]), zeros(3), threads=3, shared_bytes=4).tolist() == [10, 30, 20]


def test_a_copy_lands_only_when_its_group_is_waited_for():
    body = """
        cp.async.ca.shared.global [smem], [%base0], 8, 4;  cp.async.commit_group;
        cp.async.ca.shared.global [smem+8], [%base0], 8;  cp.async.commit_group;
        cp.async.wait_group 1;  ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [smem];
        st.v4.b32 [%base1], {%r1, %r2, %r3, %r4};
        cp.async.wait_group 0;  ld.shared.b64 %d1, [smem+8];  st.b64 [%base1+16], %d1;
    """
    got = run(body, np.float32([1, 2]), np.zeros(6, np.float32), threads=1, shared_bytes=16)
    np.testing.assert_array_equal(got, [1, 0, np.nan, np.nan, 1, 2])


@pytest.mark.parametrize("swizzle", range(4))
def test_the_copy_engine_swizzles_a_box_and_fills_its_outside_with_zeros(swizzle):
    body = """
        mbarrier.init.shared.b64 [smem+1024], 1;  mov.u64 %d1, extra0;  cvta.param.u64 %d1, %d1;
        mbarrier.arrive.expect_tx.shared.b64 _, [smem+1024], BYTES;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%d1, {4, -1}], [smem+1024];
        ld.shared.b32 %r1, [smem];  st.b32 [%base1], %r1;
        wait: mbarrier.try_wait.parity.shared.b64 %p1, [smem+1024], 0;  @!%p1 bra wait;
        mov.u64 %d2, %base2;
        copy: ld.shared.b32 %r1, [%smem];  st.b32 [%d2], %r1;  add.u64 %d2, %d2, 4;  add.u32 %smem, %smem, 4;
        sub.u32 %r2, %smem, smem;  setp.lt.u32 %p1, %r2, BYTES;  @%p1 bra copy;
    """
    x, early, chunks = np.arange(1, 121, dtype=np.float32).reshape(6, 20), np.float32([0]), 2**swizzle
    tensor_map = ptx.TensorMap(x.ctypes.data, 4, (18, 6), (80,), (4 * chunks, 8), swizzle).encode()
    got = np.zeros((8, chunks, 4), np.float32)
    run(body.replace("BYTES", str(got.nbytes)), x, early, got, threads=1, shared_bytes=1032, extra=[tensor_map])
    box = np.pad(x[:, :18], [(1, 1), (0, 18)])[:, 4 : 4 + 4 * chunks].reshape(got.shape)
    for row, chunk in np.ndindex(8, chunks):
        np.testing.assert_array_equal(got[row, chunk ^ row * chunks // 8], box[row, chunk])
    assert np.isnan(early)
