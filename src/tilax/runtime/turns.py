"""Running functions that wait for each other, one at a time and in a fixed order, as the interpreters' cores do."""

import contextvars
import threading
from collections.abc import Callable


class _Abandoned(BaseException):
    """Unwinds the others once one has raised."""


def take_turns(count: int, work: Callable[[int, Callable[[], None]], None]) -> None:
    """Run `work(n, pause)` for each `n` below `count`. `pause()` gives every other a turn. The first error ends all."""
    batons = [threading.Semaphore(n == 0) for n in range(count)]
    unfinished, errors = list(range(count)), list[BaseException]()

    def pass_on(n: int) -> None:
        if unfinished:
            batons[next((other for other in unfinished if other > n), unfinished[0])].release()

    def await_turn(n: int) -> None:
        batons[n].acquire()
        if errors:
            raise _Abandoned

    def run(n: int) -> None:
        def pause() -> None:
            pass_on(n)
            await_turn(n)

        try:
            await_turn(n)
            work(n, pause)
        except BaseException as error:
            errors.append(error)
        unfinished.remove(n)
        pass_on(n)

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(run, n), daemon=True) for n in range(count)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
