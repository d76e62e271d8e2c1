"""Training an experiment in this process, with Pax's trainer."""

import dataclasses
import re
import signal
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from paxml_exps import notes, storage
from paxml_exps.api.session import logged
from paxml_exps.catalog import checks
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError, StoppedError
from paxml_exps.lookup import paths
from paxml_exps.lookup.entries import Entry
from paxml_exps.training.tracking import clock, log_capture
from paxml_exps.training.tracking.trackers import RunState, Tracker

_Handler = Callable[[int, types.FrameType | None], object] | int | None


@dataclasses.dataclass(frozen=True)
class Peers:
    """It says where this process stands among several. A TPU VM needs none of it."""

    coordinator: str | None = None
    hosts: int | None = None
    host: int | None = None

    def __post_init__(self) -> None:
        is_whole = re.fullmatch(r".+:\d+", self.coordinator or "") and self.hosts
        is_given = (self.coordinator, self.hosts, self.host) != (None, None, None)
        if is_given and not (is_whole and self.host in range(self.hosts or 0)):
            raise InputError(
                "Several hosts each need --coordinator HOST:PORT, --hosts N and --host I below N."
            )


class _Outcome(Tracker):
    ended: tuple[RunState, int] | None = None

    def finish(self, state: RunState, step: int) -> None:
        self.ended = state, step


def _log_into(job_dir: str, host: int, capture: log_capture.LogCapture) -> None:
    from paxml_exps.formats.job_folder import LOG_FILE

    name = LOG_FILE.replace(".", f".host{host}.") if host else LOG_FILE
    try:
        capture.move_to(f"{job_dir.rstrip('/')}/{name}")
    except OSError as problem:
        raise InputError(
            f"Cannot write to {job_dir}: {problem.strerror}. Mend that, or pass another --job-dir."
        ) from None


def _train(
    entry: Entry,
    job_dir: str,
    fresh: bool,
    peers: Peers,
    capture: log_capture.LogCapture,
    more: list[Tracker],
) -> None:
    import jax

    from paxml_exps.training import hosts, trainer

    def trackers(self: object, folder: object) -> list[Tracker]:
        return [*super(loaded, self).trackers(folder), *more]

    hosts.join(peers.coordinator, peers.hosts, peers.host)
    try:
        trainer.prepare()
        experiment = entry.load(trackers=trackers)
        loaded: Any = type(experiment)  # of which `follow` may make a subclass
        experiment.follow(None if fresh else job_dir)
        experiment.validate()
        experiment.claim(job_dir, fresh=fresh)
        _log_into(job_dir, jax.process_index(), capture)
    except BaseException as problem:
        is_stop = isinstance(problem, KeyboardInterrupt)
        hosts.leave_soon(getattr(StoppedError if is_stop else problem, "exit_status", 1))
        raise
    trainer.train(experiment, job_dir)


def job_folder_for(entry: Entry, given: str | None) -> str:
    folder = entry.spec.attributes.get("JOB_DIR") if given is None else given
    if not (isinstance(folder, str) and folder.strip()):
        raise InputError("Name a folder for the run: pass --job-dir DIR, or set JOB_DIR.")
    return folder


def refuse_early(entry: Entry) -> None:
    """Refuses what formulas can tell at once, before the slow import."""
    if entry.config and not source_of_weights(entry.spec.attributes):
        notes.note(
            f"{entry.config} gives only the model's shape, so the run starts from random weights. "
            "To start from the published ones, use `paxml-exps hf import` first."
        )
    if not entry.base.has(Trait.CUSTOM):
        checks.require_no_errors(checks.check_structure(entry.spec))
        paths.require_inputs(entry.spec)
        for change in entry.consequences():
            notes.note(change)


def _on_sigterm(handler: _Handler) -> _Handler:
    """Only the main thread can take signals."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.signal(signal.SIGTERM, handler) if is_main else None


def train(
    entry: Entry,
    job_dir: str,
    *,
    fresh: bool = False,
    peers: Peers | None = None,
    trackers: Sequence[Tracker] = (),
) -> tuple[RunState, int] | None:
    """Returns the final state and step, on the host that records them."""
    clock.begin()
    outcome = _Outcome()
    before = _on_sigterm(signal.default_int_handler)  # until the executor takes over
    try:
        with logged(entry, job_dir) as capture:
            if (folder := storage.at(job_dir)).is_remote:  # before the slow import
                folder.require_direct_access()
                folder.require_usable(writes=True)
            try:
                _train(entry, job_dir, fresh, peers or Peers(), capture, [*trackers, outcome])
            finally:
                _on_sigterm(lambda *_: None)  # the end of the log is still to be sent
    finally:
        _on_sigterm(before or signal.SIG_DFL)
    return outcome.ended
