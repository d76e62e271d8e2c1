"""Printing."""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def progress(text: str) -> None:
    print(text, file=sys.stderr)


def count(number: int | None) -> str:
    """Writes 2,137,273,856 as 2.14B."""
    if number is None:
        return "-"
    for limit, suffix in ((10**15, "P"), (10**12, "T"), (10**9, "B"), (10**6, "M")):
        if number >= limit * 0.9995:
            return f"{number / limit:.3g}{suffix}"
    return f"{number:,}"


def mesh(sizes: Sequence[int] | Mapping[str, int]) -> str:
    """Writes a mesh as 1x4x2, or as data=4,expert=2."""
    if isinstance(sizes, Mapping):
        return ",".join(f"{axis}={size}" for axis, size in sizes.items())
    return "x".join(map(str, sizes))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, right: Sequence[int] = ()
) -> None:
    """Never wraps or cuts a cell, so that names can be copied and lines searched."""
    lines = [header, *rows]
    # One very long value must not push the other rows off the screen.
    widest = shutil.get_terminal_size().columns * 3 // 4
    widths = [
        max((len(cell) for cell in column if len(cell) <= max(widest, 60)), default=0)
        for column in zip(*lines, strict=True)
    ]
    for line in lines:
        cells = (
            cell.rjust(width) if i in right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        text = "  ".join(cells).rstrip()
        print(f"\033[1m{text}\033[0m" if line is header and sys.stdout.isatty() else text)
