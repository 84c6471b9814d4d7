"""The search: a few far-apart guesses, then one value at a time from the best so far, then a race of the finalists."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tilax.tuning.config import Config, Space
from tilax.tuning.trials import Run, race

_FINALISTS = 6
_FINAL_SHARE = 0.1  # Of the budget.
_DUEL_SECONDS = 0.25
_CLEAR_GAIN = 0.98  # Anything less is taken for noise.


@dataclass
class Search:
    arguments: Space
    compiler: Space
    build: Callable[[Config], Run | None]
    best: Config | None = None
    seconds: float = 0.0  # Of one run of `best`.
    tried: list[Config] = field(default_factory=list)
    dropped: dict[Config, Exception] = field(default_factory=dict)
    _finalists: dict[Config, tuple[float, Run]] = field(default_factory=dict)  # With times on one scale.

    def steps(self, starts: Sequence[Config], skipped: Collection[Config], budget: float) -> Iterator[None]:
        """Yields after each candidate. The budget counts once `starts` are tried and something has run."""
        end = time.monotonic() + budget * (1 - _FINAL_SHARE)
        for config in dict.fromkeys(starts):
            self._try(config)
        self.tried += [config for config in skipped if config not in self.tried and self.best]
        yield
        while not self.best or time.monotonic() < end:
            following = next((config for config in self._proposals() if config not in self.tried), None)
            if following is None:
                break
            self._try(following)
            yield
        if len(self._finalists) > 1:
            times = race([run for _, run in self._finalists.values()], budget * _FINAL_SHARE)
            self.best, self.seconds = min(zip(self._finalists, times, strict=True), key=lambda pair: pair[1])

    def _proposals(self) -> Iterator[Config]:
        # Block sizes are often only good together, so all move at once first.
        for position in (0.5, 1, 0.75, 0.25, 0):
            yield Config.of({name: x[round(position * (len(x) - 1))] for name, x in self.arguments.items()}, {})
        if self.best is None:
            for values in itertools.product(*self.arguments.values()):
                yield Config.of(dict(zip(self.arguments, values, strict=True)), {})
            return
        arguments, compiler = dict(self.best.arguments), dict(self.best.compiler)
        moves = [
            (abs(n - values.index(arguments[name])) if arguments[name] in values else 1, name, value)
            for name, values in self.arguments.items()
            for n, value in enumerate(values)
        ]
        moves.sort(key=lambda move: move[0])
        yield from (Config.of({**arguments, name: x}, compiler) for distance, name, x in moves if distance <= 1)
        for name, values in self.compiler.items():
            yield from (Config.of(arguments, {**compiler, name: value}) for value in values)
        yield from (Config.of({**arguments, name: x}, compiler) for _, name, x in moves)
        # Two steps at once get past a constraint that ties two sizes together.
        for (_, a, x), (_, b, y) in itertools.combinations([move for move in moves if move[0] == 1], 2):
            yield Config.of({**arguments, a: x, b: y}, compiler)

    def _try(self, config: Config) -> None:
        try:
            if run := self.build(config):
                self._duel(config, run)
        except Exception as error:  # Whatever a candidate raises only rules it out.
            self.dropped[config] = error.with_traceback(None) if self.dropped else error
            self._finalists.pop(config, None)
        self.tried.append(config)

    def _duel(self, config: Config, run: Run) -> None:
        if self.best is None:
            (self.seconds,) = race([run], 0)
            self.best, self._finalists[config] = config, (1.0, run)
            return
        score, champion = self._finalists[self.best]
        old, new = race([champion, run], _DUEL_SECONDS)
        if new < old:  # One lucky turn must not lead the search astray.
            old, new = map(min, (old, new), race([champion, run], _DUEL_SECONDS))
        self._finalists[config] = score * new / old, run
        self.best, self.seconds = (config, new) if new < old * _CLEAR_GAIN else (self.best, old)
        ranked = sorted(self._finalists.items(), key=lambda item: (item[0] != self.best, item[1][0]))
        self._finalists = dict(ranked[:_FINALISTS])

    def dropped_for(self, kind: type[Exception]) -> dict[Config, Exception]:
        return {config: error for config, error in self.dropped.items() if isinstance(error, kind)}
