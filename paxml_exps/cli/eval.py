"""`paxml-exps eval`."""

import functools
from collections.abc import Callable, Sequence

import click

from paxml_exps.api import generating, stored
from paxml_exps.api.results import Result
from paxml_exps.cli import options, output
from paxml_exps.cli.progress import Display
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import StoredRun

_NO_FILE = "\0"  # --hellaswag alone


def _print_tasks(result: generating.TaskScores) -> None:
    def shown(value: object, form: str) -> str:
        return "-" if value is None else format(value, form)

    rows = [
        (
            *(name, shown(task.items, ","), shown(task.fewshot, ""), metric),
            *(shown(value, ".4f"), shown(task.stderr.get(metric), ".4f")),
        )
        for name, task in result.tasks.items()
        for metric, value in task.metrics.items()
    ]
    header = ("Task", "Items", "Shots", "Metric", f"Step {result.step}", "Std. error")
    output.print_table(header, rows, right=(1, 2, 4, 5))


@click.command("eval")
@functools.partial(options.choice_of_run, takes_data=True)
@click.option(
    "--hellaswag",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_NO_FILE,
    help="Score HellaSwag instead. Without FILE: the run's own, or else the public set.",
)
@click.option(
    "--tasks",
    multiple=True,
    metavar="A,B",
    help="Score these tasks of lm-evaluation-harness instead: names, or YAML files.",
)
@click.option("--include-path", metavar="DIR", help="A folder with more of its tasks.")
@click.option(
    "--fewshot", type=click.IntRange(min=0), metavar="N", help="Default: each task's own number."
)
@click.option("--chat", is_flag=True, help="Put the tasks through the run's chat template.")
@click.option(
    "--items",
    type=click.IntRange(min=1),
    metavar="N",
    help="Only the first N items of HellaSwag, or of each task.",
)
@options.as_json
def command(
    hellaswag: str | None,
    tasks: Sequence[str],
    include_path: str | None,
    fewshot: int | None,
    chat: bool,
    items: int | None,
    as_json: bool,
    find: Callable[[], StoredRun],
) -> None:
    """Score a checkpoint on the validation set, on HellaSwag, or on the harness's tasks."""
    if tasks and hellaswag is not None:
        raise InputError("--hellaswag and --tasks score in different ways. Give one at a time.")
    if not tasks and (include_path, fewshot, chat) != (None, None, False):
        raise InputError(
            "--include-path, --fewshot and --chat are for --tasks. Add it, or leave them out."
        )
    if items and hellaswag is None and not tasks:
        raise InputError(
            "--items counts HellaSwag's items, or a task's. Add --hellaswag or --tasks, or leave "
            "it out."
        )
    if hellaswag == "":
        raise InputError("The name after --hellaswag is empty. Name a file, or give no name.")
    run = find()
    result: Result
    with Display(quiet=as_json) as display:
        if tasks:
            names = [name.strip() for listed in tasks for name in listed.split(",")]
            result = generating.evaluate_tasks(run, names, items, fewshot, include_path, chat=chat)
        elif hellaswag:
            result = stored.hellaswag(run, None if hellaswag == _NO_FILE else hellaswag, items)
        else:
            result = stored.evaluate(run)
        if as_json:
            output.print_json(result.to_json())
        elif isinstance(result, generating.TaskScores):
            _print_tasks(result)
        elif isinstance(result, stored.HellaSwagScore):
            display.evaluated(result)
        elif isinstance(result, stored.PairEvaluation):
            for of_pairs in result.validations:
                display.evaluated(of_pairs)
        elif isinstance(result, stored.Evaluation):
            for validation in result.validations:
                display.validation(validation)
