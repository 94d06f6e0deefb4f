"""A pool of threads.

ThreadPoolExecutor takes no work once the main thread has ended, and a program's other threads may
go on converting or generating after that.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from .errors import Error

P = ParamSpec("P")
T = TypeVar("T")
Task = tuple[Future[Any], Callable[[], Any]]


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def _serve(tasks: SimpleQueue[Task | None]) -> None:
    while task := tasks.get():
        _run(*task)
        del task  # or an idle thread would keep the pool's owner alive


def _dismiss(tasks: SimpleQueue[Task | None], threads: list[threading.Thread]) -> None:
    for _ in threads:
        tasks.put(None)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()


class Workers(Executor):
    """Its threads end with it, or else as the process exits.

    Tasks that were submitted are finished first.
    """

    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        threads: list[threading.Thread] = []
        self._finish = weakref.finalize(self, _dismiss, self._tasks, threads)
        for _ in range(count):
            thread = threading.Thread(
                target=_serve, args=[self._tasks], name="ggmlkit", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:
                self._finish()
                raise Error(
                    f"the system lets this process start only {len(threads)} more threads. "
                    "Ask for fewer with --threads."
                ) from None
            threads.append(thread)

    def submit(
        self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, lambda: function(*arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._finish()
