"""What a run records of the spikes in its loss, and of what it did about them."""

import dataclasses
import enum
from collections.abc import Iterable

import msgspec

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError

ROLLBACKS_FILE = "rollbacks.json"
_MOST_SKIPS = 200


class SpikeKind(str, enum.Enum):
    SKIP = "skip"
    ROLLBACK = "rollback"
    HARDER_DATA = "harder_data"
    STOP = "stop"


@dataclasses.dataclass(frozen=True)
class Spike:
    """One event. A loss or a limit that is not finite is None."""

    kind: SpikeKind
    step: int
    loss: float | None = None
    limit: float | None = None  # the highest loss that would have passed
    began: int | None = None  # the first step of the trouble, unless this is a skip
    # Only a rollback has the rest.
    to_step: int | None = None
    batches: int = 0  # that it passed over
    made_of: str | None = None  # a digest of the settings, code and data that it happened under

    @property
    def at(self) -> int:
        """Returns its place among the steps that the run has kept."""
        return self.step if self.to_step is None else self.to_step

    def __str__(self) -> str:
        if self.kind is SpikeKind.ROLLBACK:
            return (
                f"After trouble from step {self.began:,} on, the run went back to step "
                f"{self.at:,}, and passed over {self.batches:,} batches."
            )
        if self.kind is SpikeKind.STOP:
            return f"After trouble from step {self.began:,} on, the run gave up."
        if self.kind is SpikeKind.HARDER_DATA:
            return (
                f"Good weights have a high loss on other batches too, so the data has become "
                f"harder. After step {self.step:,}, the run takes that loss for normal."
            )
        why = "its loss is not finite" if self.loss is None else "its gradients are not usable"
        if self.loss is not None and self.limit is not None and self.loss > self.limit:
            why = f"its loss of {self.loss:.4g} is above the limit of {self.limit:.4g}"
        return f"Update {self.step:,} was skipped, since {why}."


def newest(events: Iterable[Spike]) -> list[Spike]:
    """Puts the events in the order of the kept steps, and leaves out the oldest of many skips."""
    ordered = sorted(events, key=lambda each: (each.at, each.kind is SpikeKind.ROLLBACK))
    old = {*[each for each in ordered if each.kind is SpikeKind.SKIP][:-_MOST_SKIPS]}
    return [each for each in ordered if each not in old]


@dataclasses.dataclass(frozen=True)
class Usual:
    """The median of the recent losses after `step`, and their standard deviation above it."""

    step: int
    median: float | None = None  # None while they are too few
    deviation: float = 0.0


@dataclasses.dataclass(frozen=True)
class WatchState:
    """What a checkpoint holds so that a resumed run judges its losses as this one would have."""

    made_of: str
    earliest: int  # no rollback goes back further
    proved: int  # checkpoints before this step are good
    losses: tuple[float, ...] = ()
    usual: tuple[Usual, ...] = ()
    events: tuple[Spike, ...] = ()  # all but the rollbacks, which outlive checkpoints


class _Rollbacks(msgspec.Struct):
    run_id: str
    rollbacks: list[Spike]


def read_rollbacks(job_dir: storage.Address, run_id: str) -> list[Spike]:
    file = storage.at(job_dir) / ROLLBACKS_FILE
    if (text := file.read_if_present()) is None:
        return []
    try:
        found = msgspec.convert(json_input.loads(text), _Rollbacks)
    except (ValueError, msgspec.ValidationError) as problem:
        raise InputError(
            f"{file} is damaged ({problem}). Mend it from `spikes` in run.json, or move it away."
        ) from None
    return found.rollbacks if found.run_id == run_id else []


def write_rollbacks(job_dir: storage.Address, run_id: str, rollbacks: list[Spike]) -> None:
    text = msgspec.json.encode(_Rollbacks(run_id, rollbacks))
    (storage.at(job_dir) / ROLLBACKS_FILE).write(msgspec.json.format(text) + b"\n")
