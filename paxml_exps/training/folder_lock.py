"""Keeping a second run out of a job folder."""

import contextlib
import fcntl
import os
import threading
import time
import uuid

from etils import epath

from paxml_exps.errors import InputError

LEASE_FILE = "run.lease"
LEASE_SECONDS = 15.0


def _in_use(folder: epath.Path) -> InputError:
    return InputError(f"Another run is using {folder}. Stop it first, or use another job folder.")


class FolderLock:
    """A lock that a killed run does not leave behind.

    It is the kernel's lock on the folder itself. A bucket and some network file systems have none.
    There the holder keeps rewriting a file, and a newcomer watches whether it still changes.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._renewer: threading.Thread | None = None
        self._released = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        if "://" in str(folder) or not self._lock():
            self._take_lease()

    def _lock(self) -> bool:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as problem:
            os.close(descriptor)
            if isinstance(problem, BlockingIOError):
                raise _in_use(self._folder) from None
            return False
        self._descriptor = descriptor
        return True

    def _lease(self) -> str | None:
        path = self._folder / LEASE_FILE
        return path.read_text() if path.exists() else None

    def _write_lease(self) -> str:
        (self._folder / LEASE_FILE).write_text(token := uuid.uuid4().hex)
        return token

    def _take_lease(self) -> None:
        if (found := self._lease()) is not None:
            for _ in range(12):
                time.sleep(LEASE_SECONDS / 4)
                if (now := self._lease()) is None:
                    break
                if now != found:
                    raise _in_use(self._folder)
        mine = self._write_lease()
        time.sleep(LEASE_SECONDS / 5)  # of two that start together, the later writer stays
        if self._lease() != mine:
            raise _in_use(self._folder)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS):
            with contextlib.suppress(Exception):  # the next write may get through
                self._write_lease()

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._renewer:
            self._released.set()
            self._renewer.join()
            with contextlib.suppress(Exception):  # a lease that stays only delays the next run
                (self._folder / LEASE_FILE).unlink()
        self._descriptor = self._renewer = None
