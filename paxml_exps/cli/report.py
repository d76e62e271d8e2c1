"""`paxml-exps report`."""

import click

from paxml_exps import storage


@click.command("report")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", default="report.html", show_default=True, metavar="FILE", help="The page.")
def command(folders: tuple[str, ...], out: str) -> None:
    """Write one HTML page with the plots, restarts and settings of some runs."""
    from paxml_exps.reporting import report
    from paxml_exps.training import environment

    environment.keep_off_metadata_server(out, *folders)
    place = storage.at(out)
    if place.is_folder() or out.endswith("/"):
        place /= "report.html"
    place.write(report.render(report.read_runs(folders)).encode(errors="replace"))
    print(f"Wrote {place}")
