"""`paxml-exps report`."""

import click

from paxml_exps.api.reviewing.reports import report
from paxml_exps.cli import options, output


@click.command("report")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", default="report.html", show_default=True, metavar="FILE", help="The page.")
@options.as_json
def command(folders: tuple[str, ...], out: str, as_json: bool) -> None:
    """Say what differs between some runs and which won, and write one HTML page about them."""
    found = report(*folders, out=out)
    if as_json:
        output.print_json(found.to_json())
        return
    print("\n".join(found.answer))
    for caveat in found.caveats:
        output.note(caveat)
    print(f"Wrote {found.path}")
