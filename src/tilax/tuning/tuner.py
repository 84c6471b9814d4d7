"""Finding the config for a call: in memory, in the file, or by a search."""

import inspect
import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from tilax.backends.choices import CANDIDATES
from tilax.errors import ArgumentTypeError, InternalError, Location, SpecError, error_location, warn
from tilax.launch.options import COMPILED, Options
from tilax.runtime import cache
from tilax.tuning import keys, results
from tilax.tuning.config import Config, Space, frozen, is_storable
from tilax.tuning.deciders import Decision
from tilax.tuning.progress import Progress
from tilax.tuning.results import Key
from tilax.tuning.search import Search
from tilax.tuning.trials import Trials, WrongAnswer, is_array


@dataclass
class Tuner:
    """A function, and the arguments that `autotune` got for it."""

    function: Callable[..., Any]
    space: Space
    budget: float
    file: Path | None
    compiler: bool
    tolerance: float | None
    inputs: Callable[..., Any] | None
    progress: bool | None
    name: str | None
    loc: Location | None

    def __post_init__(self) -> None:
        self._signature = inspect.signature(self.function)
        self._name = self.name or keys.describe_function(self.function)
        # Not in the cache's own folder, from which any file may be evicted.
        self._path = self.file or Path(f"{cache.directory()}-tuning.json")
        self._known: dict[Key, Config] = {}
        self._can_save = True

    def config(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        bound = self._signature.bind_partial(*args, **kwargs)
        space = {name: x for name, x in self.space.items() if name not in {*bound.arguments, *kwargs}}
        if self.space and not space:
            return Config((), ())
        bound.apply_defaults()
        device = keys.find_device((args, kwargs))
        inputs = keys.describe_inputs({name: x for name, x in bound.arguments.items() if name not in space})
        key = Key(self._name, keys.describe_device(device), inputs)
        if key in self._known:
            return self._known[key]

        defaults = {name: bound.arguments.get(name, values[0]) for name, values in space.items()}
        start = Config.of({name: x if is_storable(x) else space[name][0] for name, x in defaults.items()}, {})
        candidates = {name: json.dumps(values) for name, values in space.items()}
        entry = results.load(self._path, key) or {}
        is_current = entry.get("candidates", candidates) == candidates
        stored = self._stored(entry, space) if entry and is_current else None
        if stored and "unfinished" not in entry:
            self._known[key] = stored
            return stored
        # An interpreter's timings say nothing about the device.
        if not self.budget or Options.resolve().backend != COMPILED:
            return stored or start

        tried = [results.to_config(fields) for fields in entry.get("unfinished", ())] if stored else []
        choices = CANDIDATES.get(device.platform, {}) if self.compiler else {}
        with (
            jax.core.eval_context(),
            jax.sharding.use_abstract_mesh(_mesh()),
            jax.default_device(device),
            jax.disable_jit(False),
        ):
            trials = Trials(self.function, (self._examples(args), kwargs), self.tolerance)
            search = Search(space, choices, trials.build)
            starts = [start, stored or _still_listed(entry, space) or start]
            self._known[key] = self._search(key, search, starts, tried, candidates)
        if trials.deciders:
            self._warn_of_made_up(trials.deciders, args, kwargs)
        return self._known[key]

    def _warn_of_made_up(self, deciders: dict[Hashable, Decision], args: Any, kwargs: Any) -> None:
        leaves, tree = jax.tree.flatten((args, kwargs))
        args, kwargs = jax.tree.unflatten(tree, range(len(leaves)))
        named = {
            name + jax.tree_util.keystr(path): deciders[leaf]
            for name, argument in self._signature.bind_partial(*args, **kwargs).arguments.items()
            for path, leaf in jax.tree.leaves_with_path(argument)
            if leaf in deciders
        }
        uses = [f"`{name}` decides {x.what}" + (f" at {x.loc}." if x.loc else ".") for name, x in named.items()]
        warn(
            f"autotune timed {self._name} on made-up values of {', '.join(named)}, so its choice may be slow.",
            next(iter(named.values())).loc or self.loc,
            cause=" ".join(["Traced arguments have no values, so the search took integers of 0 and 1.", *uses]),
            fix="Give autotune `inputs=`, which returns typical positional arguments, or call the function once "
            f"outside jit. First delete this result from {self._path}.",
        )

    def _stored(self, entry: dict[str, Any], space: Space) -> Config:
        """Any value will do, listed or not, if it has the type of one that is."""
        arguments, values = entry["arguments"], {}
        if arguments.keys() != space.keys():
            cause = f"It gives {sorted(arguments)}, and {self._name} is tuned over {sorted(space)}."
            raise results.broken(self._path, arguments, cause)
        for name, value in arguments.items():
            default = getattr(self._signature.parameters.get(name), "default", space[name][0])
            types = {type(frozen(x)) for x in (*space[name], default)}
            values[name] = value if float in types else _whole(value, space[name])
            if type(values[name]) not in types | ({int} if float in types else set()):
                cause = f"{name} is {json.dumps(value)}, and its candidates are like {json.dumps(space[name][0])}."
                raise results.broken(self._path, arguments, cause)
        return results.to_config(entry | {"arguments": values})

    def _examples(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.inputs is None:
            return args
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x, args)
        examples = self.inputs(*shapes)
        wanted = keys.describe_inputs({"args": args})
        if (found := keys.describe_inputs({"args": examples})) != wanted:
            cause, fix = f"It returns {found}, and the call has {wanted}.", "Return a tuple, with one for each."
            raise ArgumentTypeError("`inputs` does not match the call.", self.loc, cause=cause, fix=fix)
        return tuple(examples)

    def _search(self, key: Key, search: Search, starts: list[Config], tried: list[Config], candidates: Any) -> Config:
        def save(**more: Any) -> None:
            if search.best:
                facts = {"microseconds": round(1e6 * search.seconds, 1), "candidates": candidates}
                self._save(key, results.to_fields(search.best) | facts | more)

        progress = Progress(self._name.rpartition(".")[2], self.budget, self.progress)
        is_finished = False
        try:
            for _ in search.steps(starts, tried, self.budget):
                save(unfinished=list(map(results.to_fields, search.tried)))
                progress.update(search)
            save()
            is_finished = True
        finally:
            progress.close(search, is_finished)
        wrong, bugs = search.dropped_for(WrongAnswer), search.dropped_for(InternalError)
        if search.best is None and bugs:
            raise next(iter(bugs.values()))
        if search.best is None:
            config, error = next(iter(search.dropped.items()))
            raise SpecError(
                f"None of the {len(search.dropped)} candidates for {self._name} runs.",
                error_location(error) or self.loc,
                cause=f"With {config}: {type(error).__name__}: {error}",
                fix="Mend that. The function must run alone: pass it every array, and keep collectives outside it.",
            ) from error
        if wrong:
            config, error = next(iter(wrong.items()))
            reference = next(config for config in search.tried if config not in search.dropped)
            warn(
                f"autotune dropped {len(wrong)} of the candidates for {self._name}, which give another answer.",
                self.loc,
                cause=f"With {config}, {error}, compared with {reference}.",
                fix="Check the kernel with both. If the difference is only rounding, raise `tolerance`.",
            )
        if bugs:
            config, error = next(iter(bugs.items()))
            warn(
                f"autotune dropped {len(bugs)} of the candidates for {self._name}, which met a bug in Tilax.",
                self.loc,
                cause=f"With {config}: InternalError: {error}",
                fix="Please report it. The result is the best of the other candidates.",
            )
        return search.best

    def _save(self, key: Key, fields: dict[str, Any]) -> None:
        try:
            if self._can_save:
                results.save(self._path, key, fields)
        except OSError as error:
            self._can_save = False
            warn(
                f"autotune cannot save to {self._path}, so each new process will search again.",
                cause=f"{error.strerror or error}.",
                fix="Give `file` a path in a folder that you can write to.",
            )


def _whole(value: Any, listed: tuple[Any, ...]) -> Any:
    """Some tools write 256 as 256.0."""
    if (value := frozen(value)) in listed:
        return listed[listed.index(value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _still_listed(entry: dict[str, Any], space: Space) -> Config | None:
    """The winner among other candidates, if it is one of these too."""
    arguments = entry.get("arguments", {})
    is_listed = entry and arguments.keys() == space.keys() and all(frozen(arguments[n]) in space[n] for n in space)
    return results.to_config(entry) if is_listed else None


def _mesh() -> Any:
    """Inside a `shard_map`, the search runs one shard's work on one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.AbstractMesh((), ()) if mesh.manual_axes else mesh
