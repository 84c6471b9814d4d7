"""Triton source to a cubin, ahead of time: no GPU, driver or PyTorch takes part."""

import json
import linecache
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilax.backends.cuda.module import Function
from tilax.backends.cuda.printer import IMPORTS
from tilax.errors import InternalError
from tilax.runtime import cache

_FORMAT = "cubin 1"


@dataclass(frozen=True, slots=True)
class Binary:
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    spilled_bytes: int  # For each thread.
    tensor_maps: list[dict[str, Any]]  # How Triton wants each descriptor's boxes laid out in shared memory.


def assemble(function: Function, capability: int, num_warps: int, num_stages: int) -> Binary:
    def make() -> bytes:
        facts = asdict(_compile(function, capability, num_warps, num_stages))
        cubin: bytes = facts.pop("cubin")
        return json.dumps(facts).encode() + b"\n" + cubin

    settings = repr((function.signature, capability, num_warps, num_stages))
    facts, _, cubin = cache.cached([_FORMAT, triton.__version__, settings, function.source], make).partition(b"\n")
    return Binary(cubin, **json.loads(facts))


def _compile(function: Function, capability: int, num_warps: int, num_stages: int) -> Binary:
    source, filename = f"{IMPORTS}\n\n{function.source}", f"tilax/{function.name}.py"
    options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": True}
    options |= {"enable_reflect_ftz": False, "sanitize_overflow": False}
    aligned = {(n,): [["tt.divisibility", 16]] for n, spelling in enumerate(function.signature) if spelling[0] == "*"}
    knobs = triton.knobs
    with tempfile.TemporaryDirectory(prefix="tilax-") as folder, knobs.cache.scope(), knobs.runtime.scope():
        knobs.cache.dir = folder
        knobs.runtime.interpret = False
        # Triton asks `inspect` for a function's text.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        try:
            names: dict[str, Any] = {"__name__": "tilax_generated"}
            exec(compile(source, filename, "exec"), names)
            entry = names[function.name]
            program = ASTSource(entry, dict(zip(entry.arg_names, function.signature, strict=True)), {}, aligned)
            compiled = triton.compile(program, GPUTarget("cuda", capability, 32), options)
        except Exception as error:
            raise InternalError(f"Triton {triton.__version__} could not compile this source:\n{source}") from error
        finally:
            linecache.cache.pop(filename, None)
        cubin, ptx, facts = compiled.asm["cubin"], compiled.asm["ptx"], compiled.metadata
        spilled = _spilled_bytes(cubin, ptx, Path(folder))
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise InternalError(f"Triton wants scratch memory of its own for this source:\n{source}")
    return Binary(cubin, ptx, 32 * facts.num_warps, facts.shared, spilled, list(facts.tensordesc_meta or []))


def _spilled_bytes(cubin: bytes, ptx: str, folder: Path) -> int:
    """The stack that ptxas added to what the PTX itself declares, as `sin` does for long arguments."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(path)]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    declared = sum(-(-int(size) // 16) * 16 for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    return max(0, max(map(int, re.findall(r"STACK:(\d+)", usage))) - declared)
