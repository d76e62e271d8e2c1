"""What a run needs of its files before it can start. None of this imports JAX.

A run asks each condition at the point where it may act on the answer: that of the tokenizer before
it prepares any data, and the others once it holds its job folder. A launcher asks them all at once.
"""

import functools
from collections.abc import Callable

from paxml_exps import storage
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.storage.location import MOVING
from paxml_exps.training.conditions import base, expected, folder, tokenizer, weights

Condition = Callable[[], object]  # raises InputError


def seen_here(job_dir: str) -> expected.Sees:
    """Returns the test of paths for a run on this machine, whose job folder need not exist yet."""
    return lambda path: path == job_dir or storage.at(path).exists()


def of_a_run(
    checked: CheckedExperiment,
    job_dir: str,
    *,
    misfits: folder.Misfits,
    sees: expected.Sees,
    fresh: bool = False,
) -> dict[str, Condition]:
    """Returns the conditions by their subjects. One passes if the caller never `sees` its path."""
    spec, goes_on = checked.spec, False
    last_step = None if spec.epochs else checked.require_figures().steps
    now = functools.cache(lambda: expected.of(checked, sees))

    def of_the_tokenizer() -> None:
        if expected.sees_tokenizer(spec, sees):
            tokenizer.require_usable(spec)

    def of_the_job_folder() -> None:
        nonlocal goes_on
        if not sees(job_dir):
            goes_on = True  # for all that we know
        elif (storage.at(job_dir) / MOVING).stat():
            return  # the run first finishes an earlier --fresh, which leaves the folder empty
        elif fresh:
            job_folder.holds_run(job_dir)
        elif (found := folder.survey(storage.at(job_dir))).good:
            goes_on = True
            folder.require_same_run(spec, now(), found, misfits, last_step)

    def of_the_initial_weights() -> None:
        if goes_on:
            return
        base.require_named(spec)
        if (initial := source_of_weights(spec.attributes)) and sees(initial):
            given = spec, now(), find_checkpoint(initial), job_dir
            weights.require_start_from(*given, misfits=misfits, last_step=last_step, fresh=fresh)

    return {
        "The tokenizer": of_the_tokenizer,
        "The job folder": of_the_job_folder,
        "The initial checkpoint": of_the_initial_weights,
    }
