"""Training an entry of the catalogue, with Pax's log in a file and progress on the terminal."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog import source
from paxml_exps.cli.lookup import Entry
from paxml_exps.cli.progress import Display
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.stack.state import require_pax
from paxml_exps.training import environment, log_capture
from paxml_exps.training.trackers import RunState


def _open_folder(job_dir: str, fresh: bool, capture: log_capture.LogCapture) -> Any | None:
    """Returns where an earlier run went, if one was moved."""
    from etils import epath

    from paxml_exps.training import job_folder

    folder = epath.Path(job_dir)
    try:
        aside = job_folder.move_aside(folder) if fresh else None
        folder.mkdir(parents=True, exist_ok=True)
        capture.move_to(str(folder / job_folder.LOG_FILE))
    except OSError as problem:
        raise InputError(
            f"Cannot use {job_dir} as the job folder: {problem.strerror}. Pass another --job-dir."
        ) from None
    return aside


def _train(entry: Entry, job_dir: str, fresh: bool, capture: Any, display: Display) -> None:
    from paxml_exps.training import trainer

    def trackers(self: Any, folder: Any) -> list[Any]:
        return [*super(type(self), self).trackers(folder), display]

    trainer.prepare()
    experiment = entry.load(trackers=trackers)
    experiment.validate()
    if aside := _open_folder(job_dir, fresh, capture):
        display.say(f"Moved the earlier run to {aside}")
    trainer.train(experiment, job_dir)


@contextlib.contextmanager
def logged(entry: Entry, job_dir: str) -> Iterator[log_capture.LogCapture]:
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
            traceback.print_exc(file=sys.stderr)
            capture.keep_temporary = True
            said = source.explain(problem, {entry.module})
            raise ExpsError(f"The run failed. {said}\nThe full log is {capture.path}") from None


def train(entry: Entry, job_dir: str, *, fresh: bool = False) -> tuple[RunState, int] | None:
    """Returns the final state and step, on the host that records them."""
    logger = logging.getLogger("paxml_exps")
    logger.setLevel(logging.INFO)
    with logged(entry, job_dir) as capture:
        logger.addHandler(display := Display(capture))
        try:
            _train(entry, job_dir, fresh, capture, display)
        except KeyboardInterrupt:
            raise StoppedError(
                "Interrupted. The same command, without --fresh, goes on from the last checkpoint."
            ) from None
        finally:
            logger.removeHandler(display)
    return display.outcome
