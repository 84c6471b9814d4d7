"""Walking a jaxpr, and the table of rules that turn its equations into IR."""

import functools
import typing
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, get_args

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from tilax import _jax
from tilax._jax import Aval
from tilax.errors import LimitError, Location, UnsupportedError
from tilax.frontend.gpu.state import GpuState
from tilax.frontend.host import HostFunction
from tilax.frontend.values import Array, Bundle, Kind, assemble, kind_of, part_types, parts
from tilax.ir import Affine, Buffer, Builder, DType, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.lengths import Length
from tilax.ir.ops import MOST_OPS
from tilax.ir.values import Space
from tilax.tracing.jaxprs import LARGEST_CONSTANT, constant_digest, variables
from tilax.tracing.program import Operand
from tilax.tracing.symbols import Symbol, factored, needs_number

EVERY_KIND: tuple[Kind, ...] = get_args(Kind)
_NO_CODE = (ops.Copy, ops.Undefined, *ops.NOTES)
# The user's settings must not change what a rule means. With 64-bit types on, a rule names each dtype it wants.
_RULE_SETTINGS: _jax.Settings = (
    ("jax_enable_x64", True),
    ("jax_numpy_dtype_promotion", "standard"),
    ("jax_numpy_rank_promotion", "allow"),
    ("jax_default_matmul_precision", None),
    ("jax_allow_f16_reductions", True),
    ("jax_check_static_indices", False),
    ("jax_error_checking_behavior_nan", "ignore"),
    ("jax_error_checking_behavior_divide", "ignore"),
    ("jax_error_checking_behavior_oob", "ignore"),
)

