"""The checker tries one schedule. Its verdict on random kernels must be that of a search through all of them."""

import random

import jax
import jax.numpy as jnp
import pytest
from backends.checker.gpu.cases import ONE, TILE, TWO, X, fill
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu

THREADS = 3
ARRIVALS = (1, 1, 2)  # Of each barrier.
SEMAPHORE = len(ARRIVALS)  # The last counter. Only the first thread waits on it, for one signal at a time.


def draw(seed):
    """The steps of each thread, from a run that ends. A step is an action, and the counter that it uses."""
    rng = random.Random(seed)
    threads, totals, waits = [[] for _ in range(THREADS)], [0] * (SEMAPHORE + 1), {}
    accesses = rng.sample(range(9), rng.choice([2, 2, 3]))
    last = rng.randrange(THREADS)
    for position in range(9):
        ready = [(t, c) for t in range(THREADS) for c in range(SEMAPHORE + 1) if can_wait(t, c, totals, waits)]
        if ready and rng.random() < 0.85:
            last, counter = rng.choice(ready)
            threads[last].append(("wait", counter))
            waits[last, counter] = waits.get((last, counter), 0) + 1
        elif rng.random() < 0.3:
            last = rng.randrange(THREADS)
        counter = min(rng.sample(range(SEMAPHORE + 1), 3), key=lambda c: totals[c] / phase(c) // 1)
        action = rng.choice(["read", "write", "fetch"]) if position in accesses else rng.choice(["arrive", None])
        if action in ("read", "write") or (action == "fetch" and counter == SEMAPHORE):
            threads[last].append(("write" if action == "fetch" else action, None))
            action = "arrive"
        if action:
            threads[last].append((action, counter))
            totals[counter] += 1
    return threads


def phase(counter):
    return 1 if counter == SEMAPHORE else ARRIVALS[counter]


def can_wait(thread, counter, totals, waits):
    is_allowed = counter != SEMAPHORE or thread == 0
    return is_allowed and totals[counter] >= (waits.get((thread, counter), 0) + 1) * phase(counter)


def has_fault(threads):
    """Whether any schedule has two conflicting accesses at once, or a wait that finds its next phase complete."""
    start = (0,) * THREADS, ()  # How far each thread is, and the barriers of the copies in flight.
    seen, todo = {start}, [start]
    while todo:
        positions, flying = todo.pop()
        done = [(t, *step) for t, n in enumerate(positions) for step in threads[t][:n]]
        made = [counter for _, action, counter in done if action in ("arrive", "fetch")]
        totals = [made.count(counter) - flying.count(counter) for counter in range(SEMAPHORE + 1)]
        steps = {t: threads[t][n] for t, n in enumerate(positions) if n < len(threads[t])}
        touching = [action for action, _ in steps.values() if action not in ("arrive", "wait")] + ["write"] * len(
            flying
        )
        if len(touching) > 1 and set(touching) != {"read"}:
            return True
        following = [(positions, flying[:n] + flying[n + 1 :]) for n in range(len(flying))]
        for t, (action, counter) in steps.items():
            if action == "wait":
                ahead = totals[counter] // phase(counter) - done.count((t, "wait", counter))
                if ahead > 1 and counter != SEMAPHORE:
                    return True
                if ahead < 1:
                    continue
            moved = tuple(n + (k == t) for k, n in enumerate(positions))
            following.append((moved, flying + (counter,) * (action == "fetch")))
        todo += [state for state in following if state not in seen]
        seen.update(following)
    return False


def is_reported(threads, order):
    def kernel(x, out, tile, *counters):
        def run(steps):
            for action, n in steps:
                if action == "read":
                    out[lax.axis_index("thread")] = jnp.where(x[0] > 99, tile[...], 0)
                elif action == "write":
                    fill(tile, x[0])
                elif action == "fetch":
                    plgpu.copy_gmem_to_smem(x.at[0], tile, counters[n])
                elif action == "arrive":
                    (pl.semaphore_signal if n == SEMAPHORE else plgpu.barrier_arrive)(counters[n])
                else:
                    (pl.semaphore_wait if n == SEMAPHORE else plgpu.barrier_wait)(counters[n])

        for index, steps in zip(order, threads, strict=True):
            pl.when(lax.axis_index("thread") == index)(lambda steps=steps: run(steps))

    call = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((THREADS, 8, 8), X.dtype),
        scratch_types=[TILE, ONE, ONE, TWO, plgpu.SemaphoreType.REGULAR],
        num_threads=THREADS,
        thread_name="thread",
        interpret=plgpu.InterpretGPUParams(detect_races=True),
    )
    try:
        jax.block_until_ready(call(X))
    except pl.RaceError:
        return True
    return False


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_the_verdict_is_that_of_every_schedule(seeds):
    verdicts = set()
    for seed in seeds:
        threads = draw(seed)
        verdicts.add(expected := has_fault(threads))
        assert is_reported(threads, random.Random(seed).sample(range(THREADS), THREADS)) == expected, (seed, threads)
    assert verdicts == {False, True}
