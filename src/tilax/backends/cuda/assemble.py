"""Triton source to a cubin, ahead of time: no GPU, driver or PyTorch takes part."""

import json
import linecache
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import ASTSource

from tilax.backends.cuda.printer import IMPORTS, Function
from tilax.errors import InternalError
from tilax.runtime import cache

_FORMAT = "cubin 4"


@dataclass(frozen=True, slots=True)
class Binary:
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    tensor_columns: int  # Of the tensor memory that sm_100 has.
    spilled_bytes: int  # What a thread's code stores for want of registers.
    is_serialised: bool  # Whether ptxas waits after every `wgmma`, rather than after a run of them.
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
    knobs, printed = triton.knobs, list[str]()
    with (
        tempfile.TemporaryDirectory(prefix="tilax-") as folder,
        knobs.cache.scope(),
        knobs.runtime.scope(),
        knobs.nvidia.scope(),
        # Triton can only print ptxas's log. Redirecting stdout would also take what the user's other threads print.
        mock.patch.object(nvidia, "print", printed.append, create=True),
        mock.patch.object(nvidia.CUDABackend, "make_ptx", _wrapping_ptx),
        _without_tensor_memory() if function.may_stop else nullcontext(),
    ):
        knobs.cache.dir = folder
        knobs.nvidia.dump_ptxas_log = True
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
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise InternalError(f"Triton wants scratch memory of its own for this source:\n{source}")
    if function.may_stop and facts.tmem_size:
        raise InternalError(f"Triton wants tensor memory for this source, which may not free it:\n{source}")
    log = "\n".join(printed)
    return Binary(
        cubin,
        ptx,
        threads=32 * facts.num_warps,
        shared_bytes=facts.shared,
        tensor_columns=facts.tmem_size or 0,
        spilled_bytes=max(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        is_serialised="instructions are serialized" in log,
        tensor_maps=list(facts.tensordesc_meta or []),
    )


def _wrapping_ptx(*arguments: Any, make_ptx: Callable[..., str] = nvidia.CUDABackend.make_ptx) -> str:
    """Triton's integer dots saturate, and it has no option against that. JAX's wrap."""
    return re.sub(r"(mma\S*)\.satfinite", r"\1", make_ptx(*arguments))


@contextmanager
def _without_tensor_memory() -> Iterator[None]:
    """Make dots use `mma` on sm_100. A program must free its tensor memory, which Triton does only at the end."""
    name = "DISABLE_MMA_V5"  # Triton has no option for it.
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
