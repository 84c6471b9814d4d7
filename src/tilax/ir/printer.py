"""The IR as text. Names are numbered in order of appearance, so equal kernels print alike."""

from collections.abc import Iterable
from dataclasses import MISSING, fields

from tilax.ir import ops, traverse
from tilax.ir.affine import Affine, Lane, Window
from tilax.ir.ops import Block, Kernel, Op
from tilax.ir.values import Buffer, Value


def to_text(root: Kernel | Block | Op) -> str:
    printer = _Printer()
    if isinstance(root, Kernel):
        inputs, outputs = (", ".join(map(printer.typed, group)) for group in (root.inputs, root.outputs))
        printer.lines.append(f"kernel {root.name!r}({inputs}) -> ({outputs})")
        printer.block(root.body, "  ")
    else:
        printer.block(root if isinstance(root, Block) else Block(ops=(root,)), "")
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.values: dict[Value, str] = {}
        self.buffers: dict[Buffer, str] = {}

    def show(self, item: object) -> str:
        match item:
            case Value():
                return self.values.setdefault(item, f"%{len(self.values)}")
            case Buffer():
                if item not in self.buffers:
                    name = "@" + (item.name if item.name.isidentifier() else repr(item.name))
                    self.buffers[item] = f"{name}.{len(self.buffers)}" if name in self.buffers.values() else name
                return self.buffers[item]
            case Lane():
                return f"l{item.axis}"
            case Affine():
                return self.expression(item)
            case Window():
                tests = [f"{self.show(guard)} >= 0" for guard in item.guards]
                tests += [self.show(item.mask)] if item.mask else []
                condition = f" if {' and '.join(tests)}" if tests else ""
                return f"[{self.list(item.index)}{condition}]"
            case tuple():
                return f"({self.list(item)})"
        return repr(item)

    def list(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.show, items))

    def expression(self, expression: Affine) -> str:
        terms = [{1: "", -1: "-"}.get(n, f"{n}*") + self.show(atom) for atom, n in expression.terms]
        if expression.constant or not terms:
            terms.append(str(expression.constant))
        return " + ".join(terms).replace("+ -", "- ")

    def typed(self, item: Value | Buffer) -> str:
        return f"{self.show(item)}: {item.dtype}" + (str(list(item.shape)) if item.shape else "")

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            results = ", ".join(map(self.typed, traverse.results(op)))
            self.lines.append(f"{indent}{results}{' = ' if results else ''}{self.header(op)}")
            for n, inner in enumerate(traverse.blocks(op)):
                if isinstance(op, ops.Fork):
                    self.lines.append(f"{indent}{op.level} {n}")
                elif n and (inner.ops or inner.yields):
                    self.lines.append(f"{indent}else")
                self.block(inner, indent + "  ")
        if block.yields:
            self.lines.append(f"{indent}yield {self.list(block.yields)}")

    def header(self, op: Op) -> str:
        match op:
            case ops.Elementwise():
                return f"{op.function} {self.list(op.operands)}"
            case ops.Allocate():
                space = "" if op.buffer.space == "temporary" else f" in {op.buffer.space}"
                return f"allocate {self.typed(op.buffer)}{space}" + (" zeroed" if op.zeroed else "")
            case ops.Store():
                return (
                    f"store {self.show(op.buffer)}{self.show(op.window)} {list(op.window.shape)}, {self.show(op.value)}"
                )
            case ops.For():
                order = "" if op.order is ops.Order.SEQUENTIAL else f"{op.order.value} "
                span = f"{self.show(op.lower)} .. {self.show(op.upper)}"
                return f"{order}for {self.show(op.counter)} in {span}{self.carries(op)}"
            case ops.While():
                return f"while {self.show(op.condition)}{self.carries(op)}"
            case ops.Copy():
                return f"{op.kind} copy"
            case ops.Team():
                return f"team of {op.size} {op.level}s as {self.list(op.body.params)}" + (
                    " talking" if op.talks else ""
                )
            case ops.Fork():
                return "fork"
            case ops.If():
                return f"if {self.show(op.condition)}"
        parts: list[str] = []
        for field in fields(op):
            item = getattr(op, field.name)
            if not field.repr or field.name == "result" or item is None or item == field.default:
                continue
            if isinstance(item, Window):
                parts[-1] += self.show(item)
            else:
                parts.append(("" if field.default is MISSING else f"{field.name}=") + self.show(item))
        return f"{type(op).__name__.lower()} {', '.join(parts)}"

    def carries(self, op: ops.For | ops.While) -> str:
        pairs = ", ".join(f"{self.show(p)} = {self.show(init)}" for p, init in zip(op.carried, op.inits, strict=False))
        return f" with {pairs}" if pairs else ""
