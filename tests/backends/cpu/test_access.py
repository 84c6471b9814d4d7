"""Each form of vector access gives the interpreter's values, and touches nothing outside its buffer."""

import itertools
import platform
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from backends.cpu.standalone import Machine, build, every_machine

from tilax.backends import cpu
from tilax.backends.cpu import fuse
from tilax.backends.cpu.isa import ISAS
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Window, dtypes, lane, verify

I32 = dtypes.INT32
# What is printed for AVX-512, on vectors that the compiler splits. So every machine tests the shuffles of 16 lanes.
WIDE = Machine(replace(ISAS["avx512"], machine=""), ("cc", "-O0", "-U__SSE__", "-U__SSE2__", "-U__aarch64__"))
MACHINES = [*every_machine.args[1], pytest.param(WIDE, id="16-lanes", marks=pytest.mark.slow)]
WIDTHS = ["uint8", "int16", "float32", "int64"]


def quick_only_natively(machines, cases, quick):
    """Each case on each machine, of which the default run has a few on the first."""
    for (n, machine), case in itertools.product(enumerate(machines), cases):
        marks = [*machine.marks, *[pytest.mark.slow] * (n > 0 or case != quick)]
        yield pytest.param(*machine.values, case, marks=marks, id=f"{machine.id}-{case}")


def each_width(quick):
    return pytest.mark.parametrize(("machine", "dtype"), list(quick_only_natively(MACHINES, WIDTHS, quick)))


def numbers(shape, dtype, seed=0, high=120):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def agrees(machine, kernel, inputs):
    replace(machine, compiler=(*machine.compiler, "-DGUARD_PAGES")).agrees(kernel, inputs)


def source(kernel, isa):
    return cpu.generate(kernel, ISAS[isa])


def run(first, stride, count, size, mask=None):
    """A window on a buffer of `size`, with guards if it leaves that."""
    index = lane(0) * stride + first
    is_inside = 0 <= first < size and 0 <= first + stride * (count - 1) < size
    return Window((count,), (index,), () if is_inside else (index, size - 1 - index), mask)


def coin(b, flips, count):
    return b.apply("lt", b.load(flips, Window((count,), (lane(0),))), 60)


def flips():
    """Vectors of any width with every lane on, with none on, and with some."""
    return np.concatenate([np.zeros(16), np.full(16, 99), numbers(32, int)]).astype(np.int32)


def writing(body, inputs, shapes, dtype):
    """A kernel in which `body(builder, inputs, outputs)` does its own stores."""
    b = Builder()
    buffers = tuple(Buffer(f"input{n}", x.shape, x.dtype) for n, x in enumerate(inputs))
    outputs = tuple(Buffer(f"output{n}", shape, np.dtype(dtype)) for n, shape in enumerate(shapes))
    for output in outputs:
        b.store(output, None, b.constant(7, output.dtype))
    body(b, buffers, outputs)
    kernel = Kernel("test", buffers, outputs, Block(ops=tuple(b.ops)))
    verify(kernel)
    return kernel


@each_width(quick="int16")
def test_strided_loads_reach_both_ends_of_their_buffer(machine, dtype):
    """The buffer is whole records, or ends at the last lane."""
    strides = -1, 2, -2, 3, -3, 4, 5, 6, 8
    cases = [(stride, size) for stride in strides for size in {32 * abs(stride), 31 * abs(stride) + 1}]
    inputs = [flips(), *(numbers(size, dtype, size) for _, size in cases)]

    def body(b, tosses, *buffers):
        results = {}
        for (stride, size), x in zip(cases, buffers, strict=True):
            last = 0 if stride < 0 else size - 1
            results[stride, size] = b.load(x, run(last - 31 * stride, stride, 32, size))
            overhanging = run(last - 47 * stride, stride, 53, size, coin(b, tosses, 53))
            results[stride, size, "masked"] = b.load(x, overhanging, b.constant(5, x.dtype))
        return results

    agrees(machine, build(body, inputs), inputs)


