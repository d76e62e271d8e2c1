"""`paxml-exps diff`."""

from collections.abc import Mapping

import click

from paxml_exps import secrecy
from paxml_exps.api.reviewing import differences
from paxml_exps.cli import options, output
from paxml_exps.lookup.entries import Catalog


def _cell(values: Mapping[str, object], side: str) -> str:
    value = values.get(side, "(none)")
    if isinstance(value, dict):
        return " ".join(f"{axis}={size}" for axis, size in value.items())
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else str(value)


def _shown(assignment: str) -> str:
    name, _, value = assignment.partition("=")
    return f"{name}={secrecy.withheld({name: value})[name]}"


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--fiddle", is_flag=True, help="Compare the task and dataset configs instead.")
@options.sets
@options.modules
@options.as_json
def command(
    a: str, b: str, fiddle: bool, sets: tuple[str, ...], modules: tuple[str, ...], as_json: bool
) -> None:
    """Show the attributes and figures in which two experiments differ.

    --set applies to B, so `diff X X --set KEY=VALUE` shows what an override does.
    """
    catalog = Catalog(modules)
    entries = (catalog.find(a), catalog.find(b, sets))
    found = differences.diff(*entries, fiddle=fiddle)
    if as_json:
        output.print_json(found.to_json())
        return
    first, second = (n if e.imported else e.base.path for n, e in zip((a, b), entries, strict=True))
    print(f"A: {first}\nB: {' --set '.join((second, *map(_shown, sets)))}")
    for title, rows in found.sections.items():
        print()
        if rows:
            cells = [(key, _cell(row, "a"), _cell(row, "b")) for key, row in rows.items()]
            output.print_table((title.capitalize(), "A", "B"), cells)
        else:
            print(f"No difference in {title}.")
