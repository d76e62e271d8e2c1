"""`paxml-exps report`."""

from pathlib import Path

import click

from paxml_exps.cache import write_atomically
from paxml_exps.errors import InputError


@click.command("report")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", default="report.html", show_default=True, metavar="FILE", help="The page.")
def command(folders: tuple[str, ...], out: str) -> None:
    """Write one HTML page with the plots, restarts and settings of some runs."""
    from paxml_exps.inspection import report
    from paxml_exps.training import environment

    environment.keep_off_metadata_server(*folders)
    page, path = report.render(report.read_runs(folders)), Path(out)
    path = path / "report.html" if path.is_dir() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode(errors="replace"))
    except OSError as problem:
        raise InputError(f"Cannot write {path}: {problem.strerror}. Pass another --out.") from None
    print(f"Wrote {path.resolve()}")
