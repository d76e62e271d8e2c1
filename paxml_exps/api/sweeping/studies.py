"""Sweeps and scaling ladders: which trials each tries, and what it concludes from them."""

import dataclasses
from collections.abc import Sequence

from paxml_exps import notes, storage
from paxml_exps.api import targets
from paxml_exps.api.results import with_notes
from paxml_exps.api.sweeping.carrying import carrying
from paxml_exps.api.sweeping.launched import TrialLauncher
from paxml_exps.api.sweeping.options import TrialOptions
from paxml_exps.api.sweeping.results import Ladder, Sweep
from paxml_exps.api.sweeping.running import run_trials
from paxml_exps.catalog import checks
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.lookup.continuing import continuing, with_defaults_of
from paxml_exps.lookup.entries import Entry
from paxml_exps.lookup.stored_run import with_parents_data
from paxml_exps.sweeps import law, space
from paxml_exps.sweeps.ladder import flops_of, rungs_of
from paxml_exps.sweeps.outcomes import PENDING
from paxml_exps.sweeps.ranking import Ranking
from paxml_exps.sweeps.record import SweepRecord
from paxml_exps.training import environment


def _placed(entry: Entry, how: TrialOptions) -> Entry:
    """Gives the entry the mesh that is priced, so that the trials train on it."""
    if how.launch is not None:
        entry = TrialLauncher.of(how.launch, how.at_once).launcher.placed(entry)
    return targets.spread(entry, how.target, how.slices) if how.target else entry


def _as_begun(entry: Entry, how: TrialOptions) -> Entry:
    """Gives the entry the defaults of the release that began the sweep, or else its parent."""
    environment.keep_off_metadata_server(job_dir := how.folder_for(entry), entry.overrides)
    if earlier := job_dir and SweepRecord.read(storage.at(job_dir)):
        return with_defaults_of(earlier.shared, with_parents_data(entry))
    return continuing(entry, None, fresh=True)


@with_notes
def sweep(
    entry: Entry,
    over: space.Over | None,
    how: TrialOptions,
    *,
    trials: int | None = None,
    seed: int = 0,
    halve_at: Sequence[int] = (),
) -> Sweep:
    entry = _placed(_as_begun(entry, how), how)
    axes = space.space_of(entry.spec, over, [n for n in entry.overrides if n not in entry.imported])
    done, outcomes = run_trials(entry, space.points(axes, trials, seed), how, list(halve_at))
    ranking = Ranking.of(outcomes)
    edges = [edge for group in ranking.groups for edge in ranking.edges(group, list(axes))]
    if any(each.state != PENDING for each in outcomes):
        for caveat in (*ranking.caveats(), *edges):
            notes.note(str(caveat))
    by_name = dict(zip((each.name for each in outcomes), done.runs, strict=True))
    runs = [by_name[each.name] for each in ranking.in_order]
    verdicts = [said for group in ranking.groups if (said := group.verdict)]
    return Sweep(**vars(dataclasses.replace(done, runs=runs)), edges=edges, verdicts=verdicts)


@with_notes
def ladder(
    entry: Entry,
    how: TrialOptions,
    *,
    rungs: int | None = None,
    smallest: float | None = None,
    largest: float | None = None,
) -> Ladder:
    entry = _placed(_as_begun(entry, how), how)
    checks.require_no_errors((checked := entry.examine()).findings)
    points = rungs_of(checked, rungs, smallest, largest)
    for text in checked.notes:
        notes.note(text)
    for supply in checked.supplies:
        if supply.epochs > ATTRIBUTES["MAX_EPOCHS"].default:
            notes.note(
                f"The full experiment reads {supply.name} {supply.epochs:,.1f} times over. Repeats "
                "teach less than new text, which the smaller rungs cannot show."
            )
    full_flops = flops_of(checked.require_figures())
    earlier = SweepRecord.read(storage.at(folder)) if (folder := how.folder_for(entry)) else None
    carried = carrying(entry, checked.spec, earlier, dry_run=how.dry_run)
    points = [{**point, **carried.overrides} for point in points]
    done, outcomes = run_trials(entry, points, how, full_flops=full_flops)
    verdict = law.Verdict(problem="There is no forecast before the rungs are trained.")
    if any(each.state != PENDING for each in outcomes):
        verdict = law.verdict_on(outcomes, full_flops)
    for caveat in verdict.caveats:
        notes.note(caveat)
    return Ladder(
        **vars(done),
        full_flops=full_flops,
        coordinates=carried.check,
        forecast=verdict.forecast,
        held_out=verdict.held_out,
        problem=verdict.problem,
    )
