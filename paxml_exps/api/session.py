"""Calling Pax in this process, with its log in a file and its failures in a few lines."""

import collections
import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator

from paxml_exps.catalog import source
from paxml_exps.errors import ExpsError, StoppedError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning.compiler_flags import libtpu_variables
from paxml_exps.stack.state import require_pax
from paxml_exps.training import environment
from paxml_exps.training.steps import failures
from paxml_exps.training.tracking import log_capture


@contextlib.contextmanager
def _own_logging() -> Iterator[None]:
    """Pax sets up the root logger, which belongs to the caller again afterwards."""
    root, ours = logging.getLogger(), logging.getLogger("paxml_exps")
    before = root.handlers, root.level, ours.level
    root.handlers = []
    ours.setLevel(logging.INFO)
    try:
        yield
    finally:
        root.handlers = before[0]
        root.setLevel(before[1])
        ours.setLevel(before[2])


@contextlib.contextmanager
def logged(entry: Entry | None, job_dir: str) -> Iterator[log_capture.LogCapture]:
    """Captures Pax's log, and turns any failure into a few lines that point to it."""
    require_pax()
    environment.keep_off_metadata_server(job_dir)
    os.environ.update(libtpu_variables(os.environ))
    with log_capture.capture_log() as capture, _own_logging():
        try:
            yield capture
        except ExpsError:
            raise
        except KeyboardInterrupt:
            raise StoppedError("Interrupted.") from None
        except Exception as problem:
            with contextlib.suppress(OSError):
                traceback.print_exc(file=sys.stderr)
            if isinstance(known := failures.explained(problem, job_dir), ExpsError):
                raise known from None
            capture.keep_temporary = True
            said = source.explain(problem, {entry.module} if entry else set())
            raise ExpsError(f"The run failed. {said}\nThe full log is {capture.path}") from None


@contextlib.contextmanager
def prepared(entry: Entry | None, folder: str, *, joins_hosts: bool = False) -> Iterator[list[str]]:
    """Works as `logged`, with JAX set up for Pax. Its list gets our warnings as the block ends."""
    said, warnings = list[str](), collections.deque[str]()
    with logged(entry, folder):
        from paxml_exps.training import hosts, trainer
        from paxml_exps.training.tracking.recorder import noting_warnings

        if joins_hosts:
            hosts.join(None, None, None)
        trainer.prepare()
        with noting_warnings(warnings):
            yield said
    said += warnings
