"""Compiling a kernel for a GPU, and running the same source without one."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from tilax.analysis.effects import is_parallel
from tilax.backends.choices import DEFAULTS, Choices
from tilax.backends.compiled import Compiled
from tilax.backends.cuda.cores import as_programs, refuse_team, run_together, threads_may_deadlock
from tilax.backends.cuda.device import TENSOR_COLUMNS, Device, describe
from tilax.backends.cuda.dialect import Descriptor
from tilax.backends.cuda.lower import Module, lower
from tilax.backends.cuda.outlining import MANY_ACCESSES, count_accesses
from tilax.backends.cuda.printer import IMPORTS, Function
from tilax.backends.cuda.tiling import TiledKernel, tilings
from tilax.errors import LimitError, SetupError
from tilax.ir import Buffer, Kernel, Op, Order, ops, traverse
from tilax.ir.numerics import Array
from tilax.ir.verifier import refuse_assembly
from tilax.passes import optimize
from tilax.passes.simplify import simplify
from tilax.passes.target import Target
from tilax.runtime import cuda as runtime
from tilax.runtime import cuda_log

if TYPE_CHECKING:
    from tilax.backends.cuda.assemble import Binary

OLDEST_CAPABILITY = 80
_OLDEST_TRITON = (3, 6)
_MOST_LINES_TRIED = 1500  # Past this much source, a spill is better than the wait for another attempt.
_MOST_SERIALISED = 2  # Attempts with no other fault. Tiles that are smaller still would cost more than the waits do.

# Triton's compiler and its interpreter both work by changing Triton's own modules.
_triton_lock = threading.RLock()


@dataclass(frozen=True, slots=True)
class Built:
    tiling: TiledKernel
    module: Module
    binaries: tuple["Binary", ...]

    @property
    def spilled_bytes(self) -> int:
        return max((binary.spilled_bytes for binary in self.binaries), default=0)

    @property
    def shared_bytes(self) -> int:
        return max((binary.shared_bytes for binary in self.binaries), default=0)

    @property
    def is_serialised(self) -> bool:
        return any(binary.is_serialised for binary in self.binaries)

    def shortage(self, device: Device) -> str | None:
        """What it needs more of than the device has, so that it could not be launched."""
        if self.shared_bytes > device.shared_bytes:
            return f"{self.shared_bytes} bytes of shared memory, and this GPU has {device.shared_bytes}"
        columns = max((binary.tensor_columns for binary in self.binaries), default=0)
        if columns > TENSOR_COLUMNS:
            return f"{columns} columns of tensor memory, and this GPU has {TENSOR_COLUMNS}"
        return None


def compile_kernel(
    kernel: Kernel, capability: int, *, sms: int | None = None, checks: bool = False, choices: Choices = DEFAULTS
) -> Compiled:
    """Compile for GPUs of compute capability `capability`, such as 90. With `checks`, a failed Assert raises."""
    built = build(kernel, capability, sms=sms, checks=checks, choices=choices)
    module = built.module
    functions = [_packaged(*pair, module) for pair in zip(module.functions, built.binaries, strict=True)]
    sites, log_words = (cuda_log.encode(module.log.sites), module.log.buffer.size) if module.log else (b"", 0)
    buffers = module.slots[module.workspace] + bool(module.workspace.size)
    payload = runtime.payload(capability, buffers, functions, module.steps, sites, 8 * log_words)
    source = "\n\n".join([IMPORTS, *(function.source for function in module.functions)])
    return Compiled(payload, source, built.tiling.kernel, module.workspace.size)


def simulate(kernel: Kernel, *, checks: bool = False, capability: int = 90) -> Callable[[Sequence[Array]], list[Array]]:
    """A function from inputs to outputs, which runs the source of the preferred tiling in Triton's interpreter."""
    refuse_assembly(kernel)
    _require_triton()
    from tilax.backends.cuda import simulator

    tiling, module = next(_candidates(kernel, describe(capability), checks))

    def run(inputs: Sequence[Array]) -> list[Array]:
        with _triton_lock:
            return simulator.run(tiling.kernel, module, inputs)

    return run


