"""Running a coroutine to its end from plain code: in a script, a thread or a notebook."""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C or SIGTERM cancels the coroutine, lets it clean up, and then raises `KeyboardInterrupt`.

    It runs on a loop in its own thread, so the caller's may be running, and a signal never lands in the
    middle of a write. A second signal stops the wait.
    """
    started: Future[asyncio.Task[Any]] = Future()
    finished: Future[T] = Future()

    async def main() -> T:
        task = asyncio.ensure_future(coroutine)
        started.set_result(task)
        return await task

    def work() -> None:
        try:
            finished.set_result(asyncio.run(main()))
        except BaseException as error:
            finished.set_exception(error)

    on_main_thread = threading.current_thread() is threading.main_thread()
    takes_sigterm = on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if takes_sigterm:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        threading.Thread(target=work, name="clawloop", daemon=True).start()
        _wait(finished)
    except KeyboardInterrupt:
        if not (task := started.result()).done():
            task.get_loop().call_soon_threadsafe(task.cancel)
        _wait(finished)
        raise
    finally:
        if takes_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return finished.result()


def _wait(future: Future[Any]) -> None:
    while not future.done():
        wait([future], timeout=0.2)  # a signal that another thread receives does not end a plain wait
