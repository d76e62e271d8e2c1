"""`paxml-exps status`."""

from collections.abc import Iterator

import click

from paxml_exps.api.status import Status, status
from paxml_exps.cli import options, output, targets
from paxml_exps.training.tracking.clock import duration


def _lines(found: Status) -> Iterator[tuple[str, str]]:
    state, age = found.state.value, found.seconds_since_update
    if found.is_silent and age:
        state += f", but silent for {duration(age)}: it may have been killed, or may hang"
    elif age is not None:
        state += f", as of {duration(age)} ago"
    yield "State", state
    total = f" of {found.steps:,} ({found.step / found.steps:.0%})" if found.steps else ""
    saved = "" if found.saved_step is None else f", with a checkpoint of {found.saved_step:,}"
    yield "Step", f"{found.step:,}{total}{saved}"
    if found.loss is not None:
        yield "Loss", f"{found.loss:.4f}"
    for name, score in found.eval_log_pplx.items():
        yield "Validation", f"{'not finite' if score is None else f'{score:.4f}'} on {name}"
    for name, figures in found.eval_dpo.items():
        said = (f"{k} {'not finite' if v is None else f'{v:.4f}'}" for k, v in figures.items())
        yield "Validation", f"DPO {', '.join(said)} on {name}"
    if found.tokens_per_second:
        planned = found.plan_tokens_per_second
        beside = f" (plan: {planned:,.0f})" if planned else ""
        yield "Tokens/s", f"{found.tokens_per_second:,.0f}{beside}"
    if found.plan_mfu:
        measured = "not measured yet" if found.mfu is None else f"{found.mfu:.1%}"
        where = f"{found.slices} x {found.target}" if found.slices != 1 else found.target
        yield "MFU", f"{measured} (plan: {found.plan_mfu:.1%}) on {where}"
    if found.seconds_left is not None:
        is_going = found.state == "running" and not found.is_silent
        yield "Time left", duration(found.seconds_left) + ("" if is_going else ", once it resumes")
    again = f", which repeated {found.repeated_steps:,} step(s)" if found.restarts else ""
    yield "Restarts", f"{found.restarts}{again}"
    if lost := found.lost:
        shares = (
            f"{lost.starts:.1%} to starts, {lost.saves:.1%} to saves and "
            f"{lost.repeated_steps:.1%} to repeated steps"
        )
        yield "Time lost", f"{shares}, of {duration(lost.seconds)}"
    if found.notices:
        yield "Warnings", f"{found.notices:,}, which are the notices in run.json"


def print_status(found: Status) -> None:
    print(f"{found.experiment.rpartition('.')[2]} in {found.job_dir}")
    for label, text in _lines(found):
        print(f"  {label:<11} {text}")


@click.command("status")
@click.argument("folder", metavar="DIR")
@targets.options(required=False)
@options.modules
@options.as_json
def command(
    folder: str, target: str | None, slices: int | None, modules: tuple[str, ...], as_json: bool
) -> None:
    """Show how a run stands: its step, loss, speed, MFU, time left and time lost.

    It reads only the job folder. --target gives the MFU of a run that did not record its plan.
    """
    found = status(folder, target, slices, modules)
    if as_json:
        output.print_json(found.to_json())
    else:
        print_status(found)
