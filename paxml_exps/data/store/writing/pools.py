"""Where the tasks of `data prepare` run: in a thread, in processes, or on a Ray cluster."""

import abc
import concurrent.futures
import logging
import logging.handlers
import multiprocessing
import multiprocessing.connection
import os
import queue
import re
import signal
import socket
import threading
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING

from paxml_exps.data.store.writing import tokenizing
from paxml_exps.data.store.writing.tokenizing import Task, TokenizingJob
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.workers import without_main_module

if TYPE_CHECKING:
    from ray import ObjectRef

_log = logging.getLogger(__name__)

_SECONDS_TO_REACH = 5
_MOST_PROCESSES = 1024


class LostError(Exception):
    """The worker died, and its task may be given to another."""


def _elsewhere(job: TokenizingJob, task: Task) -> tuple[bytes | ExpsError | None, list[str]]:
    """Does a task in a worker, and also returns its warnings, which only the driver can show."""
    logger, said = logging.getLogger("paxml_exps"), queue.SimpleQueue[logging.LogRecord]()
    logger.handlers, logger.propagate = [logging.handlers.QueueHandler(said)], False
    answer: bytes | ExpsError | None
    try:
        answer = tokenizing.work(job, task)
    except ExpsError as problem:
        answer = problem
    return answer, [said.get().getMessage() for _ in range(said.qsize())]


def _opened(answer: bytes | ExpsError | None, warnings: list[str]) -> bytes | None:
    for warning in warnings:
        _log.warning("%s", warning)
    if isinstance(answer, ExpsError):
        raise answer
    return answer


class Pool(abc.ABC):
    workers: int
    slots: int  # tasks that may be under way, or queued so that no worker waits

    @abc.abstractmethod
    def submit(self, job: TokenizingJob, task: Task) -> Future: ...

    @abc.abstractmethod
    def result(self, future: Future) -> bytes | None:
        """Returns or raises what `tokenizing.work` did. Raises LostError if the worker died."""

    @abc.abstractmethod
    def close(self) -> None:
        """Drops what is under way."""


class InThread(Pool):
    workers, slots = 1, 2

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def submit(self, job: TokenizingJob, task: Task) -> Future:
        return self._thread.submit(tokenizing.work, job, task)

    def result(self, future: Future) -> bytes | None:
        return future.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _end_with(lifeline: multiprocessing.connection.Connection) -> None:
    """A worker lives until the driver closes the other end, or dies."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Processes(Pool):
    def __init__(self, workers: int) -> None:
        if workers > _MOST_PROCESSES:
            raise InputError(
                f"--workers may be up to {_MOST_PROCESSES} on one machine, without --ray."
            )
        self.workers, self.slots = workers, 2 * workers
        self._lifeline, self._held = multiprocessing.Pipe(duplex=False)
        self._pool = self._new()

    def _new(self) -> concurrent.futures.ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        return concurrent.futures.ProcessPoolExecutor(
            self.workers, context, _end_with, (self._lifeline,)
        )

    def submit(self, job: TokenizingJob, task: Task) -> Future:
        with without_main_module():
            try:
                return self._pool.submit(_elsewhere, job, task)
            except BrokenProcessPool:
                self._pool.shutdown()
                self._pool = self._new()
                return self._pool.submit(_elsewhere, job, task)

    def result(self, future: Future) -> bytes | None:
        try:
            return _opened(*future.result())
        except BrokenProcessPool:
            raise LostError from None

    def close(self) -> None:
        self._held.close()
        self._pool.shutdown()
        self._lifeline.close()


def _require_answer(address: str) -> None:
    """Fails quickly if nothing listens at the address, where Ray would try for minutes."""
    if address == "auto":
        return
    parts = re.fullmatch(r"(?:ray://)?\[?([^/\s]+?)\]?:(\d{1,5})", address)
    if not parts or int(parts[2]) >> 16:
        raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((parts[1], int(parts[2])), _SECONDS_TO_REACH).close()
    except OSError as problem:
        raise InputError(
            f"No Ray cluster answers at {address} ({problem.strerror or problem}). Pass the "
            "address that `ray start --head` printed."
        ) from None


class OnRay(Pool):
    def __init__(self, address: str, workers: int | None) -> None:
        _require_answer(address)
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: pip install 'paxml_exps[ray]'") from None
        self._ray = ray
        self._is_ours = not ray.is_initialized()
        try:
            if self._is_ours:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as problem:  # the kinds depend on the way in, and on Ray's release
            raise InputError(f"Cannot join the Ray cluster at {address}: {problem}") from None
        self.workers = workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)
        self.slots = workers or 2 * self.workers
        self._remote = self._ray.remote(max_retries=0)(_elsewhere)
        self._under_way: dict[Future, ObjectRef] = {}

    def submit(self, job: TokenizingJob, task: Task) -> Future:
        reference = self._remote.options(num_cpus=job.threads).remote(job, task)
        self._under_way[future := reference.future()] = reference
        return future

    def result(self, future: Future) -> bytes | None:
        del self._under_way[future]
        try:
            return _opened(*future.result())
        except self._ray.exceptions.RayTaskError as problem:
            raise ExpsError(
                f"A Ray worker failed: {str(problem).strip().splitlines()[-1]}\n"
                "Each node needs this version of paxml_exps, with its packages."
            ) from None
        except self._ray.exceptions.RayError:
            raise LostError from None

    def close(self) -> None:
        for reference in self._under_way.values():
            self._ray.cancel(reference, force=True)
        if self._is_ours:
            self._ray.shutdown()
