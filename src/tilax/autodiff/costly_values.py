"""Which values of a kernel its derivative needs, and would take longer to compute again than to read back.

They are the results of deep dots and of loops that only accumulate them, and the positions that `top_k` finds. This is
the field's "to be recorded" analysis. It only advises: a derivative is right whichever values are kept.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from tilax import _jax
from tilax.autodiff.linear_jaxprs import KEEP_ZERO
from tilax.tracing.jaxprs import called_jaxpr, variables
from tilax.tracing.program import Program

Path: TypeAlias = tuple[int, ...]  # The position of an equation, after those of the calls and loops around it.
_Marks: TypeAlias = set[Hashable]  # The sites that a value or a Ref comes from, and `_VARIED` if it has a tangent.

_VARIED = "varied"
_LANE_PRODUCTS = 32  # Comparing an element takes about as long as this many products of a dot.
_READS = {"get", "tilax_load"}
_LINEAR = {*KEEP_ZERO, "select_n", "cumsum", "gather", "dynamic_slice", "dynamic_update_slice", "split"}


@dataclass(frozen=True)
class Site:
    """One result of an equation that every step of the grid runs."""

    path: Path
    result: int
    shape: tuple[int, ...]  # The lengths of the loops around, and then its own.
    dtype: Any
    depth: float  # The work for each element, in products of a dot.


def costly_values(program: Program, given: Collection[int]) -> list[Site]:
    """The deepest first. `given` are the positions of the inputs that have tangents."""
    flow = _Flow()
    refs: list[_Marks] = [{_VARIED} if n in given else set() for n in range(len(program.body.in_avals))]
    while True:
        before = sum(map(len, [*refs, *flow.marks.values()]))
        flow.run(program.body, refs, (), ())
        if sum(map(len, [*refs, *flow.marks.values()])) == before:
            break
    needed = [site for site in flow.sites if site in flow.needed]
    # A loop that needs its own dots runs again in any case.
    loops = {site.path[:n] for site in needed for n in range(len(site.path))}
    return sorted((site for site in needed if site.path not in loops), key=lambda site: -site.depth)


def is_counted_loop(eqn: _jax.Eqn) -> bool:
    """Whether it is a scan that carries no Ref."""
    return eqn.primitive.name == "scan" and not any(_is_ref(var) for var in eqn.outvars)


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating))


def _products(eqn: _jax.Eqn) -> int:
    """How many of them the dots of `eqn` are sure to add up."""
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return math.prod([*eqn.outvars[0].aval.shape, *(eqn.invars[0].aval.shape[axis] for axis in contracted)])
    inner, runs = (eqn.params["jaxpr"], eqn.params["length"]) if is_counted_loop(eqn) else (called_jaxpr(eqn), 1)
    return 0 if inner is None else int(runs * sum(map(_products, _jax.open_jaxpr(inner)[0].eqns)))


class _Flow:
    """One sweep of a forward dataflow analysis. Marks only grow, and a Ref shares its own with every name for it."""

    def __init__(self) -> None:
        self.marks: dict[Hashable, _Marks] = defaultdict(set)
        self.sites: dict[Site, None] = {}
        self.needed: _Marks = set()

    def run(self, closed: Any, args: Sequence[_Marks], path: Path, lengths: tuple[int, ...] | None) -> list[_Marks]:
        """`lengths` are those of the loops around. It is None where a step may run `closed` more or less often."""
        jaxpr, _ = _jax.open_jaxpr(closed)
        known = dict(zip(jaxpr.invars, args, strict=True))

        def marks_of(atoms: Sequence[Any]) -> list[_Marks]:
            return [known.get(atom, set()) if variables([atom]) else set() for atom in atoms]

        for n, eqn in enumerate(jaxpr.eqns):
            results = self._equation(eqn, marks_of(eqn.invars), (*path, n), lengths)
            if lengths is not None and (eqn.primitive.name == "dot_general" or is_counted_loop(eqn)):
                results = self._from_sites(eqn, results, (*path, n), lengths)
            elif lengths is not None and eqn.primitive.name == "top_k" and _VARIED in results[0]:
                self._add_positions(eqn, (*path, n), lengths)
            known.update(zip(eqn.outvars, results, strict=True))
        return marks_of(jaxpr.outvars)

    def _from_sites(self, eqn: _jax.Eqn, results: list[_Marks], path: Path, lengths: tuple[int, ...]) -> list[_Marks]:
        depth = _products(eqn) / max(1, sum(var.aval.size for var in eqn.outvars))
        found = list(results)
        for n, var in enumerate(eqn.outvars):
            if depth and _is_float(var):
                site = Site(path, n, (*lengths, *var.aval.shape), var.aval.dtype, depth)
                self.sites[site] = None
                found[n] = {site} | (results[n] & {_VARIED})
        return found

    def _add_positions(self, eqn: _jax.Eqn, path: Path, lengths: tuple[int, ...]) -> None:
        source, positions = eqn.invars[0].aval, eqn.outvars[1].aval
        depth = _LANE_PRODUCTS * source.size / max(1, positions.size)
        site = Site(path, 1, (*lengths, *positions.shape), positions.dtype, depth)
        self.sites[site] = None
        self.needed.add(site)

    def _equation(self, eqn: _jax.Eqn, xs: list[_Marks], path: Path, lengths: tuple[int, ...] | None) -> list[_Marks]:
        name, params = eqn.primitive.name, eqn.params
        if (called := called_jaxpr(eqn)) is not None and not name.startswith("custom_"):
            return self.run(called, xs, path, lengths if name != "remat2" else None)
        if name == "cond":
            branches = [self.run(branch, xs[1:], (*path, n), None) for n, branch in enumerate(params["branches"])]
            return [set().union(*each) for each in zip(*branches, strict=True)]
        if name == "scan":
            inside = (*lengths, params["length"]) if lengths is not None and is_counted_loop(eqn) else None
            return self._loop(params["jaxpr"], xs, *_jax.scan_counts(params), path, inside)
        if name == "while":
            split = params["body_nconsts"]
            return self._loop(params["body_jaxpr"], xs[params["cond_nconsts"] :], split, len(eqn.outvars), path, None)
        everything = set().union(*xs)
        refs = [x for atom, x in zip(eqn.invars, xs, strict=True) if _is_ref(atom)]
        for ref in refs if name not in _READS else ():
            ref |= everything
        if _VARIED in everything and any(map(_is_float, eqn.outvars)):
            self.needed.update(*_needed_operands(eqn, xs, is_access=bool(refs)))
        results = [self.marks[path, n] for n in range(len(eqn.outvars))]
        for var, marks in zip(eqn.outvars, results, strict=True):
            marks |= everything if _is_float(var) and name != "stop_gradient" else everything - {_VARIED}
        return results

    def _loop(
        self, body: Any, xs: list[_Marks], split: int, count: int, path: Path, lengths: tuple[int, ...] | None
    ) -> list[_Marks]:
        carried = [self.marks[path, n] for n in range(count)]
        results = self.run(body, [*xs[:split], *carried, *xs[split + count :]], path, lengths)
        for marks, first, following in zip(carried, xs[split:], results, strict=False):
            marks |= first | following
        return [*carried, *results[count:]]


def _needed_operands(eqn: _jax.Eqn, xs: list[_Marks], *, is_access: bool) -> list[_Marks]:
    """Those that the tangent of `eqn` is computed from."""
    name = eqn.primitive.name
    if is_access or name in _LINEAR:
        return [x for atom, x in zip(eqn.invars, xs, strict=True) if not _is_float(atom)]
    if name in ("mul", "dot_general"):
        return [x for x, other in zip(xs, xs[::-1], strict=True) if _VARIED in other]
    return xs[1:] if name == "div" and _VARIED not in xs[1] else xs
