"""The options that name a TPU slice, and printing what was found for one."""

from collections.abc import Mapping

import click

from paxml_exps.api.targets import MOST_SLICES, OnTarget
from paxml_exps.cli import output
from paxml_exps.cli.options import Decorator
from paxml_exps.planning import advice

price = click.option(
    "--price", type=float, metavar="AMOUNT", help="Of a chip-hour, in any currency. Adds the cost."
)


def options(*, required: bool) -> Decorator:
    target = click.option(
        "--target",
        required=required,
        metavar="SLICE",
        help="A slice of v4, v5e, v5p, v6e or tpu7x, such as v5p-128.",
    )
    slices = click.option(
        "--slices",
        type=click.IntRange(1, MOST_SLICES),
        metavar="N",
        help="How many of them. By default, as many as DCN_MESH_SHAPE has.",
    )
    return lambda command: target(slices(command))


def print_heading(result: OnTarget) -> None:
    target = result.hardware
    each = " each" if target.slices > 1 else ""
    chips = f"{target.chips:,} chip(s), {target.topology}{each}"
    print(f"{result.name} on {target} ({chips})\n")


def print_memory(parts: Mapping[str, int], capacity: int) -> None:
    sizes = {**parts, "total": sum(parts.values())}
    rows = [(name, advice.gib(n), f"{n / capacity:.0%}") for name, n in sizes.items()]
    output.print_table(("HBM a device", "", f"of {advice.gib(capacity)}"), rows, right=(1, 2))
    print()
