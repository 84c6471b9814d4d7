"""What keeps compiling short: shared routines, one call for each fault, and files that compile at the same time."""

import re

import numpy as np
import pytest
from backends.cpu.standalone import Machine, SplitMachine, build, needs

from tilax.backends import cpu
from tilax.backends.cpu import c_program, library
from tilax.errors import KernelError
from tilax.ir import Affine, Window, dtypes, lane, ops
from tilax.runtime import toolchain


def numbers(*shape):
    return np.random.default_rng(0).integers(0, 4, shape).astype(np.int32)


def row(b, x, n):
    return b.load(x, Window((x.shape[1],), (Affine.of(n), lane(0))))


def element(b, x, *index):
    return b.load(x, Window((), tuple(map(Affine.of, index))))


def unrolled_copies(count):
    def body(b, x, y):
        scratch = b.allocate("scratch", (count, x.shape[1]), x.dtype, zeroed=False)
        for n in range(count):
            source = row(b, (x, y)[n % 2], Affine.of(element(b, x, n % 8, n // 8)) + n % 3)
            window = Window(source.shape, (Affine.of(n), lane(0)))
            b.branch(b.holds(Affine.of(element(b, y, 0, n))), lambda w=window, v=source: b.store(scratch, w, v) or ())
        return {"rows": b.load(scratch)}

    inputs = [numbers(8, 64), numbers(8, 64) + 1]
    return build(body, inputs), inputs


def routines(kernel):
    return len(re.findall(r"(?m)^ROUTINE", cpu.generate(kernel, cpu.native())))


def test_copies_that_differ_in_buffers_and_offsets_share_a_routine(monkeypatch):
    monkeypatch.setattr(c_program, "_LONG_KERNEL", 0)
    kernel, inputs = unrolled_copies(40)
    assert routines(kernel) == routines(unrolled_copies(2)[0]) == 2
    Machine(cpu.native()).agrees(kernel, inputs)


def test_a_routine_keeps_the_distances_between_its_accesses(monkeypatch):
    monkeypatch.setattr(c_program, "_LONG_KERNEL", 0)

    def body(b, x):
        first, second = (Affine.of(element(b, x, 0, n)) for n in range(2))
        pairs = [(first + 1, first + 2), (first + 1, first + 3), (first + 2, second + 2), (first, first), (1, 2)]
        sums = {}
        for n, (i, j) in enumerate(pairs):
            start = element(b, x, 1, n)  # A branch keeps the statements from fusing.
            sums[n] = b.branch(
                b.holds(Affine.of(start)),
                lambda i=i, j=j: [b.apply("sub", row(b, x, i), row(b, x, j))],
                lambda: [row(b, x, 0)],
            )[0]
        return sums

    inputs = [numbers(8, 40)]
    Machine(cpu.native()).agrees(build(body, inputs), inputs)


@pytest.mark.parametrize("long_glue", [0, 10**6])
@pytest.mark.parametrize(
    "compiler", ["cc", pytest.param("clang", marks=needs("clang")), pytest.param("zig", marks=pytest.mark.slow)]
)
def test_a_library_of_several_files(monkeypatch, long_glue, compiler):
    if compiler == "zig":
        pytest.importorskip("ziglang")
        zig = toolchain.find_compilers()[-1]
        monkeypatch.setattr(toolchain, "find_compilers", lambda: [zig])
    else:
        monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(c_program, "_LONG_KERNEL", 0)
    monkeypatch.setattr(library, "_LEAST_UNIT", 1)
    monkeypatch.setattr(library, "_LONG_GLUE", long_glue)

    def body(b, x):
        tile = b.convert(b.load(x), dtypes.FLOAT32)
        halves = b.convert(b.apply("mul", b.convert(element(b, x, 1, 2), dtypes.FLOAT32), 0.5), dtypes.BFLOAT16)
        return {"product": b.dot(tile, b.transpose(tile, (1, 0)), dtypes.FLOAT32), "halves": halves}

    inputs = [numbers(20, 24)]
    kernel, isa = build(body, inputs), cpu.native()
    assert len(library.split_into_units(cpu.generate(kernel, isa), isa, cpus=3)) == 3 + (long_glue == 0)
    SplitMachine(isa).agrees(kernel, inputs)


def test_only_glue_with_no_vector_loop_is_optimised_lightly(monkeypatch):
    monkeypatch.setattr(library, "_LONG_GLUE", 0)
    kernel, isa = unrolled_copies(2)[0], cpu.native()
    for long_kernel, expected in (0, [True, False]), (10**6, [False]):
        monkeypatch.setattr(c_program, "_LONG_KERNEL", long_kernel)
        units = library.split_into_units(cpu.generate(kernel, isa), isa, cpus=1)
        assert ["-Og" in unit.flags for unit in units] == expected


def test_a_report_holds_any_text_and_every_kind_of_number():
    values = np.int8([-5]), np.uint64([2**64 - 1]), np.int64([-(2**63)]), np.float32([0.1]), np.float16([-2.5])

    def body(b, *buffers):
        shown = [element(b, x, 0) for x in buffers]
        never = b.apply("ne", shown[0], shown[0])
        cause = tuple(part for value in (*shown, never) for part in (value, " %s "))
        b.emit(ops.Assert(never, None, "100% of %n\n\nROUTINE é", cause, "%"))
        return {"unused": shown[0]}

    with pytest.raises(KernelError) as caught:
        Machine(cpu.native()).run(build(body, values), values)
    assert "100% of %n\n\nROUTINE é" in str(caught.value)
    assert f"-5 %s {2**64 - 1} %s {-(2**63)} %s 0.1 %s -2.5 %s False %s " in str(caught.value)
