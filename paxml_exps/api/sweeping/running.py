"""Taking the points of a sweep or a ladder through their checks, pricing and training."""

import contextlib
import functools
from collections.abc import Sequence

from paxml_exps import notes, storage
from paxml_exps.api import checking, planning
from paxml_exps.api.sweeping import here
from paxml_exps.api.sweeping.launched import TrialLauncher
from paxml_exps.api.sweeping.options import TrialOptions
from paxml_exps.api.sweeping.pricing import priced
from paxml_exps.api.sweeping.recording import new_record, recording
from paxml_exps.api.sweeping.results import Trial, Trials
from paxml_exps.catalog import checks, inputs
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.lookup.entries import Entry
from paxml_exps.sweeps import foresight, space, vetting
from paxml_exps.sweeps.outcomes import PENDING, Outcome
from paxml_exps.sweeps.ranking import Ranking
from paxml_exps.sweeps.record import SweepRecord
from paxml_exps.sweeps.scheduler import TrialScheduler
from paxml_exps.sweeps.sources import Sources
from paxml_exps.sweeps.vetting import Candidate
from paxml_exps.training import environment


def _findings(how: TrialOptions, entry: Entry) -> list[checks.Finding]:
    found = checking.check(entry, how.target, how.slices)
    spec = entry.spec
    has_data = not spec.reads_data or inputs.chosen_corpora(spec.values, spec.overrides)
    if not (found.errors or has_data or how.dry_run):
        raise InputError("No data is given. Pass --data PATH or --data demo, or set DATA.")
    return found


def _tokens(each: Candidate) -> int | None:
    """Counts the tokens of a whole trial. A branch's parent may have had another batch."""
    whole, parent = each.checked.require_figures(), each.checked.spec.attributes.get("BRANCH_FROM")
    with contextlib.suppress(ExpsError):
        if parent and whole.tokens:
            step, checkpoint = find_checkpoint(parent)
            theirs = job_folder.read_typed(checkpoint.parent.parent)
            if before := theirs and theirs.tokens_at(step):
                return before + whole.tokens * (whole.steps - step) // whole.steps
    return whole.tokens


def run_trials(
    entry: Entry,
    points: Sequence[space.Point],
    how: TrialOptions,
    halve_at: Sequence[int] = (),
    full_flops: float | None = None,
) -> tuple[Trials, list[Outcome]]:
    """Returns a trial for each point, and in the same order what each job folder says."""
    launcher = None if how.launch is None else TrialLauncher.of(how.launch, how.at_once)
    if launcher and how.target:
        launcher.require_target(how.target)
    job_dir = how.folder_for(entry)
    environment.keep_off_metadata_server(job_dir, entry.overrides, points)
    folder = None if job_dir is None else storage.at(job_dir)
    sources = Sources(folder, SweepRecord.in_folder(folder) if folder else None)
    candidates = vetting.sound(entry, points, sources, functools.partial(_findings, how))
    vetting.require_halvable(candidates, halve_at)
    if apart := foresight.why_apart(candidates):
        notes.note(apart)
    plans, hours, cost = list[planning.Plan](), None, None
    if how.target:
        plans, hours, cost = priced(candidates, how.target, how.slices, how.price, halve_at)
    outcomes, errors = [Outcome(str(n)) for n in range(len(candidates))], dict[str, str]()
    if folder:
        new, is_here = new_record(entry, halve_at, full_flops), not (launcher or how.dry_run)
        scheduler = TrialScheduler(
            folder, recording(entry, folder, new, sources, is_here=is_here), candidates
        )
        if not how.dry_run:
            folder.require_usable(writes=True)
        if launcher:
            train = launcher.trainer(scheduler)
        else:
            train = here.trainer(scheduler, how.trackers, dry_run=how.dry_run)
        if not how.dry_run:
            if launcher:
                begun = (found.name for found in scheduler.outcomes if found.state != PENDING)
                launcher.note_unwatched([storage.absolute(str(folder / name)) for name in begun])
            sources.keep()
            scheduler.run(train, halve_at)
            if scheduler.is_waiting:
                notes.note("Trials are still under way. The same command takes the sweep further.")
        outcomes, errors = scheduler.outcomes, scheduler.errors
        for caveat in scheduler.caveats():
            notes.note(caveat)
    ranking = Ranking.of(outcomes)
    runs = [
        Trial(
            overrides=each.point,
            state=found.state,
            eval_log_pplx=None if found.is_of_pairs else found.loss,
            eval_dpo_loss=found.loss if found.is_of_pairs else None,
            job_dir=job_dir and str(storage.at(job_dir) / found.name),
            eval_bits_per_byte=found.bits_per_byte,
            **ranking.standing(found),
            step=found.step,
            steps=whole.steps,
            params=whole.params,
            tokens=_tokens(each),
            flops=float((_tokens(each) or 0) * (whole.flops_per_token or 0)) or None,
            chip_hours=plans[index].chip_hours if plans else None,
            error=errors.get(found.name),
        )
        for index, (each, found) in enumerate(zip(candidates, outcomes, strict=True))
        for whole in [each.checked.require_figures()]
    ]
    whole_dir = job_dir and storage.absolute(job_dir)
    return Trials(
        name=entry.name, job_dir=whole_dir, runs=runs, chip_hours=hours, cost=cost
    ), outcomes
