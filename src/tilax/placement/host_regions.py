"""Cutting a GPU program's host regions around what XLA cannot run there.

XLA ends the process if a host region holds a custom call. Only the lowered module shows which ops became one, so that
is what is cut. A call, loop or branch that holds one loses its mark, and the ops between them become new host calls.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from tilax.compat.patches import edit_lowered_modules
from tilax.errors import caller_location, warn
from tilax.placement import spaces
from tilax.placement.marks import COMPUTE_TYPE, HOST

_ATTRIBUTES = "mhlo.frontend_attributes"
_CUSTOM_CALL = "stablehlo.custom_call"
# XLA may turn these into custom calls.
_LIBRARY_OPS = ("chlo.top_k", "stablehlo.cholesky", "stablehlo.triangular_solve")
# These belong to the devices, as does any op with a token or a channel.
_DEVICE_OPS = (
    "sdy.manual_computation",
    "stablehlo.all_gather",
    "stablehlo.all_reduce",
    "stablehlo.all_to_all",
    "stablehlo.collective_broadcast",
    "stablehlo.collective_permute",
    "stablehlo.partition_id",
    "stablehlo.reduce_scatter",
    "stablehlo.replica_id",
)
# Custom calls that only describe their operand.
_NOTES = (spaces.ANNOTATION, "Sharding", "LayoutConstraint", "AllocateBuffer", "shape_assertion")
_HOST_KERNELS = ("tilax_cuda_host", "tilax_cpu")
# JAX leaves these unmarked when they only prepare a marked op's operands.
_OPERAND_OPS = ("stablehlo.constant", "stablehlo.broadcast_in_dim")


@functools.cache
def guard_host_regions() -> None:
    """From now on, cut every module that is lowered for a GPU."""
    edit_lowered_modules(lambda module, platforms: _HostSplitter(module).run() if "cuda" in platforms else None)


class _HostSplitter:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._symbols = ir.SymbolTable(module.operation)
        self._holds: dict[str, bool] = {}  # For each function, whether it holds what the host cannot run.
        self._opened: set[str] = set()
        self._left_on_gpu: set[str] = set()

    def run(self) -> None:
        for function in list(self._module.body.operations):
            self._find_regions(function.operation)
        if self._left_on_gpu:
            warn(
                f"{', '.join(sorted(self._left_on_gpu))} will run on the GPU, though placed on 'device_host'.",
                caller_location(),
                cause="XLA cannot call a library from the host part of a GPU program.",
                fix="Move it out of compute_on, or run it on the host with jax.pure_callback.",
            )

    def _find_regions(self, parent: Any) -> None:
        for block in _blocks(parent):
            for op in _ops(block):
                if not _is_marked(op):
                    self._find_regions(op)
                elif self._must_leave(op):
                    self._open(op)

    def _must_leave(self, op: Any) -> bool:
        if op.name in (_CUSTOM_CALL, *_LIBRARY_OPS, *_DEVICE_OPS) or "channel_handle" in op.attributes:
            return True
        if any(str(x.type) == "!stablehlo.token" for x in (*op.operands, *op.results)):
            return True
        if (callee := _callee(op)) is not None:
            if callee not in self._holds:
                self._holds[callee] = self._must_leave(self._symbols[callee].operation)
            return self._holds[callee]
        return any(self._must_leave(inner) for block in _blocks(op) for inner in _ops(block))

    def _open(self, op: Any) -> None:
        """Take `op` out of its host region, and keep on the host whatever inside it can stay."""
        _unmark(op)
        if op.name == _CUSTOM_CALL and (target := op.attributes["call_target_name"].value) not in _NOTES:
            _bring_operands_to_device(op)
            if target not in _HOST_KERNELS and "callback" not in target:
                self._left_on_gpu.add(target)
        elif op.name in _LIBRARY_OPS:
            _bring_operands_to_device(op)
            self._left_on_gpu.add(op.name)
        if (callee := _callee(op)) is not None:
            if callee in self._opened:
                return
            self._opened.add(callee)
            op = self._symbols[callee].operation
        for block in _blocks(op):
            for inner in _ops(block):
                if self._must_leave(inner):
                    self._open(inner)
            if op.name in ("func.func", "stablehlo.while", "stablehlo.case", "sdy.manual_computation"):
                for run in _marked_runs(block):
                    self._outline(run)

    def _outline(self, run: Sequence[Any]) -> None:
        """Replace consecutive ops with one host call, so that what passes between them stays on the host."""
        members = {inner for op in run for inner in _nested(op)}
        defined = {x for op in members for x in _definitions(op)}
        used = (x for op in run for inner in _nested(op) for x in inner.operands)
        inputs = list(dict.fromkeys(x for x in used if x not in defined))
        outputs = [x for op in run for x in op.results if any(use.owner.operation not in members for use in x.uses)]
        if not outputs:
            return
        with run[-1].location:
            signature = ir.FunctionType.get([x.type for x in inputs], [x.type for x in outputs])
            function = func.FuncOp("on_host", signature, ip=ir.InsertionPoint(self._module.body))
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
            name = self._symbols.insert(function).value
            body = function.regions[0].blocks.append(*signature.inputs)
            call = func.CallOp([x.type for x in outputs], name, inputs, ip=ir.InsertionPoint(run[-1]))
            call.attributes[_ATTRIBUTES] = ir.DictAttr.get({COMPUTE_TYPE: ir.StringAttr.get(HOST)})
            for old, new in zip(outputs, call.results, strict=True):
                for use in [(use.owner.operation, use.operand_number) for use in old.uses]:
                    if use[0] not in members:
                        use[0].operands[use[1]] = new
            end = func.ReturnOp(outputs, ip=ir.InsertionPoint(body))
        arguments = dict(zip(inputs, body.arguments, strict=True))
        for op in run:
            op.move_before(end)
        for op in members:
            for position, x in enumerate(op.operands):
                if x in arguments:
                    op.operands[position] = arguments[x]


def _marked_runs(block: ir.Block) -> list[list[Any]]:
    """The stretches of more than one marked op, leaving out the block's terminator."""
    runs: list[list[Any]] = [[]]
    members: set[Any] = set()
    for op in reversed(_ops(block)[:-1]):
        is_operand = op.name in _OPERAND_OPS and all(use.owner.operation in members for use in op.result.uses)
        if _is_marked(op) or is_operand:
            runs[-1].append(op)
            members.add(op)
        elif op.name != "stablehlo.constant":
            runs.append([])
            members.clear()
    return [run[::-1] for run in runs if len(run) > 1 and any(map(_is_marked, run))]


