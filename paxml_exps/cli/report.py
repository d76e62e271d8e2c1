"""`paxml-exps report`."""

import click

from paxml_exps.api import runs


@click.command("report")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", default="report.html", show_default=True, metavar="FILE", help="The page.")
def command(folders: tuple[str, ...], out: str) -> None:
    """Write one HTML page that ranks and plots some runs, or the trials of a sweep or ladder."""
    print(f"Wrote {runs.report(*folders, out=out)}")
