"""PTX text to functions, which are lists of instructions and labels, and to the scopes that give names a meaning."""

import re
from dataclasses import dataclass, field

from rig.ptx.errors import Unsupported
from rig.ptx.formats import DTYPES

_NAME = r"[%\w$]+"
_IGNORED = re.compile(r"^[ \t]*\.file\s.*|//.*|/\*(?s:.*?)\*/", re.M)
_SECTION = re.compile(r"\.section\s+\.\w+\s*\{[^}]*\}")
_TOP_LEVEL = re.compile(
    rf"""\s*(?: \.(?:version|target|address_size)\s.*
    | (?:\.(?:visible|weak|extern)\s+)* (?:
        \.(?P<kind>entry|func)\s* (?:\((?P<results>[^)]*)\))? \s*(?P<name>{_NAME})\s* (?:\((?P<parameters>[^)]*)\))?
        (?P<directives>[^{{;]*) (?P<end>[{{;])
        | (?P<variable>\.(?:global|const|shared|pragma)\s[^;]*); )
    | \Z )""",
    re.X,
)
_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|\.loc\s+(?P<origin>\d+\s+\d+).*|(?P<label>{_NAME})\s*:(?!:)|(?P<text>[^;]*);)"
)
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_VARIABLE = re.compile(
    rf"""\.(?P<space>\w+)\s+ (?:\.align\s+(?P<align>\d+)\s+)? \.(?P<type>\w+)\s+
    (?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?
    (?P<name>{_NAME})\s* (?:\[(?P<count>\d*)\])? \s*(?:=\s*\{{?(?P<values>[^{{}}]*)\}}?)?""",
    re.X,
)


@dataclass(eq=False, slots=True)
class Register:
    type: str


@dataclass(eq=False, slots=True)
class Variable:
    space: str
    size: int  # In bytes. It is 0 for the shared memory whose size the launch gives.
    alignment: int
    initial: bytes = b""


@dataclass(eq=False, slots=True)
class Label:
    targets: tuple[str, ...] = ()  # If it names a table for `brx`.


@dataclass(frozen=True, slots=True)
class Address:
    base: str
    offset: int
    coordinates: tuple[str, ...] = ()  # If the base is a tensor map.


@dataclass(eq=False, slots=True)
class Scope:
    parent: "Scope | None" = None
    names: dict = field(default_factory=dict)
    families: dict = field(default_factory=dict)  # `.reg .b32 %r<9>` is {"%r": ("b32", 9)}.

    def find(self, name):
        if found := self.names.get(name):
            return found
        stem = name.rstrip("0123456789")
        if stem != name and stem in self.families:
            type, count = self.families[stem]
            if int(name[len(stem) :]) < count:
                return self.names.setdefault(name, Register(type))
        return self.parent and self.parent.find(name)


@dataclass(eq=False, slots=True)
class Instruction:
    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    operands: list  # Each is a name or a number, an Address, or a tuple of names for a vector or a call's list.
    scope: Scope
    line: int  # In the PTX.
    origin: str | None  # The file and line of the source that it was compiled from.

    def __str__(self):
        text = " ".join(self.text.split())
        text = text if len(text) < 160 else f"{text[:100]} ... {text[-50:]}"
        return f"`{text}` (line {self.line})"


@dataclass(eq=False, slots=True)
class Function:
    name: str
    is_entry: bool
    parameters: list[Variable]
    results: list[Variable]
    directives: str
    body: list[Instruction | Label]


def parse(text):
    """The module's scope, which holds its variables and the functions that it defines."""
    text = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), text)
    text, scope, at = _SECTION.sub("", text), Scope(), 0
    while at < len(text):
        match = _TOP_LEVEL.match(text, at)
        if not match:
            raise Unsupported(f"cannot parse `{text[at:].strip().splitlines()[0]}`")
        at = match.end()
        if match["variable"]:
            _declare(match["variable"], scope)
        elif match["end"] == "{":
            inner, is_entry = Scope(scope), match["kind"] == "entry"
            parameters, results = (
                [_variable(x, inner, is_entry) for x in (match[group] or "").split(",") if x.strip()]
                for group in ("parameters", "results")
            )
            body, at = _body(text, at, inner)
            name = match["name"]
            scope.names[name] = Function(name, is_entry, parameters, results, match["directives"], body)
    return scope


def number(text):
    """The value of an integer literal, or the bits of a float in hexadecimal."""
    try:
        return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.removesuffix("U"), 0)
    except ValueError:
        raise Unsupported(f"`{text}` is not a known name or number") from None


def _body(text, at, scope):
    body, origin, outside, line = [], None, scope.parent, 1 + text.count("\n", 0, at)
    while scope is not outside:
        match = _STATEMENT.match(text, at)
        if not match:
            raise Unsupported("a function does not end")
        line += match[0].count("\n")
        at, found = match.end(), match[match.lastgroup].strip()
        if match.lastgroup == "brace":
            scope = Scope(scope) if found == "{" else scope.parent
        elif match.lastgroup == "origin":
            origin = found
        elif match.lastgroup == "label":
            body.append(scope.names.setdefault(found, Label()))
        elif found.startswith(".branchtargets"):
            body.pop().targets = tuple(found.replace(",", " ").split()[1:])
        elif found.startswith("."):
            _declare(found, scope)
        elif found:
            body.append(_instruction(found, scope, line, origin))
    return body, at


def _declare(text, scope):
    if match := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", text):
        for name in "".join(match[2].split()).split(","):
            stem, _, count = name.removesuffix(">").partition("<")
            if count:
                scope.families[stem] = match[1], int(count)
            else:
                scope.names[name] = Register(match[1])
    elif not text.startswith(".pragma"):  # Which only advises ptxas.
        _variable(text, scope)


def _variable(text, scope, of_kernel=False):
    match = _VARIABLE.fullmatch(text.strip())
    if not match or match["type"] not in DTYPES or match["space"] == "reg":
        raise Unsupported(f"cannot parse `{text.strip()[:200]}`")
    width = DTYPES[match["type"]].itemsize
    values = [number(x.strip()) % 256**width for x in match["values"].split(",")] if match["values"] else []
    count = 1 if match["count"] is None else int(match["count"] or len(values))
    # The parameters of a call are private to a thread, as local memory is.
    space = "local" if match["space"] == "param" and not of_kernel else match["space"]
    initial = b"".join(value.to_bytes(width, "little") for value in values)
    variable = scope.names[match["name"]] = Variable(space, width * count, int(match["align"] or width), initial)
    return variable


def _instruction(text, scope, line, origin):
    match = _INSTRUCTION.fullmatch(text)
    if not match:
        raise Unsupported(f"cannot parse `{text}`")
    opcode, *modifiers = match[2].split(".")
    operands = [_operand(x) for x in _OPERAND.findall("".join(match[3].split()))]
    return Instruction(text, match[1], opcode, modifiers, operands, scope, line, origin)


def _operand(text):
    if text[0] in "{(":
        return tuple(filter(None, text[1:-1].split(",")))
    if text[0] == "[":
        place, *coordinates = map(_operand, _OPERAND.findall(text[1:-1]))
        base, _, offset = place.partition("+")
        return Address(base, number(offset or "0"), *coordinates)
    return text
