"""Starting a sweep's record, or going on with the one in its folder."""

import dataclasses
from collections.abc import Callable, Sequence

from paxml_exps import storage
from paxml_exps.api.sweeping import here
from paxml_exps.catalog.checks.data import from_environment
from paxml_exps.formats.record import Makeup
from paxml_exps.lookup.entries import Entry
from paxml_exps.provenance import makeup
from paxml_exps.sweeps import record, widening
from paxml_exps.sweeps.record import SweepRecord
from paxml_exps.sweeps.sources import Sources
from paxml_exps.sweeps.vetting import Candidate


def recording(
    entry: Entry, folder: storage.Location, new: SweepRecord, sources: Sources, *, is_here: bool
) -> Callable[[SweepRecord | None], SweepRecord]:
    """Returns the function that gives a scheduler its record, from the one that it finds."""
    known: dict[str, Makeup | None] = {}

    def record_for(earlier: SweepRecord | None) -> SweepRecord:
        def makeup_of(trial: record.Trial, before: Makeup) -> Makeup | None:
            if trial.folder not in known:
                today = Candidate.of(entry, trial.overrides, sources)
                job_dir = str(folder / trial.folder)
                builds = is_here and bool(before.input.data or entry.spec.has_own_code)
                known[trial.folder] = here.makeup_of(today, job_dir, builds=builds)
            return known[trial.folder]

        fresh = dataclasses.replace(new, trials=[], sources=sources.recorded)
        return (
            widening.continued(folder, earlier, fresh, entry.spec, makeup_of) if earlier else fresh
        )

    return record_for


def new_record(entry: Entry, halve_at: Sequence[int], full_flops: float | None) -> SweepRecord:
    shared, figures = makeup.of_spec(entry.spec), entry.examine().figures
    return SweepRecord(
        shared.experiment,
        shared.attributes | from_environment(entry.spec),
        list(halve_at),
        full_flops,
        stated=shared.stated,
        release=shared.release,
        global_batch=figures.global_batch if figures else None,
    )
