"""`paxml-exps doctor`."""

import click

from paxml_exps.api.installation import doctor
from paxml_exps.cli import options, output


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """Report versions, devices and what is wrong."""
    health = doctor()
    if as_json:
        output.print_json(health.to_json())
    else:
        output.print_table(("Package", "Version"), health.versions.items())
        print(f"\nDevices: {health.devices or 'unknown'}")
        print("\n".join(f"Problem: {p}" for p in health.problems) or "Everything is in order.")
    if health.problems:
        raise SystemExit(1)
