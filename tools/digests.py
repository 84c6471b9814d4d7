"""Digests of the generated code, to show that a change to the compiler changes none of it.

    python tools/digests.py /tmp/before
    python tools/digests.py /tmp/after --against /tmp/before
    diff -r /tmp/before/suite/softmax /tmp/after/suite/softmax

Each kernel is printed as C for three instruction sets and as Triton for two GPUs. Nothing is compiled. The folder gets
the sources, and a file `digests` with a line for each. `--cases` takes patterns, such as 'suite/*' or 'random/1?'.
"""

import argparse
import fnmatch
import functools
import hashlib
import importlib
import itertools
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import jax
import jax.numpy as jnp

import tilax
from tilax.backends import cpu
from tilax.backends.compiled import Compiled
from tilax.backends.cpu.isa import ISAS
from tilax.backends.cuda import backend as cuda
from tilax.backends.cuda.device import describe
from tilax.ir import Kernel
from tilax.tools import suite

ROOT = Path(__file__).resolve().parents[1]
THREADS = 8
TILINGS = 2  # The one that a GPU prefers, and the one that it takes if that spills.

Case: TypeAlias = Callable[[], list[Kernel]]


def lowered_kernels(function: Callable[..., Any], *arguments: Any) -> list[Kernel]:
    """What lowering the function hands to a backend, derived kernels included."""
    kernels = []

    def keep(kernel: Kernel, **_: Any) -> Compiled:
        kernels.append(kernel)
        return Compiled(b"", "", kernel)

    jax.clear_caches()
    with mock.patch.object(cpu, "compile_kernel", keep):
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",))
    return kernels


def with_gradient(function: Callable[..., Any], *arguments: Any) -> list[Kernel]:
    floats = [n for n, x in enumerate(arguments) if jnp.issubdtype(x.dtype, jnp.floating)]
    return lowered_kernels(jax.value_and_grad(lambda *xs: function(*xs).sum(), floats), *arguments)


def from_suite(name: str, size: str, find: Callable[..., list[Kernel]] = lowered_kernels) -> list[Kernel]:
    case = suite.KERNELS[name](suite.Workload(size, abstract=True))
    return find(case.kernel, *case.inputs)


def from_jax(row: Callable[[str], Any]) -> list[Kernel]:
    case = row("bfloat16")
    return lowered_kernels(case.kernel, *case.inputs)


def from_collective(name: str) -> list[Kernel]:
    collectives = importlib.import_module("support.collectives")
    function = collectives.over_devices(4, getattr(collectives, name))
    return lowered_kernels(function, jax.ShapeDtypeStruct((16, 8, 128), jnp.float32))


def from_seed(seed: int) -> list[Kernel]:
    from hypothesis import given, settings

    drawn = []

    @settings(database=None, deadline=None)
    @given(importlib.import_module("fuzz.kernels").cases())
    def draw(case: Any) -> None:
        drawn.append(case)

    generator = random.Random(seed)
    while not drawn:
        draw.hypothesis.fuzz_one_input(generator.randbytes(8192))
    with jax.enable_x64(drawn[0].x64):
        call, operands = drawn[0].load()
        return lowered_kernels(call, *operands)


def cases(seeds: int) -> Iterator[tuple[str, Case]]:
    for name in suite.KERNELS:
        yield f"suite/{name}", functools.partial(from_suite, name, "cpu")
        yield f"suite-gpu/{name}", functools.partial(from_suite, name, "gpu")
    for name in "matmul-tpu", "matmul-triton", "attention-triton", "softmax", "rms-norm", "cross-entropy", "scan":
        yield f"gradient/{name}", functools.partial(from_suite, name, "cpu", with_gradient)
    for name, call in importlib.import_module("ops.test_gpu_targets").CASES.items():
        yield f"ops/{name}", functools.partial(with_gradient, *call)
    rows = importlib.import_module("shipped").ROWS
    for name in "flash-128", "splash-128", "gmm-128", "paged-128":
        yield f"jax/{name}", functools.partial(from_jax, rows[name])
    for name in "shift", "all_gather", "all_reduce", "reduce_scatter":
        yield f"teams/{name}", functools.partial(from_collective, name)
    for seed in range(seeds):
        yield f"random/{seed}", functools.partial(from_seed, seed)


def as_c(kernel: Kernel) -> Iterator[tuple[str, str]]:
    optimized = cpu.optimize(kernel, THREADS)
    for name in "avx512", "avx2", "neon":
        yield f"{name}.c", cpu.generate(optimized, ISAS[name])


def as_triton(kernel: Kernel) -> Iterator[tuple[str, str]]:
    for capability in 80, 90:
        sources = []
        try:
            for tiling, module in itertools.islice(cuda._candidates(kernel, describe(capability), False), TILINGS):
                sources.append(f"# {tiling.num_warps} warps, {tiling.num_stages} stages, {module.steps}")
                sources += [f"# {function.programs} programs\n{function.source}" for function in module.functions]
        except tilax.TilaxError as refusal:
            sources.append(str(refusal))
        yield f"sm_{capability}.py", "\n".join(sources)


def record(folder: Path, name: str, case: Case, targets: list[str]) -> dict[str, str]:
    digests = {}
    (folder / name).mkdir(parents=True, exist_ok=True)
    printers = [{"c": as_c, "triton": as_triton}[target] for target in targets]
    for (n, kernel), printer in itertools.product(enumerate(case()), printers):
        for suffix, source in printer(kernel):
            source = source.replace(str(ROOT), "")  # Reports quote paths, and two checkouts must agree.
            (folder / name / f"{n}.{suffix}").write_text(source)
            digests[f"{name}/{n}.{suffix}"] = hashlib.sha256(source.encode()).hexdigest()
    return digests


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--against", type=Path, help="the folder of an earlier run")
    parser.add_argument("--cases", nargs="+", default=["*"])
    parser.add_argument("--targets", nargs="+", choices=["c", "triton"], default=["c", "triton"])
    parser.add_argument("--seeds", type=int, default=100, help="how many random kernels there are")
    options = parser.parse_args()

    os.environ["TILAX_CACHE_MB"] = "0"
    jax.config.update("jax_num_cpu_devices", 4)
    sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests")]
    warnings.simplefilter("ignore", tilax.TilaxWarning)
    tilax.install()
    digests: dict[str, str] = {}
    for name, case in cases(options.seeds):
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.cases):
            digests |= record(options.folder, name, case, options.targets)
    if not digests:
        parser.error(f"no case matches {options.cases}")
    listing = "".join(f"{name} {digest}\n" for name, digest in digests.items())
    (options.folder / "digests").write_text(listing)
    print(f"{len(digests)} sources, together {hashlib.sha256(listing.encode()).hexdigest()[:16]}")
    if not options.against:
        return 0
    earlier = dict(line.split() for line in (options.against / "digests").read_text().splitlines())
    changed = [name for name, digest in digests.items() if earlier.get(name) != digest]
    print(f"{len(changed)} differ", *changed, sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
