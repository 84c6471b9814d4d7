"""The rule that statements obey. C would read a variable that is not yet set without a word."""

from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import Nest
from tilax.ir import Block, Kernel, Op
from tilax.ir.verifier import verify_scopes


def verify_statements(kernel: Kernel) -> None:
    verify_scopes(kernel.name, kernel.body, operands=statements.operands, blocks=_blocks)


def _blocks(statement: Op) -> tuple[Block, ...]:
    return (Block(ops=statement.ops),) if isinstance(statement, Nest) else statements.blocks(statement)
