"""Compiled programs in the job folder, which all hosts see and which outlives their machines.

JAX's own cache cannot be pointed there. It writes in place, asks the bucket in the middle of a
compilation, and lets each host find out alone whether it must compile. GPUs tune their kernels
together, so they hang unless all compile or none does.
"""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import Protocol

from paxml_exps import storage
from paxml_exps.digests import digest_of
from paxml_exps.training import hosts

_log = logging.getLogger(__name__)

FOLDER = "compiled"
MAX_BYTES = 1 << 30  # of the newest entries, which every host reads into memory
SECONDS_TO_READ = 60
_SECONDS_TO_FINISH = 5
_PATIENCE = 0.2
_OURS = re.compile(r"\d{10}\.\w+\..+|\.\w+\.partial")
_DIGEST_BYTES = hashlib.sha256().digest_size


def _sealed(program: bytes) -> bytes:
    return hashlib.sha256(program).digest() + program


def _in_background(work: Callable[[], object], otherwise: str) -> threading.Thread:
    def attempt() -> None:
        try:
            with storage.patience(_PATIENCE):
                work()
        except storage.StorageError as problem:
            _log.info("%s: %s", otherwise, problem)

    thread = threading.Thread(target=attempt, name="SharedPrograms", daemon=True)
    thread.start()
    return thread


class ProgramCache(Protocol):
    """JAX keeps its compiled programs in an object with these methods."""

    def get(self, key: str, /) -> bytes | None: ...

    def put(self, key: str, program: bytes, /) -> None: ...


class SharedPrograms:
    """This is a `ProgramCache` in the job folder. Every host must make it at the same point.

    An entry is named TIME.PROCESSOR.KEY, and is written once. JAX calls `put` on host 0 alone.
    `machine` is the cache of a run's only host.
    """

    def __init__(
        self, job_dir: storage.Address, processor: str, machine: ProgramCache | None = None
    ) -> None:
        self._path = storage.at(job_dir) / FOLDER  # JAX logs it by this name
        self._processor, self._machine = processor, machine
        self._held: dict[str, bytes] = {}
        self._stored = set[str]()
        self._uploads: list[threading.Thread] = []

    def read(self) -> None:
        found: dict[str, bytes] = {}
        reader = _in_background(lambda: self._read_into(found), "Compiled programs were not read")
        reader.join(SECONDS_TO_READ)
        self._held = dict(found)
        self._stored = set(self._held)

    def _read_into(self, found: dict[str, bytes]) -> None:
        room, is_first = MAX_BYTES, hosts.is_first()
        for name, size in sorted(self._path.children().items(), reverse=True):
            if size is None or not _OURS.fullmatch(name):
                continue
            entry, (_, is_for_us, key) = self._path / name, name.partition(f".{self._processor}.")
            room -= size
            is_spent = room < 0 or name.endswith(".partial") or key in found
            if is_for_us and not is_spent:
                content = entry.read_if_present() or b""
                if content == _sealed(program := content[_DIGEST_BYTES:]):
                    found[key] = program
                is_spent = key not in found
            if is_spent and is_first:
                entry.delete()

    def agree(self) -> None:
        """Drops all programs, unless each host holds the same ones."""
        mine = digest_of(sorted(self._held))
        if others := hosts.those_where(hosts.from_first(lambda: mine) != mine):
            _log.info("Host %d read other compiled programs than host 0. All compile.", others[0])
            self._held.clear()

    def get(self, key: str) -> bytes | None:
        if program := self._held.pop(key, None):
            return program
        if program := self._machine.get(key) if self._machine else None:
            self._store(key, program)
        return program

    def put(self, key: str, program: bytes) -> None:
        self._store(key, program)
        if self._machine:
            self._machine.put(key, program)

    def _store(self, key: str, program: bytes) -> None:
        if key in self._stored or len(program) > MAX_BYTES:
            return
        self._stored.add(key)
        entry = self._path / f"{time.time():.0f}.{self._processor}.{key}"
        self._uploads.append(
            _in_background(lambda: entry.write(_sealed(program)), "A compiled program is not kept")
        )

    def finish(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for upload in self._uploads:
            upload.join(max(deadline - time.monotonic(), 0))
