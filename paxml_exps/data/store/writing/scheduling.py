"""Cutting a corpus into tasks, and taking their parts in order, whichever is ready first."""

import collections
import concurrent.futures
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence

from paxml_exps.data.readers import discovery, documents
from paxml_exps.data.readers.selection import Source
from paxml_exps.data.store.writing import pools, tokenizing
from paxml_exps.data.store.writing.tokenizing import Task, TokenizingJob
from paxml_exps.digests import digest_of
from paxml_exps.errors import ExpsError

_log = logging.getLogger(__name__)

_WORKERS_A_READER = 8  # that the driver can surely feed from one file
_FILES_A_TASK = 256
_MOST_LOSSES = 4  # of one task


@dataclasses.dataclass(frozen=True)
class SourceFile:
    source: Source
    size: int
    digest: str  # of all that decides its ids


@dataclasses.dataclass
class ScheduledTask:
    """Holds a task, its outcome, and the place in the corpus at which it ends."""

    task: Task
    file: int  # the last that it reaches
    documents: int | None  # taken from that file so far. None: all
    bytes_read: int
    empty_texts: int = 0  # that the driver has passed
    is_done: bool = False
    part: bytes | None = None  # if it is not in the store's folder
    problem: Exception | None = None
    losses: int = 0


def _kind(file: SourceFile) -> tuple[object, ...]:
    return file.source.split, file.source.holds_ids, file.source.is_token_file


def _end_of_group(files: Sequence[SourceFile], first: int, most_bytes: int) -> int:
    """Small files share a task."""
    end, size = first + 1, files[first].size
    for file in files[end : first + _FILES_A_TASK]:
        if (size := size + file.size) > most_bytes or _kind(file) != _kind(files[first]):
            break
        end += 1
    return end


def _in_batches(
    job: TokenizingJob, file: SourceFile, number: int, taken: int, before: int
) -> Iterator[ScheduledTask]:
    tally = documents.Tally()
    rest = itertools.islice(job.read(file.source, tally), taken, None)
    for texts in tokenizing.batches(rest, job.batch_bytes):
        task = Task(digest_of((file.digest, taken, len(texts))), texts=texts)
        yield ScheduledTask(task, number, taken := taken + len(texts), before + tally.bytes)
    yield ScheduledTask(Task(""), number, None, before + file.size, tally.empty_texts)


def steps(
    job: TokenizingJob,
    files: Sequence[SourceFile],
    first: int,
    taken: int,
    workers: int,
    present: set[str],
) -> Iterator[ScheduledTask]:
    """Plans the tasks that begin `taken` documents into the file number `first`.

    `present` names the parts that are already in the store's folder.

    Workers read whole files. The driver reads one that would keep a worker busy after the others
    have run out of work, and shares out its texts.
    """
    before = [0, *itertools.accumulate(file.size for file in files)]
    while first < len(files):
        end, file = _end_of_group(files, first, job.batch_bytes), files[first]
        group = files[first:end]
        task = Task(digest_of(tuple(one.digest for one in group)), [one.source for one in group])
        is_late = file.size * min(workers, _WORKERS_A_READER) > before[-1] - before[first]
        is_shared = file.size > job.batch_bytes and (is_late or workers == 1)
        if taken or (is_shared and task.name not in present):
            yield from _in_batches(job, file, first, taken, before[first])
            first, taken = first + 1, 0
        else:
            yield ScheduledTask(task, end - 1, None, before[first := end])


class _Running:
    def __init__(self, job: TokenizingJob, pool: pools.Pool) -> None:
        self._job, self._pool = job, pool
        self.steps: dict[concurrent.futures.Future, ScheduledTask] = {}
        self.has_failed = False

    def start(self, step: ScheduledTask) -> None:
        self.steps[self._pool.submit(self._job, step.task)] = step

    def _lost(self, step: ScheduledTask) -> None:
        what = discovery.listed([source.path for source in step.task.sources]) or "some texts"
        step.losses += 1
        if step.losses == _MOST_LOSSES:
            raise ExpsError(
                f"Workers died {_MOST_LOSSES} times on {what}. If they ran out of memory, run the "
                "same command with fewer --workers: it goes on from here."
            )
        _log.warning("A worker was lost. Tokenizing %s again.", what)
        self.start(step)

    def collect(self, *, waits: bool) -> None:
        ended = concurrent.futures.wait(self.steps, None if waits else 0, "FIRST_COMPLETED").done
        for future in ended:
            step = self.steps.pop(future)
            try:
                try:
                    step.part = self._pool.result(future)
                except pools.LostError:
                    self._lost(step)
                    continue
            except ExpsError as problem:
                step.problem, self.has_failed = problem, True
            step.task, step.is_done = Task(step.task.name), True  # which frees its texts


def in_order(
    job: TokenizingJob, planned: Iterator[ScheduledTask], pool: pools.Pool, present: set[str]
) -> Iterator[ScheduledTask]:
    """Yields the tasks in their planned order, each once it is done.

    A failure is raised in its turn, so the work before it counts.
    """
    running, waiting = _Running(job, pool), collections.deque[ScheduledTask]()
    while True:
        while len(running.steps) < pool.slots and not running.has_failed:
            if waiting and waiting[0].is_done and len(waiting) >= 2 * pool.slots:
                break  # the workers are ahead of the driver
            try:
                step = next(planned)
            except StopIteration:
                break
            except ExpsError as problem:
                step = ScheduledTask(Task(""), 0, 0, 0, problem=problem)
                running.has_failed = True
            waiting.append(step)
            if not step.task.name or step.task.name in present:
                step.task, step.is_done = Task(step.task.name), True
            else:
                # Behind a long task, parts would pile up in memory, and die with the driver.
                step.task = dataclasses.replace(step.task, is_kept=len(waiting) > 2 * pool.slots)
                running.start(step)
        if not waiting:
            return
        running.collect(waits=not waiting[0].is_done)
        if waiting[0].is_done:
            if (step := waiting.popleft()).problem:
                raise step.problem
            yield step
