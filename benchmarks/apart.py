"""Timing functions that cannot share a process, because they need different settings or bring their own threads."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain

from tilax.timing.measure import take_turns, time_call

_TURN_SECONDS = 0.1
_REST_SECONDS = 0.03  # Idle threads spin for a while before they sleep.
_LEAST_TURNS = 3
_function = None


def process(**settings):
    """A process with these environment variables. It sets them before any kernel runs."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure, (settings,))


def time_apart(jobs, seconds):
    """Each job is a process, and a function that returns what to time there. Gives the results and median times."""
    results = [started.result() for started in [worker.submit(_prepare, make) for worker, make in jobs]]

    def turn(worker):
        time.sleep(_REST_SECONDS)
        return worker.submit(_take_turn).result()

    turns = take_turns([partial(turn, worker) for worker, _ in jobs], seconds, least=_LEAST_TURNS)
    return results, [statistics.median(chain.from_iterable(times)) for times in turns]


def _configure(settings):
    os.environ.update(settings)


def _prepare(make):
    global _function
    _function = make()
    return _function()


def _take_turn():
    return take_turns([partial(time_call, _function)], _TURN_SECONDS)[0]
