"""Training an entry of the catalogue, with Pax's log in a file and progress on the terminal."""

import contextlib
import dataclasses
import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog import source
from paxml_exps.cli.progress import Display
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.lookup.entries import Entry
from paxml_exps.stack.state import require_pax
from paxml_exps.training import environment, failures
from paxml_exps.training.tracking import log_capture
from paxml_exps.training.tracking.trackers import RunState


@dataclasses.dataclass(frozen=True)
class Peers:
    """Where this process stands among several. A TPU VM needs none of it."""

    coordinator: str | None = None
    hosts: int | None = None
    host: int | None = None


def _log_into(job_dir: str, host: int, capture: log_capture.LogCapture) -> None:
    from paxml_exps.storage.job_folder import LOG_FILE

    name = LOG_FILE.replace(".", f".host{host}.") if host else LOG_FILE
    try:
        capture.move_to(f"{job_dir.rstrip('/')}/{name}")
    except OSError as problem:
        raise InputError(
            f"Cannot write to {job_dir}: {problem.strerror}. Mend that, or pass another --job-dir."
        ) from None


def _train(
    entry: Entry, job_dir: str, fresh: bool, peers: Peers, capture: Any, display: Display
) -> None:
    import jax

    from paxml_exps.training import hosts, trainer

    def trackers(self: Any, folder: Any) -> list[Any]:
        return [*super(type(self), self).trackers(folder), display]

    hosts.join(peers.coordinator, peers.hosts, peers.host)
    try:
        trainer.prepare()
        experiment = entry.load(trackers=trackers)
        experiment.validate()
        experiment.claim(job_dir, fresh=fresh)
        _log_into(job_dir, jax.process_index(), capture)
    except BaseException as problem:
        is_stop = isinstance(problem, KeyboardInterrupt)
        hosts.leave_soon(getattr(StoppedError if is_stop else problem, "exit_status", 1))
        raise
    trainer.train(experiment, job_dir)


@contextlib.contextmanager
def logged(entry: Entry | None, job_dir: str) -> Iterator[log_capture.LogCapture]:
    """Captures Pax's log, and turns any failure into a few lines that point to it."""
    require_pax()
    environment.keep_off_metadata_server(job_dir)
    with log_capture.capture_log() as capture:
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
def displayed(
    entry: Entry | None, job_dir: str
) -> Iterator[tuple[log_capture.LogCapture, Display]]:
    """`logged`, with our own messages on the terminal."""
    logger = logging.getLogger("paxml_exps")
    logger.setLevel(logging.INFO)
    with logged(entry, job_dir) as capture:
        logger.addHandler(display := Display(capture))
        try:
            yield capture, display
        finally:
            logger.removeHandler(display)


def train(
    entry: Entry, job_dir: str, *, fresh: bool = False, peers: Peers | None = None
) -> tuple[RunState, int] | None:
    """Returns the final state and step, on the host that records them."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the executor takes over
    with displayed(entry, job_dir) as (capture, display):
        if (folder := storage.at(job_dir)).is_remote:  # before the slow import
            folder.require_usable(writes=True)
        try:
            _train(entry, job_dir, fresh, peers or Peers(), capture, display)
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)  # the end of the log is still to be sent
    return display.outcome