def _bring_operands_to_device(op: Any) -> None:
    """XLA would move an op that reads host memory back into a host region."""
    with op.location, ir.InsertionPoint(op):
        for position, x in enumerate(op.operands):
            if isinstance(x.type, ir.RankedTensorType):
                op.operands[position] = spaces.annotate(x, jax.memory.Space.Device)


def _is_marked(op: Any) -> bool:
    if _ATTRIBUTES not in op.attributes:
        return False
    entries = op.attributes[_ATTRIBUTES]
    return COMPUTE_TYPE in entries and entries[COMPUTE_TYPE].value == HOST


def _unmark(op: Any) -> None:
    if _is_marked(op):
        kept = {entry.name: entry.attr for entry in op.attributes[_ATTRIBUTES] if entry.name != COMPUTE_TYPE}
        op.attributes[_ATTRIBUTES] = ir.DictAttr.get(kept)


def _callee(op: Any) -> str | None:
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return op.attributes[key].value if key else None


def _blocks(op: Any) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def _ops(block: ir.Block) -> list[Any]:
    return [op.operation for op in block.operations]


def _nested(op: Any) -> Iterator[Any]:
    yield op
    for block in _blocks(op):
        for inner in _ops(block):
            yield from _nested(inner)


def _definitions(op: Any) -> list[ir.Value]:
    return [*op.results, *(x for block in _blocks(op) for x in block.arguments)]
