"""`paxml-exps golden`."""

import click

from paxml_exps.api.reviewing import golden_files
from paxml_exps.cli import options
from paxml_exps.errors import ExpsError

_LINES_SHOWN = 20


@click.command("golden")
@click.argument("pattern", default="*")
@click.option("--dir", "given", default=golden_files.FOLDER, show_default=True, metavar="DIR")
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if a file is out of date.")
@options.modules
def command(pattern: str, given: str, check: bool, modules: tuple[str, ...]) -> None:
    """Write a sorted text file for each experiment, so that changes show in review.

    With --module, for that module's experiments; otherwise for the built-in ones.
    """
    found = golden_files.golden(pattern, dir=given, check=check, modules=modules)
    if check and (stale := found.changed):
        for path, lines in stale.items():
            print("\n  ".join([f"{path}: {len(lines)} line(s) differ", *lines[:_LINES_SHOWN]]))
        raise ExpsError(f"{len(stale)} file(s) are out of date. Run this again without --check.")
    print(f"{len(found.files)} golden file(s) in {found.folder}, {len(found.changed)} changed.")
