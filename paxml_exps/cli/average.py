"""`paxml-exps average`."""

import shlex

import click
import msgspec

from paxml_exps.api import stored
from paxml_exps.cli import options, output
from paxml_exps.cli.progress import Display
from paxml_exps.formats import imported


@click.command("average")
@click.argument("checkpoints", metavar="CHECKPOINT...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, local or gs://.")
@click.option(
    "--last", type=click.IntRange(min=1), metavar="N", help="Take the newest N of each job folder."
)
@click.option("--experiment", "name", metavar="NAME", help="Default: the one in run.json.")
@options.sets
@options.modules
@options.as_json
def command(
    checkpoints: tuple[str, ...],
    out: str,
    last: int | None,
    name: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Make one model from the mean of several checkpoints' weights.

    A CHECKPOINT is a checkpoint_N folder, an import, or a job folder for its newest checkpoint.
    """
    with Display(quiet=as_json):
        done = stored.average(checkpoints, out, last, name, sets, modules)
    if as_json:
        output.print_json(msgspec.to_builtins(done))
        return
    folder = shlex.quote(out)
    print(f"Averaged {len(done.checkpoints)} checkpoints into {out}:")
    for each in done.checkpoints:
        print(f"  {each.given}")
    print(f"To score it:    paxml-exps eval {folder}")
    print(f"To train on it: {imported.how_to_train(folder)}")
