"""A folder on this machine whose files reach a bucket in the background."""

import contextlib
import dataclasses
import fnmatch
import logging
import math
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from paxml_exps import storage
from paxml_exps.storage import retrying

if TYPE_CHECKING:
    from paxml_exps.storage.cloud.bucket import InBucket

_log = logging.getLogger(__name__)

SECONDS_BETWEEN_ROUNDS = 5.0
SPARES = ".appending"
_BLOCK = 32 << 20
_ROUNDS_BEFORE_A_WARNING = 3
_SECONDS_BETWEEN_COPIES = 60  # of a file that has to be sent whole
# A bucket keeps, and bills, each version of an object for a week. This bounds their sum.
_BYTES_A_SECOND_OF_DELAY = 1e6
_THRIFTY_DELAY = 300  # seconds
_THRIFTY_BYTES = 8e6
_PATIENCE_AT_THE_END = 0.25
_open_mirrors = weakref.WeakSet["Mirror"]()


@dataclasses.dataclass
class _Progress:
    """Records how much of a growing file has been sent."""

    before: int  # where this file's first byte is in the object; negative if that was set aside
    sent: int = 0
    rest_until: tuple[float, float] = (0, 0.0)  # a size or a time, whichever comes first


class Mirror:
    """Write to `path`. For a folder on a disk, that is the folder itself.

    A file that matches `continued` only grows, and is added to the object that is there. One that
    matches `growing` first replaces it. Of both, only the new bytes are sent. Any other file is
    sent whole when it changes, after those. A failure is tried again, and is never raised.

    `is_thrifty` is for what every host of a pod writes. Such a file is sent ever more seldom, down
    to every five minutes. Once its object has 8 MB, that becomes NAME.NUMBER and a new one begins.
    """

    def __init__(
        self,
        folder: storage.Address,
        *,
        continued: Sequence[str] = (),
        growing: Sequence[str] = (),
        before_sending: Callable[[], None] = lambda: None,
        is_thrifty: bool = False,
    ) -> None:
        self.folder = storage.at(folder)
        self._is_thrifty, self._began = is_thrifty, time.monotonic()
        self._continued, self._growing, self._before_sending = continued, growing, before_sending
        self._progress: dict[str, _Progress] = {}
        self._versions: dict[str, storage.Stat | None] = {}
        self._spares = set["InBucket"]()
        self._woken, self._closing = threading.Event(), threading.Event()
        self._sending = threading.Lock()
        self._problem: Exception | None = None
        self._thread: threading.Thread | None = None
        self.path = Path(str(self.folder))
        if self.folder.is_remote:
            self.path = Path(tempfile.mkdtemp(prefix="paxml-exps-"))
            self._thread = threading.Thread(target=self._serve, name="Mirror", daemon=True)
            self._thread.start()
            _open_mirrors.add(self)

    @contextlib.contextmanager
    def rewriting(self, name: str) -> Iterator[None]:
        """Within this, a growing file may be cut short. It then replaces the object once more."""
        with self._sending:
            self._progress.pop(name, None)
            yield

    def assume_sent(self, name: str, size: int) -> None:
        """Call it before a growing file appears whose first bytes are all that the object has."""
        self._progress[name] = _Progress(0, size)

    def sent(self, name: str) -> int:
        """Returns how much of a growing file is safe in the folder."""
        if not self.folder.is_remote:
            return found.size if (found := (self.folder / name).stat()) else 0
        return self._progress.get(name, _Progress(0)).sent

    def hurry(self) -> None:
        self._woken.set()

    def _replace(self, name: str, size: int) -> _Progress:
        with tempfile.TemporaryFile() as copy, (self.path / name).open("rb") as file:
            shutil.copyfileobj(file, copy)
            copy.truncate(size)
            copy.seek(0)
            (self.folder / name).write(copy)
        return _Progress(0, size)

    def _delay(self, stored: int) -> float:
        """Returns the seconds before an object of that size is added to again."""
        for_its_age = min((time.monotonic() - self._began) / 10, _THRIFTY_DELAY)
        return max(stored / _BYTES_A_SECOND_OF_DELAY, for_its_age * self._is_thrifty)

    def _set_aside(self, name: str) -> None:
        """A version is a number that grows with time, and stays the same for another try."""
        if found := (self.folder / name).stat():
            (self.folder / name).replace(self.folder / f"{name}.{found.version}")

    def _extend(self, name: str, size: int, is_continued: bool) -> None:
        target: InBucket = self.folder / name  # type: ignore[assignment]
        if name not in self._progress and is_continued:
            self._progress[name] = _Progress(found.size if (found := target.stat()) else 0)
        elif name not in self._progress:
            self._progress[name] = self._replace(name, size)
        progress = self._progress[name]
        enough, when = progress.rest_until
        if size < enough and time.monotonic() < when and not self._closing.is_set():
            return
        while progress.sent < size:
            if self._is_thrifty and progress.before + progress.sent > _THRIFTY_BYTES:
                self._set_aside(name)
                progress.before = -progress.sent
            block = storage.at(self.path / name).read(
                progress.sent, min(size - progress.sent, _BLOCK)
            )
            self._spares.add(spare := target.spare_in(self.folder / SPARES))  # type: ignore[arg-type]
            cost = target.append(block, progress.before + progress.sent, spare)
            progress.sent += len(block)
            delay = self._delay(progress.before + progress.sent)
            progress.rest_until = math.inf, time.monotonic() + delay
            if cost > len(block):  # it was written whole, which stays affordable if done seldom
                delay = max(delay, _SECONDS_BETWEEN_COPIES)
                progress.rest_until = progress.sent + cost, time.monotonic() + delay

    def _matches(self, name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    def _send(self, name: str, size: int) -> None:
        if self._matches(name, (*self._continued, *self._growing)):
            self._extend(name, size, self._matches(name, self._continued))
        elif (version := (file := storage.at(self.path / name)).stat()) != self._versions.get(name):
            (self.folder / name).write(file.read())
            self._versions[name] = version

    def _round(self) -> Exception | None:
        """Tries each file once. Returns a failure, and one that may pass if there is such."""
        sizes, problem = storage.at(self.path).walk(), None
        grows = (*self._continued, *self._growing)
        for name in sorted(sizes, key=lambda name: not self._matches(name, grows)):
            try:
                if not name.endswith(".partial"):
                    with storage.patience(0):
                        self._before_sending()
                        self._send(name, sizes[name])
            except (storage.StorageError, OSError) as failure:
                problem = problem if isinstance(problem, storage.UnavailableError) else failure
        return problem

    def _serve(self) -> None:
        failures = 0
        while not self._closing.is_set():
            self._woken.wait(SECONDS_BETWEEN_ROUNDS)
            self._woken.clear()
            if not self._closing.is_set():
                with self._sending:
                    problem = self._round()
                failures = failures + 1 if problem else 0
                if failures == _ROUNDS_BEFORE_A_WARNING:
                    _log.warning("Some files are not reaching %s for now. %s", self.folder, problem)
        self._problem = storage.UnavailableError.of(self.folder, "no answer")
        while isinstance(self._problem, storage.UnavailableError) and time.monotonic() < self._end:
            self._problem = self._round()
            time.sleep(0.5 if self._problem else 0)
        with contextlib.suppress(storage.StorageError), storage.patience(0):
            for spare in self._spares:
                spare.delete()

    def close(self) -> None:
        """Sends the rest. What cannot be sent stays on this machine, and a warning says where."""
        thread, self._thread = self._thread, None
        if thread is None:
            return
        seconds = max(_PATIENCE_AT_THE_END * retrying.seconds(), 3)
        self._end = time.monotonic() + seconds
        self._closing.set()
        self._woken.set()
        thread.join(4 * seconds)  # a large file may still be on its way
        if self._problem or thread.is_alive():
            said = self._problem or "It does not answer."
            _log.warning("Some files for %s stay in %s. %s", self.folder, self.path, said)
        else:
            shutil.rmtree(self.path, ignore_errors=True)


def close_all() -> None:
    """Closes every mirror. Call it before an exit that runs no other cleaning."""
    for mirror in list(_open_mirrors):
        mirror.close()
