"""Sending all that the libraries print, from Python or C++, to a file."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator

from paxml_exps import storage
from paxml_exps.storage.mirror import Mirror


class LogCapture:
    """The log is kept in a temporary file until there is a job folder for it."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.path = path
        self._descriptor, self._temporary = descriptor, path
        self.keep_temporary = False
        self._mirror: Mirror | None = None

    def _redirect(self, descriptor: int) -> None:
        for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            with contextlib.suppress(OSError):  # the log's disk is full
                stream.flush()
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)

    def move_to(self, path: str) -> None:
        """Appends the log so far to `path`, and goes on there. A bucket gets it bit by bit."""
        from paxml_exps.formats.job_folder import LOG_FILE  # slow to import, for a mere look

        file = storage.at(path)
        self._mirror = Mirror(file.parent, continued=[file.name], is_thrifty=file.name != LOG_FILE)
        with (
            open(self._temporary, "rb") as early,
            (self._mirror.path / file.name).open("ab") as log,
        ):
            shutil.copyfileobj(early, log)
            log.flush()
            self._redirect(log.fileno())
        self._mirror.hurry()
        self.path = path

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
        os.close(self._descriptor)
        if not (self.keep_temporary and self.path == self._temporary):
            os.unlink(self._temporary)


@contextlib.contextmanager
def capture_log() -> Iterator[LogCapture]:
    """Within this, only a descriptor that was copied before it reaches the terminal."""
    descriptor, path = tempfile.mkstemp(prefix="paxml-exps-", suffix=".log")
    with open(os.dup(1), "w") as stdout, open(os.dup(2), "w") as stderr:
        capture = LogCapture(descriptor, path)
        capture._redirect(descriptor)
        try:
            with (  # a notebook's streams are not these descriptors
                contextlib.redirect_stdout(sys.__stdout__),
                contextlib.redirect_stderr(sys.__stderr__),
            ):
                yield capture
        finally:
            capture._redirect(stderr.fileno())
            os.dup2(stdout.fileno(), 1)
            capture.close()
