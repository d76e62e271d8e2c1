"""`paxml-exps coordinates`."""

import click

from paxml_exps.api.reviewing.coordinates import coordinates
from paxml_exps.catalog.parametrization.probes import MOST_GROWTH, Growth
from paxml_exps.cli import options, output
from paxml_exps.lookup.entries import Catalog


def _cells(each: Growth) -> list[str]:
    pairs = [f"{small:.3g} -> {large:.3g}" for small, large in (each.size, each.change)]
    growth = f"{each.growth:.2f}" + " grows" * (each.growth > MOST_GROWTH)
    return [each.layer, each.along, *pairs, growth]


@click.command("coordinates")
@click.argument("name")
@options.sets
@options.modules
@options.as_json
def command(name: str, sets: tuple[str, ...], modules: tuple[str, ...], as_json: bool) -> None:
    """Check on the CPU that no layer's output grows with the model's size. Exits 1 if one does."""
    found = coordinates(Catalog(modules).find(name, sets))
    if as_json:
        output.print_json(found.to_json())
    else:
        header = "Layer", "Along", "RMS of its output", "RMS of its change", "Growth"
        output.print_table(header, map(_cells, found.layers))
        print(f"\n{found.verdict}")
    if not found.passed:
        raise SystemExit(1)
