"""Filling batches from a bucket before they are asked for, with a request a row."""

import concurrent.futures
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from paxml_exps import storage

Read = Callable[[], None]
Plan = tuple[np.ndarray, Sequence[Read]]  # a batch's ids, and what fills them

_THREADS = 96  # at 30 ms a request, enough for 3,000 rows a second
_ROWS_AHEAD = 512
_SECONDS_TO_STOP = 1
_Waiting = queue.SimpleQueue[tuple[Future[None], Read]]


def _serve(waiting: _Waiting) -> None:
    while True:
        future, read = waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(read())
            except Exception as problem:
                future.set_exception(problem)


@functools.cache
def _waiting() -> _Waiting:
    """Starts daemon threads, since an executor's would delay the exit while a bucket is down."""
    waiting = _Waiting()
    for _ in range(_THREADS):
        threading.Thread(target=_serve, args=(waiting,), name="ReadAhead", daemon=True).start()
    return waiting


class ReadAhead:
    """It reads further ahead with each batch that is taken in order, so a seek wastes little."""

    def __init__(self, plan: Callable[[int], Plan], batch_size: int) -> None:
        self._plan, self._most = plan, max(_ROWS_AHEAD // batch_size, 2)
        self._begun: dict[int, tuple[np.ndarray, list[Future[None]]]] = {}
        self._ahead = 0

    def _begin(self, number: int) -> None:
        ids, reads = self._plan(number)
        self._begun[number] = ids, (futures := [Future[None]() for _ in reads])
        for job in zip(futures, reads, strict=True):
            _waiting().put(job)

    def _take(self, number: int) -> np.ndarray:
        self._ahead = min(2 * self._ahead + 1, self._most)
        for later in range(number + len(self._begun), number + self._ahead + 1):
            self._begin(later)
        ids, futures = self._begun[number]
        for future in futures:
            future.result()
        del self._begun[number]
        return ids

    def stop(self) -> None:
        """Drops what was begun, and briefly waits for the reads that are under way."""
        futures = [future for _, begun in self._begun.values() for future in begun]
        self._begun, self._ahead = {}, 0
        concurrent.futures.wait(
            [future for future in futures if not future.cancel()], _SECONDS_TO_STOP
        )

    def batch(self, number: int) -> np.ndarray:
        if number == next(iter(self._begun), None):
            with contextlib.suppress(storage.UnavailableError):  # that may have passed long ago
                return self._take(number)
        self.stop()
        return self._take(number)
