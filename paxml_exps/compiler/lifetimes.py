"""The peak of a device's memory, from how long each buffer of a partitioned program lives.

The compiler starts from a thrifty order of the tasks, and then spends memory to overlap them. So
this takes the mean over three orders, none of which counts for much more than the thriftiest.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterable

from paxml_exps.compiler.dataflow import CARRY, Graph, Scope, Value
from paxml_exps.compiler.fusion import UPDATES, Task, stored_bytes, tasks_of
from paxml_exps.planning.memory import SQUEEZE_TO

_IN_PLACE = UPDATES | {CARRY, "all-reduce"}
_MOST_WASTE = 1.25  # benchmarks/planning/partitioned.py lists the cases that set it


@dataclasses.dataclass(frozen=True)
class Memory:
    total: int  # with the program's arguments and results
    temporaries: int
    largest: list[Value]  # of the temporaries at the peak, largest first


@dataclasses.dataclass(frozen=True)
class Peak:
    bytes: int = 0
    buffers: tuple[Value, ...] = ()  # that are alive then


class _Schedule:
    """Orders the tasks of one scope.

    Its parameters and the results in `placed` need no new room.
    """

    def __init__(self, scope: Scope, placed: Iterable[Value], is_squeezed: bool) -> None:
        self._tasks = tasks_of(scope, is_squeezed=is_squeezed)
        self._waste = 1 if is_squeezed else _MOST_WASTE
        self._kept = {result.base for result in scope.results}
        self._size = {
            value: stored_bytes(value) * (value.kind != "parameter")
            for task in self._tasks
            for value in task.writes
        }
        self._readers = collections.defaultdict[Value, list[Task]](list)
        for task in self._tasks:
            for value in task.reads:
                self._readers[value].append(task)
        self._maker = {value: task for task in self._tasks for value in task.writes}
        for value in placed:
            self._place(value.base)
        self._inside = {
            task: max(
                (_Schedule(each, each.results, is_squeezed).peak() for each in task.value.scopes),
                key=lambda peak: peak.bytes,
            )
            for task in self._tasks
            if task.value.scopes
        }

    def _place(self, value: Value) -> None:
        """What is changed in place to become a result is in the result's room too."""
        self._size[value] = 0
        while value.kind in _IN_PLACE and value.inputs:
            value = value.inputs[0].base
            if len(self._readers.get(value, ())) != 1 or value not in self._size:
                return
            self._size[value] = 0

    def _freeing_first(self) -> list[Task]:
        """Always the task that frees the most, and among equals the one that became ready last."""
        unread = {value: len(readers) for value, readers in self._readers.items()}
        waits = {task: len(task.reads) for task in self._tasks}
        ready, order, done = list[tuple[int, int, int]](), list[Task](), set[Task]()
        number = {task: at for at, task in enumerate(self._tasks)}

        def offer(task: Task) -> None:
            freed = (v for v in task.reads if unread[v] == 1 and v not in self._kept)
            growth = sum(map(self._size.__getitem__, task.writes))
            growth -= sum(map(self._size.__getitem__, freed))
            heapq.heappush(ready, (growth, -len(order), number[task]))

        for task in self._tasks:
            if not task.reads:
                offer(task)
        while ready:
            if (task := self._tasks[heapq.heappop(ready)[2]]) in done:
                continue
            order.append(task)
            done.add(task)
            for value in task.reads:
                unread[value] -= 1
                if unread[value] == 1:
                    last = next(each for each in self._readers[value] if each not in done)
                    if not waits[last]:
                        offer(last)
            for reader in (each for value in task.writes for each in self._readers[value]):
                waits[reader] -= 1
                if not waits[reader]:
                    offer(reader)
        return order

    def _depth_first(self) -> list[Task]:
        """Orders the tasks from the results back, first along the input with the most work behind
        it.
        """
        depth = dict[Task, int]()
        for task in self._tasks:
            depth[task] = 1 + max((depth[self._maker[value]] for value in task.reads), default=0)
        order, seen = list[Task](), set[Task]()
        pending = [(task, False) for task in sorted(self._tasks, key=depth.__getitem__)]
        while pending:
            task, is_ready = pending.pop()
            if is_ready:
                order.append(task)
            elif task not in seen:
                seen.add(task)
                inputs = sorted(map(self._maker.__getitem__, task.reads), key=depth.__getitem__)
                pending += [(task, True), *((each, False) for each in inputs)]
        return order

    def _peak_of(self, order: list[Task]) -> Peak:
        unread = {value: len(readers) for value, readers in self._readers.items()}
        alive, total, peak = dict[Value, int](), 0, Peak()
        for task in order:
            for value in task.reads:
                unread[value] -= 1
            ending = [v for v in (*task.reads, *task.writes) if not unread.get(v)]
            ending = [v for v in ending if v not in self._kept]
            if task.value.kind in _IN_PLACE and (old := task.value.inputs[0].base) in ending:
                total -= alive.pop(old, 0)
            for value in task.writes:
                alive[value] = self._size[value]
                total += self._size[value]
            inside = self._inside.get(task) or _rearranging(task.value)
            if total + inside.bytes > peak.bytes:
                buffers = (value for value, size in alive.items() if size)
                peak = Peak(total + inside.bytes, (*buffers, *inside.buffers))
            total -= sum(alive.pop(value, 0) for value in ending)
        return peak

    def peak(self) -> Peak:
        orders = self._freeing_first(), self._depth_first(), self._tasks
        peaks = sorted(map(self._peak_of, orders), key=lambda peak: peak.bytes)
        sizes = [min(peak.bytes, self._waste * peaks[0].bytes) for peak in peaks]
        return Peak(round(sum(sizes) / len(sizes)), peaks[0].buffers)


def _rearranging(value: Value) -> Peak:
    """A gather along an inner dimension arrives with that dimension first, and is then copied."""
    if value.kind != "all-gather":
        return Peak()
    outer = value.sizes[: value.instruction.numbers("dimensions")[0]]
    return Peak(stored_bytes(value) * (math.prod(outer) > 1))


def _memory(graph: Graph, is_squeezed: bool) -> Memory:
    main = graph.main
    donated = [main.results[number] for number in graph.donated]
    peak = _Schedule(main, donated, is_squeezed).peak()
    arguments = {value for value in main.values if value.kind == "parameter"}
    results = {value.base for value in main.results} - {value.base for value in donated} - arguments
    temporaries = max(0, peak.bytes - sum(map(stored_bytes, results)))
    largest = sorted((v for v in peak.buffers if v not in results), key=stored_bytes, reverse=True)
    total = sum(map(stored_bytes, arguments | results)) + temporaries
    return Memory(total, temporaries, largest)


def memory(graph: Graph, capacity: float = math.inf) -> Memory:
    """The compiler recomputes more than it was asked to if that makes a program fit."""
    usual = _memory(graph, is_squeezed=False)
    if usual.total <= capacity or (least := _memory(graph, is_squeezed=True)).total > capacity:
        return usual
    total = max(least.total, round(SQUEEZE_TO * capacity))
    return Memory(total, least.temporaries + total - least.total, least.largest)