@each_width(quick="uint8")
def test_masked_accesses_overhang_their_buffer(machine, dtype):
    inputs = [flips(), numbers(64, dtype), numbers(45, ml_dtypes.uint4, high=16)]

    def body(b, buffers, outputs):
        tosses, x, packed = buffers
        mask, values = coin(b, tosses, 64), b.load(x)
        for n, stride in enumerate((1, -1, 2, -3, 5)):
            window = run(-3 if stride > 0 else 47, stride, 64, 45, mask)
            b.store(outputs[n], window, b.load(x, run(-5, 1, 64, 64)))
        scratch = b.allocate("scratch", (45,), x.dtype)
        b.store(scratch, run(-3, 1, 64, 45, mask), values)
        b.store(outputs[5], None, b.load(scratch))
        b.store(outputs[6], None, b.convert(b.load(packed, run(4, 1, 45, 45)), x.dtype))
        # One address for each row, which is outside the buffer in the rows where no lane is on.
        repeated = Window((5, 21), (lane(0) * 21,), (62 - lane(0) * 19 - lane(1),))
        b.store(outputs[7], None, b.load(x, repeated, b.constant(5, x.dtype)))

    agrees(machine, writing(body, inputs, [(45,)] * 7 + [(5, 21)], dtype), inputs)


def interleaving(cases, dtype, count):
    """For each case of a stride, the fields to store in order and whether to mask, an output of `count` records."""
    inputs = [flips(), numbers((8, count), dtype)]

    def body(b, buffers, outputs):
        for (stride, fields, is_masked), out in zip(cases, outputs, strict=True):
            for field in fields:
                first = field if stride > 0 else out.size + stride + field
                window = run(first, stride, count, out.size, coin(b, buffers[0], count) if is_masked else None)
                b.store(out, window, b.load(buffers[1], Window((count,), (Affine.of(field), lane(0)))))

    return writing(body, inputs, [(abs(stride) * count,) for stride, _, _ in cases], dtype), inputs


@each_width(quick="uint8")
def test_interleaved_stores_fill_their_buffer_and_leave_gaps_alone(machine, dtype):
    cases = [(2, (1, 0), False), (-2, (0, 1), True), (3, (0, 2, 1), False), (3, (0, 1, 2), True), (3, (0, 2), False)]
    cases += [(4, range(4), False), (4, (3,), True), (6, range(6), True), (8, range(8), False), (-3, range(3), False)]
    agrees(machine, *interleaving(cases, dtype, 53))


def test_a_store_is_not_put_off_past_an_access_of_its_elements():
    inputs = [numbers(32, np.float32), flips()]

    def body(b, buffers, outputs):
        x, even, odd = b.load(buffers[0]), run(0, 2, 32, 66), run(1, 2, 32, 66)
        seconds = [
            lambda out: (odd, b.apply("neg", b.load(out, even))),
            lambda out: (odd, b.load(out, run(2, 2, 32, 66))),
            lambda out: (odd, b.load(out, run(0, 1, 32, 66))),
            lambda out: (run(2, 2, 32, 66), x),
            lambda out: (run(3, 2, 32, 66), x),
            lambda out: (replace(odd, mask=coin(b, buffers[1], 32)), x),
            lambda out: (run(1, 1, 32, 66), x),
        ]
        for out, second in zip(outputs, seconds, strict=True):
            b.store(out, even, x)
            b.store(out, *second(out))

    agrees(Machine(cpu.native()), writing(body, inputs, [(66,)] * 7, np.float32), inputs)


@each_width(quick="float32")
def test_gathers_and_lookups_in_tables_of_each_size(machine, dtype):
    sizes = 3, 4, 8, 13, 16, 32, 33, 64, 65
    inputs = [flips(), np.arange(67, dtype=np.int32)[::-1], *(numbers(size, dtype, size) for size in sizes)]
    inputs.append(numbers((3, 13), dtype))

    def body(b, tosses, every, *tables):
        results, mask = {}, coin(b, tosses, 53)
        for table in tables[:-1]:
            picks = Affine.of(b.apply("rem", b.load(every, run(0, 1, 67, 67)), table.size))
            results[table.size] = b.load(table, Window((67,), (picks,)))
        wild = Affine.of(b.apply("mul", b.load(every, run(14, 1, 53, 67)), 2))
        for table in tables[3], tables[-2]:
            window = Window((53,), (wild - 3,), (wild - 3, table.size + 2 - wild), mask)
            results[table.size, "masked"] = b.load(table, window)
        few = Affine.of(b.apply("and", b.load(every, Window((1, 67), (lane(1),))), 7))
        results["rows"] = b.load(tables[-1], Window((5, 67), (lane(0) - 1, few + 5), (lane(0) - 1, 3 - lane(0))))
        # By its range, the index may reach past the end. The guard keeps it from that.
        sliding = lane(0) * 10 + few
        results["range"] = b.load(tables[-2], Window((7, 67), (sliding,), (64 - sliding,)))
        flat = b.reshape(b.load(tables[-1]), (39,))
        results["flat"] = b.reindex(flat, Window((67,), (Affine.of(b.apply("rem", b.load(every), 39)),)))
        scratch = b.allocate("scratch", (20,), tables[0].dtype)
        places = Affine.of(b.apply("rem", b.load(every, run(0, 1, 64, 67)), 20))
        b.store(scratch, Window((64,), (places,)), b.load(tables[-3]))
        return results | {"last wins": b.load(scratch)}

    agrees(machine, build(body, inputs), inputs)


