"""Timing functions that cannot share a process, because they need different settings or bring their own threads."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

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
    samples, turns, deadline = [[] for _ in jobs], 0, time.perf_counter() + seconds
    while turns < _LEAST_TURNS or time.perf_counter() < deadline:
        for (worker, _), times in zip(jobs, samples, strict=True):
            time.sleep(_REST_SECONDS)
            times += worker.submit(_take_turn).result()
        turns += 1
    return results, [statistics.median(times) for times in samples]


def _configure(settings):
    os.environ.update(settings)


def _prepare(make):
    global _function
    _function = make()
    return _function()


def _take_turn():
    times = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        _function()
        times.append(time.perf_counter() - start)
    return times
