"""`paxml-exps eval`."""

import dataclasses
import math
from typing import Any

import click

from paxml_exps.catalog import checks
from paxml_exps.cli import buckets, options, output
from paxml_exps.cli.check import tokenizer_findings
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup.stored_run import find_run

_NO_FILE = "\0"  # --hellaswag alone


@click.command("eval")
@options.choice_of_run
@options.data
@click.option(
    "--hellaswag",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_NO_FILE,
    help="Score HellaSwag instead. Without FILE: the run's own, or else the public set.",
)
@click.option("--items", type=click.IntRange(min=1), metavar="N", help="Only its first N items.")
@options.as_json
def command(hellaswag: str | None, items: int | None, as_json: bool, **chosen: Any) -> None:
    """Score a checkpoint on the validation set, or on HellaSwag."""
    from paxml_exps.cli.training import displayed
    from paxml_exps.training import environment

    if items and hellaswag is None:
        raise InputError("--items counts HellaSwag's items. Add --hellaswag, or leave it out.")
    if hellaswag == "":
        raise InputError("The name after --hellaswag is empty. Name a file, or give no name.")
    run = find_run(**chosen)
    if not hellaswag:
        checks.require_no_errors(tokenizer_findings(run.entry))
        buckets.require_inputs(run.entry.spec)
    with displayed(run.entry, chosen["folder"]) as (_, display):
        environment.allow_credentials_for(hellaswag)
        from paxml_exps.training import hosts, trainer
        from paxml_exps.training.evaluation import scoring

        display.quiet = as_json
        hosts.join(None, None, None)
        trainer.prepare()
        experiment = run.entry.load()
        what = experiment, run.step, run.checkpoint, run.tokenizer_digest
        if hellaswag:
            file = experiment.HELLASWAG_FILE if hellaswag == _NO_FILE else hellaswag
            score = scoring.evaluate_hellaswag(*what, file=file, most_items=items)
            answer = dataclasses.asdict(score)
            if not as_json:
                display.hellaswag(score)
        else:
            scores = scoring.evaluate(*what)
            for validation in () if as_json else scores:
                display.validation(validation)
            if not scores or not all(math.isfinite(each.eval_log_pplx) for each in scores):
                raise ExpsError(
                    f"The checkpoint of step {run.step} gives no finite validation loss."
                )
            rows = [dataclasses.asdict(each) for each in scores]
            answer = {**rows[0], "validations": rows}
    if as_json:
        output.print_json(answer)
