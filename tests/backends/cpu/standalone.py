"""Builds the C of a kernel into a program, for any instruction set that this machine can run or emulate."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tilax import runtime
from tilax.backends import cpu
from tilax.backends.cpu import library
from tilax.backends.cpu.isa import ISAS, Isa, usable
from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import Block, Buffer, Builder, Kernel, dtypes, numerics, verify
from tilax.runtime import host, toolchain

SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
DRIVER = (Path(__file__).with_name("driver.c"), "-I", Path(runtime.__file__).parent)
ARM_GCC = ("aarch64-linux-gnu-gcc",)
ARM_CLANG = ("clang", "--target=aarch64-linux-gnu")  # It links with GCC's binutils and libraries.
QEMU = "qemu-aarch64"


@dataclass(frozen=True)
class Machine:
    isa: Isa
    compiler: tuple = ("cc",)
    emulator: tuple = ()

    def build(self, source, program):
        program.with_suffix(".c").write_text(source)
        flags = toolchain.spelled_for(self.compiler, [*cpu.FLAGS, *self.isa.flags])
        subprocess.run([*self.compiler, *flags, program.with_suffix(".c"), *DRIVER, "-lm", "-o", program], check=True)

    def run(self, kernel, inputs):
        """The outputs of `kernel`, which is printed as it stands."""
        slots = kernel.inputs + kernel.outputs
        contents = [packed(x) for x in inputs] + [bytes(b.size * b.dtype.itemsize) for b in kernel.outputs]
        stream = b"".join(
            np.int64(len(data)).tobytes() + data if slots.index(b) == n else np.int64(-slots.index(b) - 1).tobytes()
            for n, (b, data) in enumerate(zip(slots, contents, strict=True))
        )
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "kernel")
            self.build(cpu.prelude(self.isa) + cpu.generate(kernel, self.isa), program)
            done = subprocess.run([*self.emulator, program], input=stream, capture_output=True, check=False)
        if done.returncode == 3:
            raise KernelError(done.stderr.decode())
        assert done.returncode == 0, done.stderr.decode()
        starts = np.cumsum([0, *map(len, contents)])[len(inputs) :]
        pairs = zip(kernel.outputs, starts, strict=False)
        return [np.frombuffer(done.stdout, b.dtype, b.size, start).reshape(b.shape) for b, start in pairs]

    def agrees(self, kernel, inputs):
        for n, (got, want) in enumerate(zip(self.run(kernel, inputs), interpret(kernel, inputs), strict=True)):
            wide = dtypes.widened(want.dtype)
            np.testing.assert_array_equal(got.astype(wide), want.astype(wide), err_msg=kernel.outputs[n].name)


class SplitMachine(Machine):
    """Builds a kernel into a library from several files, as Tilax does."""

    def build(self, source, program):
        units = library.split_into_units(source.removeprefix(cpu.prelude(self.isa)), self.isa, cpus=3)
        program.with_suffix(".so").write_bytes(toolchain.build_units(units))
        subprocess.run(["cc", *DRIVER, program.with_suffix(".so"), "-o", program], check=True)


def packed(array):
    width = dtypes.bits(array.dtype)
    if width > 4:
        return array.tobytes()
    codes = numerics.bit_pattern(array).reshape(-1, 1)
    return np.packbits(np.unpackbits(codes, axis=1, count=width, bitorder="little"), bitorder="little").tobytes()


def build(body, inputs):
    """A kernel whose outputs are the tiles that `body(builder, *input_buffers)` returns, by name."""
    b = Builder()
    buffers = tuple(Buffer(f"input{n}", x.shape, x.dtype) for n, x in enumerate(inputs))
    outputs = []
    for name, tile in body(b, *buffers).items():
        if dtypes.bits(tile.dtype) < 8:
            tile = b.convert(tile, dtypes.widened(tile.dtype))
        outputs.append(Buffer(str(name), tile.shape, tile.dtype))
        b.store(outputs[-1], None, tile)
    kernel = Kernel("test", buffers, tuple(outputs), Block(ops=tuple(b.ops)))
    verify(kernel)
    return kernel


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def _machines():
    features, native = host.cpu_features(), usable()
    for isa in native:
        yield pytest.param(Machine(isa.extended(features)), id=isa.name)
        if isa.extended(features) != isa:
            yield pytest.param(Machine(isa), id=f"{isa.name}-plain", marks=pytest.mark.slow)
        clang = Machine(isa.extended(features), (sys.executable, "-m", "ziglang", "cc"))
        yield pytest.param(clang, id=f"{isa.name}-clang", marks=pytest.mark.slow)
    yield pytest.param(Machine(native[-1], ("cc", *SANITIZERS)), id="sanitized", marks=pytest.mark.slow)
    if host.architecture() != "aarch64":
        neon = ISAS["neon"].extended(frozenset(ISAS["neon"].extensions))
        gcc, clang = (Machine(neon, (*compiler, "-static"), (QEMU, "-cpu", "max")) for compiler in (ARM_GCC, ARM_CLANG))
        yield pytest.param(gcc, id="neon", marks=needs(*ARM_GCC, QEMU))
        yield pytest.param(clang, id="neon-clang", marks=[needs(*ARM_GCC, QEMU, "clang"), pytest.mark.slow])


every_machine = pytest.mark.parametrize("machine", list(_machines()))
