"""Keeping a second writer out of a folder."""

import contextlib
import os
import threading
import time
import uuid
from pathlib import Path

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.storage import disk, mounts
from paxml_exps.storage.location import ABSENT

LEASE_FILE = "run.lease"
LEASE_SECONDS = 15.0
_MISSED_RENEWALS = 3  # after which the holder counts as dead


def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return uuid.uuid4().hex


def _process_table() -> str:
    """Returns a name that two processes share only if a process id means the same to both."""
    try:
        return f"{_boot()}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return uuid.uuid4().hex


def is_leased(folder: storage.Address) -> bool:
    """Says whether a holder has renewed its lease so lately that it counts as alive."""
    found = (storage.at(folder) / LEASE_FILE).stat()
    return found is not None and found.age < _MISSED_RENEWALS * LEASE_SECONDS


class FolderLock:
    """Locks a folder in a way that a killed process does not leave behind.

    On a disk of one machine, it is the kernel's lock on the folder itself. A bucket has no such
    lock, and on NFS, FUSE and others it keeps out only the processes of the same machine. There the
    holder also keeps rewriting a file, its lease, and a newcomer watches whether it still changes.

    `refusal` is what the newcomer is told. Without one, the folder is a run's job folder.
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
        path = str(self._folder)
        if refusal is None:
            mounts.refuse_gcsfuse(path)
        try:
            if self._folder.is_remote or not self._lock(path) or mounts.may_be_shared(path):
                self._take_lease()
        except BaseException:
            self.release()
            raise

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

    def _refresh(self) -> None:
        """NFS answers from a cache for up to a minute, but asks its server about what is opened."""
        for path in () if self._folder.is_remote else (self._folder, self._lease):
            with contextlib.suppress(OSError):
                os.close(os.open(str(path), os.O_RDONLY))

    def _look(self) -> storage.Stat | None:
        self._refresh()
        return self._lease.stat()

    def _has_own_lease(self) -> bool:
        self._refresh()
        return self._lease.read_if_present() == self._token

    def _place(self) -> str:
        """Returns a name that two processes share only if each can tell at once that the other
        died.
        """
        if self._descriptor is None:
            return _process_table()
        return f"{_boot()}-device-{os.fstat(self._descriptor).st_dev}"

    def _died_on_this_machine(self, lease: bytes) -> bool:
        """A living holder would have kept the kernel's lock from us, if there is one."""
        place, _, process = lease.decode(errors="replace").rpartition(" ")[0].partition(" ")
        is_gone = self._descriptor is not None or not os.path.exists(f"/proc/{process}")
        return place == self._place() and is_gone

    def _version_once_free(self) -> str:
        found = self._look()
        if found is None:
            return ABSENT
        if self._died_on_this_machine(self._lease.read_if_present() or b""):
            return found.version
        deadline = time.monotonic() + _MISSED_RENEWALS * LEASE_SECONDS - found.age
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 10)
            if (now := self._look()) is None:
                return ABSENT
            if now.version != found.version:
                raise InputError(self._refusal)
        return found.version

    def _create_on_disk(self) -> str:
        """The server of a shared file system lets only one of those who try this succeed."""
        try:
            os.close(os.open(str(self._lease), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            raise InputError(self._refusal) from None
        except OSError as problem:
            raise disk.typed(problem, "write", self._folder) from None
        try:
            return self._lease.write(self._token)
        except storage.StorageError:
            self._lease.delete()
            raise

    def _replace_on_disk(self, version: str) -> str:
        """Of two that replace a dead holder together, the later writer stays."""
        written = self._lease.write(self._token, if_version=version)
        time.sleep(LEASE_SECONDS / 5)
        if not self._has_own_lease():
            raise InputError(self._refusal)
        return written

    def _take_lease(self) -> None:
        self._token = f"{self._place()} {os.getpid()} {uuid.uuid4().hex}".encode()
        version = self._version_once_free()
        try:
            if self._folder.is_remote:
                self._version = self._lease.write(self._token, if_version=version)
            elif version == ABSENT:
                self._version = self._create_on_disk()
            else:
                self._version = self._replace_on_disk(version)
        except storage.ConflictError:
            raise InputError(self._refusal) from None
        self._renewed_at = time.monotonic()
        self._renewer = threading.Thread(target=self._keep_renewing, name="Lease", daemon=True)
        self._renewer.start()

    def _renew(self) -> None:
        with self._turn:
            began = time.monotonic()
            found = self._look()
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
        """Raises if the lock is already known to be lost. It makes no request."""
        if self._is_lost:
            raise storage.ConflictError(
                f"Another process took over {self._folder} while this one could not reach it. "
                "This one stops, and leaves the folder to it."
            )

    def release(self) -> None:
        if self._renewer:
            self._released.set()
            self._renewer.join()
            # A lease that stays only delays the next holder.
            with contextlib.suppress(storage.StorageError), storage.patience(0.1):
                if self._has_own_lease():
                    self._lease.delete()
        if self._descriptor is not None:  # last, since without it a lease counts as a dead one
            os.close(self._descriptor)
        self._descriptor = self._renewer = None
