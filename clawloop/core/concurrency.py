"""Calling users' sync or async functions, and awaiting groups of coroutines."""

import asyncio
import contextvars
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run a function in a new daemon thread.

    Like `asyncio.to_thread`, but with no pool to cap concurrency or to wait for after Ctrl-C.
    """
    future: Future[T] = Future()

    def work() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function(*args))
        except (StopIteration, SystemExit) as error:  # either would wedge or end the event loop
            future.set_exception(RuntimeError(f"{function!r} raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function: an async one on this loop, a plain one in a thread."""
    try:
        result = (
            function(*args) if inspect.iscoroutinefunction(function) else await in_thread(function, *args)
        )
        return await result if inspect.isawaitable(result) else result
    except (asyncio.CancelledError, SystemExit) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"{function!r} raised {error!r}") from error  # we did not cancel it


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all and return their results. On an error, waits for the rest first: their calls are paid for."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    values = []
    for result in results:
        if isinstance(result, BaseException):
            raise result
        values.append(result)
    return values


async def both(first: Awaitable[T], second: Awaitable[U]) -> tuple[T, U]:
    """Await two results of different types, as `gather` does."""
    results: list[Any] = await gather([first, second])
    return results[0], results[1]


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end.

    Ctrl-C or SIGTERM cancels the coroutine, lets it clean up, and then raises `KeyboardInterrupt`.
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
