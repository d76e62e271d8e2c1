"""What happened to a run on its way: where it branched, restarted, met a spike or diverged."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from paxml_exps.formats.record import RunState, Start
from paxml_exps.formats.spikes import SpikeKind
from paxml_exps.reporting.reading import ReportedRun

# Each kind is also the name of its mark in the page.
Kind = Literal["branch", "restart", "skip", "rollback", "harder", "divergence"]
LEGEND: dict[Kind, str] = {
    "branch": "branch",
    "restart": "restart",
    "skip": "skipped update",
    "rollback": "rollback",
    "harder": "harder data",
    "divergence": "divergence",
}
_OF_SPIKES: dict[SpikeKind, Kind] = {
    SpikeKind.SKIP: "skip",
    SpikeKind.ROLLBACK: "rollback",
    SpikeKind.HARDER_DATA: "harder",
    SpikeKind.STOP: "divergence",
}


class Event(msgspec.Struct, frozen=True):
    kind: Kind
    step: int
    text: str


def _said_of_restart(start: Start) -> str:
    said = f"It went on from step {start.step:,} at {start.time[:19].replace('T', ' ')} UTC"
    if (after := start.after) and after.state is RunState.RUNNING:
        said += f", having been killed at step {after.step:,} or later"
    elif after:
        said += f", after the state {after.state.value.replace('_', ' ')} at step {after.step:,}"
    changes = (f" {name}: {was} → {now}." for name, (was, now) in start.changed.items())
    return f"{said}.{''.join(changes)}"


def _events(run: ReportedRun) -> Iterator[Event]:
    record = run.record
    if run.first_step and (source := run.parent.name if run.parent else run.source_of_weights):
        yield Event("branch", run.first_step, f"It began from step {run.first_step:,} of {source}.")
    yield from (Event("restart", start.step, _said_of_restart(start)) for start in run.restarts)
    # A branch may have taken over the record of its parent's spikes.
    spikes = [spike for spike in record.spikes if spike.step > run.first_step]
    yield from (Event(_OF_SPIKES[spike.kind], spike.at, str(spike)) for spike in spikes)
    skips = [spike.step for spike in spikes if spike.kind is SpikeKind.SKIP]
    for after, by, count in run.figures.skips:
        if unexplained := max(count - sum(after < step <= by for step in skips), 0):
            steps = f"from step {after + 1:,} to {by:,}" if by > after + 1 else f"at step {by:,}"
            yield Event("skip", by, f"{unexplained:,} update(s) were skipped {steps}.")
    if record.state is RunState.DIVERGED and not any(s.kind is SpikeKind.STOP for s in spikes):
        yield Event("divergence", record.step, f"It diverged at step {record.step:,}.")


def events_of(run: ReportedRun) -> list[Event]:
    return sorted(_events(run), key=lambda event: event.step)