def build(
    kernel: Kernel, capability: int, *, sms: int | None = None, checks: bool = False, choices: Choices = DEFAULTS
) -> Built:
    """The first tiling that fits the device and of which ptxas has no complaint, or else the best of those tried."""
    if capability < OLDEST_CAPABILITY:
        raise SetupError(
            f"This GPU, of compute capability {capability / 10}, is too old for Tilax.",
            fix=f"Use one of capability {OLDEST_CAPABILITY / 10} (Ampere) or later, or set JAX_PLATFORMS=cpu.",
        )
    _require_triton()
    from tilax.backends.cuda.assemble import assemble

    def attempt(tiling: TiledKernel, module: Module) -> Built:
        # A program that stops at a failed check must have no loads in flight for later iterations.
        stages = 1 if module.log else tiling.num_stages
        with _triton_lock:
            binaries = tuple(assemble(function, capability, tiling.num_warps, stages) for function in module.functions)
        return Built(tiling, module, binaries)

    device = describe(capability, sms)
    flawed, lines = list[Built](), 0
    for tiling, module in _candidates(kernel, device, checks, choices):
        built = attempt(tiling, module)
        lines += sum(function.source.count("\n") for function in module.functions)
        if not built.shortage(device):
            if not (built.spilled_bytes or built.is_serialised):
                return built
            flawed.append(built)
        only_serialised = sum(not built.spilled_bytes for built in flawed)
        if flawed and (lines > _MOST_LINES_TRIED or only_serialised == _MOST_SERIALISED):
            break
    if flawed:
        return min(flawed, key=lambda built: built.spilled_bytes)
    plain = lower(tiling.kernel, capability, descriptors=False, together=module.together)
    built = attempt(replace(tiling, num_stages=1), plain)
    if shortage := built.shortage(device):
        raise LimitError(
            f"Kernel {kernel.name!r} needs {shortage}.",
            kernel.loc,
            cause="Its largest values could not be cut into smaller pieces.",
            fix="Use smaller blocks.",
        )
    return built


def _candidates(
    kernel: Kernel, device: Device, checks: bool, choices: Choices = DEFAULTS
) -> Iterator[tuple[TiledKernel, Module]]:
    """At least one tiling, with its source."""
    refuse_team(kernel, device)
    together = run_together(kernel)
    # A wait between cores or threads must be able to end in a report.
    target = Target(can_stop=checks or together or threads_may_deadlock(kernel))
    if together:
        kernel = simplify(as_programs(_optimize(kernel, target), Order.PARALLEL), target)
    else:
        kernel = _optimize(as_programs(kernel, Order.DECLARED) if kernel.team else kernel, target)
    refusals, found = [], False
    for tiling in tilings(kernel, target, device, choices):
        try:
            module = lower(tiling.kernel, device.capability, together=together)
        except LimitError as refusal:
            refusals.append(refusal)
        else:
            found = True
            yield tiling, module
    if not found:
        raise refusals[-1]


def _optimize(kernel: Kernel, target: Target) -> Kernel:
    """Peeling and splitting repeat a loop's body. A long kernel does without, unless that costs it parallel loops."""
    short = cache(lambda: optimize(kernel, target, without=("peel_loops", "split_loops")))
    # With no grid axis left in order, there is too little to gain to optimise a long kernel twice.
    if _is_long(kernel) and _is_long(short()) and not any(map(_is_ordered_axis, traverse.walk(short().body))):
        return short()
    best = optimize(kernel, target)
    if not _is_long(best):
        return best
    (accesses, parallel_loops), (fewer, still_parallel) = _measure(best), _measure(short())
    return short() if fewer < accesses and still_parallel >= parallel_loops else best


def _is_long(kernel: Kernel) -> bool:
    return count_accesses(kernel.body) > MANY_ACCESSES


def _is_ordered_axis(op: Op) -> bool:
    return isinstance(op, ops.For) and op.grid_axis is not None and not is_parallel(op)


def _measure(kernel: Kernel) -> tuple[int, int]:
    """The number of accesses to tiles, and of parallel loops."""
    return count_accesses(kernel.body), sum(map(is_parallel, traverse.walk(kernel.body)))


def _require_triton() -> None:
    fix = "Run `pip install 'tilax[cuda]'`."
    try:
        import triton
    except ImportError as error:
        raise SetupError("Tilax needs Triton to compile for a GPU.", cause=str(error), fix=fix) from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        needed = ".".join(map(str, _OLDEST_TRITON))
        raise SetupError(f"Tilax needs Triton {needed} or later, and found {triton.__version__}.", fix=fix)


def _packaged(function: Function, binary: "Binary", module: Module) -> runtime.PayloadFunction:
    layouts, counters = iter(binary.tensor_maps), itertools.count()
    parameters: list[runtime.Parameter] = []
    for parameter in function.parameters:
        if isinstance(parameter, Buffer):
            parameters.append(runtime.Pointer(module.slots[parameter]))
        elif isinstance(parameter, Descriptor):
            layout = next(layouts)
            slot, box = module.slots[parameter.buffer], tuple(layout["block_size"])
            parameters.append(runtime.TensorMap(slot, layout["elem_size"], layout["swizzle"], parameter.shape, box))
        else:
            parameters.append(runtime.Counter(next(counters)))
    launch = function.programs, binary.threads, binary.shared_bytes
    return runtime.PayloadFunction(function.name, binary.cubin, *launch, tuple(parameters), module.together)
