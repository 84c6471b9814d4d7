"""Compiling a candidate, checking its answer and timing it."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax import _jax
from tilax.timing.measure import take_turns, time_call
from tilax.tuning.config import Config
from tilax.tuning.deciders import Decision, find_deciders

Run = Callable[[], Any]


class WrongAnswer(Exception):
    """A candidate's results are not those of the first that ran."""


class Trials:
    """Runs candidates on one set of inputs. The first that runs gives the right answer."""

    def __init__(self, function: Callable[..., Any], inputs: Any, tolerance: float | None) -> None:
        self._function, self._tolerance = function, tolerance
        self._leaves, self._tree = jax.tree.flatten(inputs)
        random = np.random.default_rng(0)
        self._arrays = {n: _concrete(x, random) for n, x in enumerate(self._leaves) if is_array(x)}
        self._expected: tuple[Any, list[np.ndarray]] | None = None
        self._programs: set[bytes] = set()
        self._followed: set[Any] = set()  # The arguments of the candidates that `deciders` covers.
        self.deciders: dict[Hashable, Decision] = {}  # By leaf, the made-up integers that decide some candidate's work.

    def build(self, config: Config) -> Run | None:
        """None if it compiles to the same program as an earlier candidate."""

        def run(arrays: dict[int, jax.Array]) -> Any:
            refs = {n: jax.new_ref(x) for n, x in arrays.items() if _jax.is_ref(self._leaves[n])}
            leaves = [refs.get(n, arrays.get(n, x)) for n, x in enumerate(self._leaves)]
            results = config.call(self._function, *jax.tree.unflatten(self._tree, leaves))
            return results, [ref[...] for ref in refs.values()]

        traced = jax.jit(run).trace(self._arrays)
        lowered = traced.lower()
        digest = hashlib.sha256(lowered.as_text().encode()).digest()
        if digest in self._programs:
            return None
        compiled = lowered.compile()
        self._check(compiled(self._arrays))
        self._programs.add(digest)
        self._follow_made_up_integers(traced.jaxpr, config)
        return lambda: jax.block_until_ready(compiled(self._arrays))

    def _follow_made_up_integers(self, jaxpr: Any, config: Config) -> None:
        """Each candidate counts, as one that skips work may have lost only for lack of real data."""
        sources = [n if _is_made_up_integer(self._leaves[n]) and n not in self.deciders else None for n in self._arrays]
        if config.arguments not in self._followed and any(n is not None for n in sources):
            self._followed.add(config.arguments)
            self.deciders |= find_deciders(jaxpr, sources)

    def _check(self, results: Any) -> None:
        leaves, tree = jax.tree.flatten(results)
        found = [np.asarray(jax.random.key_data(x) if _jax.is_key(x) else x) for x in leaves]
        types = tree, [(x.shape, x.dtype) for x in found]
        self._expected = self._expected or (types, found)
        if types != self._expected[0]:
            raise WrongAnswer("its results have other shapes or dtypes")
        for number, (x, expected) in enumerate(zip(found, self._expected[1], strict=True)):
            if count := _mismatches(x, expected, self._tolerance):
                raise WrongAnswer(f"result {number} differs in {count} of {x.size} elements")


def race(runs: Sequence[Run], seconds: float) -> list[float]:
    """The time of each, over its fastest quarter of turns."""
    samples = take_turns([partial(time_call, run) for run in runs], seconds, most=200)
    return [float(np.mean(sorted(each)[: max(1, len(each) // 4)])) for each in samples]


def is_array(x: Any) -> bool:
    return _jax.is_ref(x) or isinstance(x, jax.Array | np.ndarray | np.generic | jax.core.Tracer)


def _is_made_up_integer(x: Any) -> bool:
    """Booleans count."""
    return isinstance(x, jax.core.Tracer) and not (_jax.is_key(x) or jnp.issubdtype(x.dtype, jnp.inexact))


def _concrete(x: Any, random: np.random.Generator) -> jax.Array:
    """The array itself, or a stand-in for a tracer. Integers are 0 or 1, as they may be indices."""
    if not isinstance(x, jax.core.Tracer):
        return x[...] if _jax.is_ref(x) else jnp.asarray(x)
    if _jax.is_key(x):
        return jax.random.split(jax.random.key(0, impl=_jax.key_impl(x.dtype)), x.shape)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        values = random.standard_normal(x.shape, np.float32)
    else:
        values = random.integers(0, 2, x.shape, np.int8)
    if not x.shape and getattr(jax.typeof(x), "weak_type", False):
        return jnp.asarray(values.item())
    return jnp.asarray(np.asarray(values).astype(x.dtype))


def _mismatches(found: np.ndarray, expected: np.ndarray, tolerance: float | None) -> int:
    if not jnp.issubdtype(found.dtype, jnp.inexact):
        return int(np.count_nonzero(found != expected))
    if tolerance is None:
        epsilon = float(jnp.finfo(found.dtype).eps)
        tolerance = 2 * epsilon if found.dtype.itemsize <= 2 else epsilon**0.5
    if found.dtype.itemsize <= 2:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    # A sum that cancels has the error of its terms. The median keeps a huge mask value from excusing everything.
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    typical = float(np.median(sizes[:: sizes.size // 4096 | 1])) if sizes.size else 0.0
    with np.errstate(all="ignore"):
        return int(np.count_nonzero(~np.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True)))