@each_width(quick="uint8")
def test_repeated_elements_are_permuted_unless_their_index_jumps(machine, dtype):
    inputs = [flips(), numbers(90, dtype)]

    def body(b, tosses, x):
        results = {}
        for first, divisor, period in (127, 2, 90), (3, 3, 11), (-9, 2, 90):
            quotient = b.apply("div", b.index(lane(0) + first, (53,), I32), divisor)
            at = Affine.of(b.apply("rem", quotient, period))
            window = Window((53,), (at,), (at,), coin(b, tosses, 53)) if first < 0 else Window((53,), (at,))
            results[first] = b.load(x, window)
        return results

    kernel = build(body, inputs)
    assert ("LOOK_UP" in source(kernel, "avx2")) == (dtype != "int64")
    agrees(machine, kernel, inputs)


def test_strips_read_only_their_own_rows(monkeypatch):
    monkeypatch.setattr(fuse, "_STRIP_BYTES", 1)
    inputs = [numbers((9, 6), np.int16), numbers((9, 21), np.int32, high=9)]

    def body(b, x, picks):
        scratch = b.allocate("scratch", x.shape, x.dtype)
        b.store(scratch, None, b.load(x))
        place, shape = Affine.of(b.load(picks)), picks.shape
        windows = [Window(shape, (lane(0), at), (5 - at,)) for at in (place, lane(1), lane(1) * 2)]
        return {n: b.load(scratch, window) for n, window in enumerate(windows)}

    kernel = build(body, inputs)
    assert "top" in source(kernel, "avx2")
    agrees(Machine(cpu.native()), kernel, inputs)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("dtype", WIDTHS[:3])
def test_regular_accesses_do_not_go_lane_by_lane(isa, dtype):
    def body(b, x, table, picks):
        results = {stride: b.load(x, run(191 * (stride < 0), stride, 48, 192)) for stride in (-1, 2, -2, 3, 4)}
        low_bits = Affine.of(b.apply("and", b.load(picks), 15))
        results["table"] = b.load(table, Window((48,), (Affine.of(b.load(picks)),)))
        results["range"] = b.load(x, Window((48,), (low_bits + 32,)))
        return results

    loads = source(build(body, [numbers(192, dtype), numbers(16, dtype), numbers(48, np.int32)]), isa)
    stores = source(interleaving([(n, range(n), False) for n in (2, 3, 4)], dtype, 48)[0], isa)
    for word in "scatter", "_if":
        assert word not in loads + stores
    assert loads.count("gather") == loads.count("WITHIN") == 1  # For a table that its range alone shows.


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("compiler", [name for name in ("gcc", "clang") if shutil.which(name)])
@pytest.mark.parametrize("dtype", WIDTHS)
def test_every_access_compiles_for_avx512(monkeypatch, tmp_path, compiler, dtype):
    def only_build(machine, kernel, inputs):
        machine.build(cpu.prelude(machine.isa) + cpu.generate(kernel, machine.isa), tmp_path / "kernel")

    monkeypatch.setattr(Machine, "agrees", only_build)
    for test in (
        test_strided_loads_reach_both_ends_of_their_buffer,
        test_masked_accesses_overhang_their_buffer,
        test_interleaved_stores_fill_their_buffer_and_leave_gaps_alone,
        test_gathers_and_lookups_in_tables_of_each_size,
        test_repeated_elements_are_permuted_unless_their_index_jumps,
    ):
        test(Machine(ISAS["avx512"], (compiler,)), dtype)
    assert (tmp_path / "kernel").exists()
