"""A kernel as Triton source, with all that it takes to launch it."""

from dataclasses import dataclass
from typing import TypeAlias

from tilax.backends.cuda.dialect import Descriptor
from tilax.backends.cuda.launches import Step
from tilax.backends.cuda.reports import Log
from tilax.ir import Buffer, Value

# A pointer to a buffer, a descriptor, or a counter of the host's.
Parameter: TypeAlias = Buffer | Descriptor | Value


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    source: str  # Without the imports.
    parameters: tuple[Parameter, ...]
    signature: tuple[str, ...]  # Each parameter's type, as Triton spells it.
    programs: int
    may_stop: bool  # Whether a program may exit in the middle, at a failed check.


@dataclass(frozen=True, slots=True)
class Module:
    functions: tuple[Function, ...]
    steps: tuple[Step, ...]
    # Where each buffer lies among the call's inputs, outputs and workspace. Of scratch, only the packed copies are
    # listed, whose descriptors count from the start of the workspace.
    slots: dict[Buffer, int]
    workspace: Buffer
    log: Log | None
    together: bool = False  # Whether the programs of a launch wait for each other.
