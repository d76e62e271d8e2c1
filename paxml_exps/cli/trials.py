"""The options and the printing that `sweep` and `ladder` share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from paxml_exps.api.planning import amount
from paxml_exps.api.sweeping.options import TrialOptions
from paxml_exps.api.sweeping.results import Trial, Trials
from paxml_exps.catalog.overrides import Data
from paxml_exps.catalog.parametrization import STANDARD
from paxml_exps.cli import options, output, targets
from paxml_exps.cli.progress import Display
from paxml_exps.errors import ExpsError
from paxml_exps.lookup.entries import Catalog

_Trials = TypeVar("_Trials", bound=Trials)

_BEHIND: dict[bool | None, str] = {True: "within spread", False: "clearly"}
_OPTIONS = (
    click.argument("name"),
    click.option(
        "--job-dir", metavar="DIR", help="For sweep.json, and a job folder for each trial."
    ),
    click.option(
        "--steps", type=click.IntRange(min=1), metavar="N", help="The experiment's length."
    ),
    options.budget,
    options.data,
    options.tokenizer,
    options.accept,
    options.sets,
    options.modules,
    targets.options(required=False),
    targets.price,
    click.option(
        "--launch",
        metavar="'LAUNCHER FLAGS'",
        help="Start each trial with `paxml-exps launch` and these words. Default: in this process.",
    ),
    click.option(
        "--at-once",
        type=click.IntRange(min=1),
        default=1,
        show_default=True,
        metavar="N",
        help="With --launch, the trials that run at the same time.",
    ),
    click.option("--dry-run", is_flag=True, help="Check, list and price the trials; train none."),
    options.as_json,
)


def of_an_experiment(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options, and calls `command` with an Entry and TrialOptions."""

    @functools.wraps(command)
    def found(
        *,
        name: str,
        modules: Sequence[str],
        sets: Sequence[str],
        data: Data | None,
        tokenizer: str | None,
        steps: int | None,
        **values: object,
    ) -> None:
        entry = Catalog(modules).find(name).with_options(sets, data, tokenizer, steps)
        names = (field.name for field in dataclasses.fields(TrialOptions) if field.name in values)
        make: Callable[..., TrialOptions] = TrialOptions
        command(entry, make(**{name: values.pop(name) for name in names}), **values)

    result: Callable[..., None] = found
    for option in reversed(_OPTIONS):
        result = option(result)
    return result


def shown(work: Callable[[TrialOptions], _Trials], how: TrialOptions, as_json: bool) -> _Trials:
    """Does the work, and shows the progress of the trials that train here."""
    if how.dry_run or how.launch is not None:
        return work(how)
    with Display(quiet=as_json) as display:
        return work(dataclasses.replace(how, trackers=[display]))


def print_table(found: Trials, *, ranked: bool) -> None:
    """Leaves out the columns that no trial has."""
    has_groups = any((each.group or 1) > 1 for each in found.runs)
    has_begun = any(each.step for each in found.runs)
    places = [(each.group, each.rank) for each in found.runs if each.rank]
    has_repeats = len(set(places)) < len(places)
    swept = dict.fromkeys(name for each in found.runs for name in each.overrides)
    hidden = {} if ranked else STANDARD  # which all the rungs of a ladder share

    def cells(each: Trial) -> dict[str, object]:
        loss, of_pairs = each.eval_log_pplx, each.eval_dpo_loss
        return {
            "Group": has_groups and each.group,
            "Rank": ranked and each.rank,
            "Trial": each.job_dir and each.job_dir.rpartition("/")[2],
            **{name: str(each.overrides.get(name, "-")) for name in swept if name not in hidden},
            "Params": not ranked and output.count(each.params),
            "FLOPs": not ranked and f"{each.flops:.3g}",
            "Chip-hours": each.chip_hours and amount(each.chip_hours),
            "State": each.job_dir and each.state.replace("_", " "),
            "Step": has_begun and f"{each.step:,}",
            "Validation": loss is not None and f"{loss:.4f}",
            "Validation DPO loss": of_pairs is not None and f"{of_pairs:.4f}",
            "Bits/byte": each.eval_bits_per_byte and f"{each.eval_bits_per_byte:.4f}",
            "Mean of seeds": has_repeats and each.mean and f"{each.mean:.4f}",
            "Behind the best": _BEHIND.get(each.within_spread),
        }

    rows = [cells(each) for each in found.runs]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    output.print_table(header, ([str(row[name] or "-") for name in header] for row in rows))


def require_no_failures(found: Trials) -> None:
    if failed := [each for each in found.runs if each.error]:
        raise ExpsError(
            f"{len(failed)} of the trials failed, and the same command tries them again. "
            f"{failed[0].job_dir}: {failed[0].error}"
        )