Item: TypeAlias = Any  # What a variable of a jaxpr stands for: an `Array`, or a `views.View` for a Ref.
# What a read out of bounds does: stop the kernel, give zero in the lanes that are outside, or stop it as a write would,
# because it is part of one. To learn only which Refs a body touches, there need be no checks.
Bounds: TypeAlias = typing.Literal["raise", "zero", "write", "unchecked"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Equation:
    """What a rule knows of its equation, beyond the operands."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Aval, ...]
    outputs: tuple[Aval, ...]
    is_used: bool  # Whether anything reads a result.
    is_pure: bool

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def output(self) -> Aval:
        return self.outputs[0]


@dataclass(frozen=True, slots=True)
class Rule:
    convert: Callable[..., Any]
    compact: bool


RULES: dict[tuple[str, Kind], Rule] = {}


def rule(names: str, *, kinds: Sequence[Kind] = ("plain",), compact: bool = False) -> Callable[[F], F]:
    """Register `convert(cx, eq, *operands)` for the primitives in `names`. It returns an item, several, or None.

    An equation has the kind of its first result or operand that is not plain. Operands arrive at their full shapes,
    unless the rule takes them `compact`. Results may always be compact.
    """

    def register(convert: F) -> F:
        RULES.update({(name, kind): Rule(convert, compact) for name in names.split() for kind in kinds})
        return convert

    return register


def expansion(names: str, *, kinds: Sequence[Kind] = ("plain",)) -> Callable[[F], F]:
    """Register a rule written in JAX: `function(*arrays, **params)` is traced, and converted in its place."""

    def register(function: F) -> F:
        @rule(names, kinds=kinds, compact=True)
        def convert(cx: Converter, eq: Equation, *operands: Item) -> list[Item]:
            return cx.expand(function, eq.inputs, operands, **eq.params)

        return function

    return register


@dataclass(frozen=True, slots=True)
class GridPoint:
    """Where the running program is. All are int32 scalars."""

    ids: tuple[Value, ...] = ()
    sizes: tuple[Value, ...] = ()
    names: tuple[Hashable, ...] = ()


@dataclass(frozen=True, eq=False)
class Closure:
    """A jaxpr with its first operands given. `Converter.inline` takes it in place of a jaxpr."""

    jaxpr: _jax.ClosedJaxpr
    items: Sequence[Item]

    @property
    def in_avals(self) -> Sequence[Aval]:
        return self.jaxpr.in_avals[len(self.items) :]


class Converter(Builder):
    """A builder that can also emit whole jaxprs."""

    def __init__(self, loc: Location | None = None) -> None:
        super().__init__(loc)
        self.point = GridPoint()
        self.definitions: dict[Value, Op] = {}
        self.outermost = self.ops  # What is appended here comes before any loop that is being emitted.
        self._lasting: dict[str, Buffer] = {}
        self.talks = False  # Whether other cores or devices may signal this one's semaphores.
        self.bounds: Bounds = "raise"
        self.is_triton = False  # Whether the checker is to hold indices to Triton's rule.
        self.globals: list[ops.Allocate] = []  # Of the Refs that last for the whole call, and that its cores share.
        self.gpu = GpuState()
        self.symbols: dict[Symbol, Value] = {}  # The entries of the table of sizes, in its order.
        self.stand_ins: dict[str | None, Item] = {}  # The views of large constants, by `constant_digest`.
        self._caller: Location | None = None
        self._length = 0

    def emit(self, op: Op) -> None:
        super().emit(op)
        for result in traverse.results(op):
            self.definitions[result] = op
        self._length += not isinstance(op, _NO_CODE)
        if self._length > MOST_OPS:
            raise too_long(self.loc)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The reads of this block are of elements that are about to be written."""
        outer, self.bounds = self.bounds, "unchecked" if self.bounds == "unchecked" else "write"
        try:
            yield
        finally:
            self.bounds = outer

    def undefined(self, item: Array, wanted: Window, defined: Window, kind: ops.UndefinedKind, name: str) -> Array:
        """`item`, of whose `wanted` lanes only the `defined` ones mean anything."""
        if isinstance(item, Bundle):
            is_complex = len(item.parts) == 2  # The data of a key has more axes than its lanes.
            return (
                Bundle(tuple(self._undefined(x, wanted, defined, kind, name) for x in item.parts))
                if is_complex
                else item
            )
        return self._undefined(item, wanted, defined, kind, name)

    def _undefined(self, item: Value, wanted: Window, defined: Window, kind: ops.UndefinedKind, name: str) -> Value:
        source = self.broadcast(item, wanted.shape)
        return self._define(ops.Undefined, source.shape, source.dtype, source, wanted, defined, kind, name)

    def all_hold(self, *guards: Affine) -> Value:
        """Whether none of these scalars is negative."""
        return self.active(Window((), (), guards))

    def require(self, condition: Value, summary: str, cause: ops.Text, fix: str, **fields: Any) -> None:
        """Stop the kernel with a report unless all of `condition` holds. `fields` are those of `ops.Assert`."""
        self.emit(ops.Assert(condition, None, summary, cause, fix, **fields))

    def inline(self, jaxpr: Any, operands: Sequence[Item]) -> list[Item]:
        """Emit a jaxpr's equations, leaving out those that are pure and unused. The results may be compact."""
        if isinstance(jaxpr, Closure):
            return self.inline(jaxpr.jaxpr, [*jaxpr.items, *operands])
        jaxpr, constants = _jax.open_jaxpr(_jax.without_hi_types(jaxpr))
        items: dict[Any, Item] = dict(zip(jaxpr.invars, operands, strict=True))
        items.update((var, self.literal(x, var.aval)) for var, x in zip(jaxpr.constvars, constants, strict=True))

        def read(atom: Any) -> Item:
            return self.literal(atom.val, atom.aval) if isinstance(atom, Literal) else items[atom]

        caller = self._caller
        for eqn, is_used in _live_equations(jaxpr):
            self._caller = _jax.equation_location(eqn, caller)
            with self.at(self._caller), jax.threefry_partitionable(_jax.random_stream_of(eqn)):
                inputs, outputs = (tuple(atom.aval for atom in atoms) for atoms in (eqn.invars, eqn.outvars))
                eq = Equation(eqn.primitive, eqn.params, inputs, outputs, is_used, not eqn.effects)
                try:
                    results = self.dispatch(eq, list(map(read, eqn.invars)))
                except jax.errors.InconclusiveDimensionOperation as error:
                    raise needs_number(error, self.loc) from None
            items.update(zip(eqn.outvars, results, strict=False))
        self._caller = caller
        return list(map(read, jaxpr.outvars))

    def expand(
        self, function: Callable[..., Any], avals: Sequence[Aval], operands: Sequence[Item], /, **params: Any
    ) -> list[Item]:
        """Emit what the JAX code `function(*operands, **params)` computes."""
        types = tuple((aval.shape, aval.dtype) for aval in avals)
        return self.inline(_traced(function, types, tuple(params.items()), _jax.current_settings()), operands)

    def dispatch(self, eq: Equation, operands: Sequence[Item]) -> Sequence[Item]:
        """Emit one equation, by its rule."""
        if _jax.is_from_pallas(eq.primitive):  # Some share a name with a primitive that has a rule.
            raise UnsupportedError(
                f"`{eq.name}` is a private primitive of JAX's own Pallas.",
                self.loc,
                cause="Tilax has the public names of Pallas, and not what jax._src.pallas builds them from.",
                fix="Use a public name, and call tilax.install() before importing Pallas.",
            )
        if eq.is_pure and all(0 in aval.shape and not isinstance(aval, jax.ref.AbstractRef) for aval in eq.outputs):
            return [Bundle()] * len(eq.outputs)
        kind = next((kind for kind in map(kind_of, eq.outputs + eq.inputs) if kind != "plain"), EVERY_KIND[0])
        found = RULES.get((eq.name, kind))
        if found is None:
            return self.leave_to_host(eq, operands, "" if kind == "plain" else f"on {kind} arrays")
        if not found.compact:
            operands = [self.stretch(x, aval) for x, aval in zip(operands, eq.inputs, strict=True)]
        results = found.convert(self, eq, *operands)
        return results if isinstance(results, list | tuple) else [results]

    def leave_to_host(self, eq: Equation, operands: Sequence[Item], case: str = "") -> list[Array]:
        """Emit an equation for the interpreter alone. `case` says which uses of the primitive have no rule."""
        what = f"`{eq.name}` {case}".rstrip()
        needs_mesh = not {"axis_name", "axis_index_groups", "mesh"}.isdisjoint(eq.params) or "psum" in eq.name
        on_arrays = all(isinstance(aval, jax.core.ShapedArray) for aval in eq.inputs + eq.outputs)
        if needs_mesh or not on_arrays or eq.name.startswith("tilax_"):
            fix = "To stop in a kernel or look at its Refs, run it under tilax.eager(). pl.debug_print works anywhere."
            raise self.unsupported(what, fix if eq.name == "debug_callback" else "")
        results = tuple(Value(*part) for aval in eq.outputs for part in part_types(aval))
        function = HostFunction(eq.primitive, eq.params, eq.inputs, eq.outputs)
        self.emit(ops.HostCall(results, what, tuple(self.flatten(operands, eq.inputs)), function, not eq.is_pure))
        return assemble(eq.outputs, results)

    def lasting_scalar(self, name: str, dtype: DType, space: Space = "temporary") -> Buffer:
        """Scratch that lasts for the whole call, and is the same for each use of `name`."""
        if name not in self._lasting:
            self._lasting[name] = Buffer(name, (), dtype, space)
            self.outermost.append(ops.Allocate(self._lasting[name], loc=self.loc))
        return self._lasting[name]

    def unsupported(self, what: str, fix: str = "") -> UnsupportedError:
        return UnsupportedError(
            f"{what} is not supported in a kernel.",
            self.loc,
            cause="Tilax has no rule that compiles it.",
            fix=fix or "Compute it outside the kernel and pass the result in, or write it with other operations.",
        )

    def stretch(self, item: Item, aval: Aval) -> Item:
        """A compact array at its full shape."""
        return assemble([aval], self.flatten([item], [aval]))[0] if isinstance(item, Value | Bundle) else item

    def flatten(self, arrays: Sequence[Array], avals: Sequence[Aval]) -> list[Value]:
        """The parts of `arrays` at their full shapes, as loops and branches carry them. `assemble` undoes it."""
        return [
            self.broadcast(part, shape)
            for array, aval in zip(arrays, avals, strict=True)
            for part, (shape, _) in zip(parts(array), part_types(aval), strict=True)
        ]

    def literal(self, value: Any, aval: Aval) -> Array:
        """An array whose elements are known."""
        if self.stand_ins and (view := self.stand_ins.get(constant_digest(value, aval))):
            held: Array = view.read(self, view.whole())
            return held
        kind = kind_of(aval)
        array = np.asarray(jax.random.key_data(value)) if kind == "key" else np.asarray(value, aval.dtype)
        pieces = [] if kind == "empty" else [array.real, array.imag] if kind == "complex" else [array]
        return assemble([aval], map(self._constant_tile, pieces))[0]

    def use_stand_ins(self, operands: Sequence[Operand], views: Sequence[Item]) -> None:
        self.stand_ins |= {x.constant: view for x, view in zip(operands, views, strict=False) if x.constant}

    def _constant_tile(self, array: np.ndarray) -> Value:
        elements = array.astype(dtypes.widened(array.dtype)).ravel()
        if elements.tobytes() == elements[:1].tobytes() * elements.size:
            return self.constant(elements[0].item(), array.dtype)
        if array.size > LARGEST_CONSTANT:
            raise LimitError(
                f"A constant of shape {array.shape} is too large to be part of a kernel.",
                self.loc,
                cause=f"The limit is {LARGEST_CONSTANT} elements.",
                fix="Pass it as an argument of the call.",
            )
        row = self.concatenate([self.full((1,), x, array.dtype) for x in elements.tolist()], 0)
        return self.reshape(row, array.shape)

    def dimension(self, size: int | Symbol) -> int:
        """One of JAX's sizes, as a buffer or a view has it."""
        if not jax.export.is_symbolic_dim(size):
            return size
        multiple, symbol = factored(size)
        if self.bounds == "unchecked":  # Such code never runs, and has no table.
            self.symbols.setdefault(symbol, Value((), dtypes.INT32))
        return Length(multiple, list(self.symbols).index(symbol))

    def length(self, size: int | Symbol) -> Affine:
        """The true value of one of JAX's sizes, or of a `dimension`."""
        if not isinstance(n := self.dimension(size), Length):
            return Affine.of(n)
        return Affine.of(list(self.symbols.values())[n.slot]) * n.multiple

    def known(self, value: Value) -> Any:
        """The number that `value` is, or None if it is not a constant."""
        op = self.definitions.get(value)
        return op.value if isinstance(op, ops.Constant) else None

    def affine(self, index: Value | int) -> Affine:
        """An integer of any width, as an index expression."""
        if not isinstance(index, Value):
            return Affine.of(index)
        known = self.known(index)
        return Affine.of(self.convert(index, dtypes.widened(index.dtype)) if known is None else known)


def too_long(loc: Location | None) -> LimitError:
    """Raised as soon as a kernel passes the limit, as tracing and converting all of it could take minutes."""
    return LimitError(
        f"The kernel has too many operations: the limit is {MOST_OPS:,}.",
        loc,
        cause="This line passes it. A Python loop repeats its body once for each step.",
        fix="Write long loops with pl.loop or lax.fori_loop, and do not unroll them.",
    )


def _live_equations(jaxpr: Any) -> list[tuple[_jax.Eqn, bool]]:
    """The equations that matter, each with whether its results are used."""
    needed = set(variables(jaxpr.outvars))
    live = []
    for eqn in reversed(jaxpr.eqns):
        is_used = not needed.isdisjoint(eqn.outvars)
        if is_used or eqn.effects:
            live.append((eqn, is_used))
            needed.update(variables(eqn.invars))
    return live[::-1]


@functools.lru_cache(maxsize=1024)
def _traced(
    function: Callable[..., Any], types: tuple[Any, ...], params: tuple[Any, ...], settings: _jax.Settings
) -> _jax.ClosedJaxpr:
    """`settings` choose among JAX's random streams, which the rules take from JAX."""
    with _jax.using(settings), _jax.using(_RULE_SETTINGS):
        return _jax.trace(functools.partial(function, **dict(params)), [jax.core.ShapedArray(*t) for t in types])
