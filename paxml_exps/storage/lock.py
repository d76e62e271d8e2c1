"""Keeping a second writer out of a folder."""

import contextlib
import os
import threading
import time
import uuid
from pathlib import Path

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.storage import disk
from paxml_exps.storage.location import ABSENT

LEASE_FILE = "run.lease"
LEASE_SECONDS = 15.0
_MISSED_RENEWALS = 3  # after which the holder counts as dead


def _process_table() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return uuid.uuid4().hex


def _died_on_this_machine(lease: bytes) -> bool:
    table, _, process = lease.decode(errors="replace").rpartition(" ")[0].partition(" ")
    return table == _process_table() and not os.path.exists(f"/proc/{process}")


def is_leased(folder: storage.Address) -> bool:
    """Whether a holder has renewed its lease so lately that it counts as alive."""
    found = (storage.at(folder) / LEASE_FILE).stat()
    return found is not None and found.age < _MISSED_RENEWALS * LEASE_SECONDS


class FolderLock:
    """A lock that a killed process does not leave behind.

    It is the kernel's lock on the folder itself. A bucket and some network file systems have none.
    There the holder keeps rewriting a file, and a newcomer watches whether it still changes.
    `refusal` is what the newcomer is told.
    """

    def __init__(self, folder: storage.Address, refusal: str | None = None) -> None:
        self._folder = storage.at(folder)
        self._refusal = refusal or (
            f"Another run is using {folder}. Stop it first, or use another job folder."
        )
        self._lease = self._folder / LEASE_FILE
        self._descriptor: int | None = None
        self._renewer: threading.Thread | None = None
        self._released, self._turn = threading.Event(), threading.Lock()
        self._is_lost = False
        if self._folder.is_remote or not self._lock(str(self._folder)):
            self._take_lease()

    def _lock(self, path: str) -> bool:
        import fcntl

        try:
            os.makedirs(path, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as problem:
            raise disk.typed(problem, "write", path) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as problem:
            os.close(descriptor)
            if isinstance(problem, BlockingIOError):
                raise InputError(self._refusal) from None
            return False
        self._descriptor = descriptor
        return True

    def _version_once_free(self) -> str:
        found = self._lease.stat()
        if found is None:
            return ABSENT
        if _died_on_this_machine(self._lease.read_if_present() or b""):
            return found.version
        deadline = time.monotonic() + _MISSED_RENEWALS * LEASE_SECONDS - found.age
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 10)
            if (now := self._lease.stat()) is None:
                return ABSENT
            if now.version != found.version:
                raise InputError(self._refusal)
        return found.version

    def _take_lease(self) -> None:
        self._token = f"{_process_table()} {os.getpid()} {uuid.uuid4().hex}".encode()
        try:
            self._version = self._lease.write(self._token, if_version=self._version_once_free())
        except storage.ConflictError:
            raise InputError(self._refusal) from None
        self._renewed_at = time.monotonic()
        if not self._folder.is_remote:
            time.sleep(LEASE_SECONDS / 5)  # of two that start together, the later writer stays
            if self._lease.read_if_present() != self._token:
                raise InputError(self._refusal)
        self._renewer = threading.Thread(target=self._keep_renewing, name="Lease", daemon=True)
        self._renewer.start()

    def _renew(self) -> None:
        with self._turn:
            began = time.monotonic()
            found = self._lease.stat()
            if found and found.version != self._version:  # an answer may have been lost
                self._is_lost |= self._lease.read_if_present() not in (self._token, None)
            if not self._is_lost:
                version = found.version if found else ABSENT
                self._version = self._lease.write(self._token, if_version=version)
                self._renewed_at = began

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS):
            with contextlib.suppress(storage.StorageError), storage.patience(0.1):
                self._renew()  # or else the next one may get through

    def require_held(self) -> None:
        """Call it before a change that counts. A holder that was cut off may have been replaced."""
        if self._renewer and time.monotonic() - self._renewed_at > 2 * LEASE_SECONDS:
            self._renew()
        self.require_not_lost()

    def require_not_lost(self) -> None:
        """As far as is known, without asking."""
        if self._is_lost:
            raise storage.ConflictError(
                f"Another process took over {self._folder} while this one could not reach it. "
                "This one stops, and leaves the folder to it."
            )

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._renewer:
            self._released.set()
            self._renewer.join()
            # A lease that stays only delays the next holder.
            with contextlib.suppress(storage.StorageError), storage.patience(0.1):
                if self._lease.read_if_present() == self._token:
                    self._lease.delete()
        self._descriptor = self._renewer = None
