"""Ending a run early, as at TARGET_LOG_PPLX, and keeping it ended."""

from collections.abc import Callable

from etils import epath

from paxml_exps.formats.checkpoint_files import CheckpointRecord


class StopWatcher:
    """Remembers whether an early-stopping function ended the run."""

    def __init__(
        self, should_stop: Callable[..., bool], on_stop: Callable[[], None], checkpoints: epath.Path
    ) -> None:
        self._should_stop, self._on_stop, self._checkpoints = should_stop, on_stop, checkpoints
        self.train_to_end = getattr(should_stop, "train_to_end", False)
        self.stopped = False

    def __call__(self, *args: object) -> bool:
        # Pax's last argument is the checkpoints' folder, but it knows only the local mirror.
        self.stopped = bool(self._should_stop(*args[:-1], self._checkpoints))
        if self.stopped:
            self._on_stop()
        return self.stopped


def still_at_target(note: CheckpointRecord | None, target: float | None) -> bool:
    """A run goes on once its target is lowered or removed."""
    if note is None or not note.stopped_early:
        return False
    if target is None or note.target is None:
        return target == note.target
    return target >= note.target
