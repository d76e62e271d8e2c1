"""What a check reports, and helpers to word it."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator

from paxml_exps.errors import InputError


class Severity(str, enum.Enum):
    ERROR = "error"
    WARNING = "warning"


@dataclasses.dataclass(frozen=True)
class Finding:
    severity: Severity
    attribute: str | None
    message: str  # names the attribute, the numbers in conflict and a value that works
    stops_launch: bool = False  # of a warning: `run` goes on, but a launcher refuses


def error(attribute: str | None, message: str) -> Finding:
    return Finding(Severity.ERROR, attribute, message)


def warning(attribute: str | None, message: str) -> Finding:
    return Finding(Severity.WARNING, attribute, message)


def waste(attribute: str, message: str) -> Finding:
    """Warns of a run whose numbers would be right, but which nobody would knowingly pay for."""
    return Finding(Severity.WARNING, attribute, message, stops_launch=True)


def at_launch(findings: Iterable[Finding]) -> list[Finding]:
    """The findings as a launcher takes them, with an error for each that stops a launch."""
    return [error(f.attribute, f.message) if f.stops_launch else f for f in findings]


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.ERROR]


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity is Severity.WARNING)


def require_no_errors(findings: Iterable[Finding]) -> None:
    if errors := errors_in(findings):
        raise InputError("\n".join(finding.message for finding in errors))


@functools.cache
def divisors(number: int) -> tuple[int, ...]:
    """All its divisors, from the smallest up."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


def neighbours(value: int, works: Callable[[int], bool], limit: int) -> list[int]:
    """The nearest working values below and above `value`, among the divisors of `limit`."""
    options = [n for n in divisors(limit) if works(n)]
    return [n for n in options if n < value][-1:] + [n for n in options if n > value][:1]


def divisors_near(value: int, whole: int) -> list[int]:
    return neighbours(value, lambda _: True, whole)


def multiples_near(value: int, unit: int) -> list[int]:
    below = value // unit * unit
    return [n for n in (below, below + unit) if n]


def either(values: Iterable[object]) -> str:
    return " or ".join(map(str, values))


def unless_multiple(name: str, value: int, size: int, axes: str) -> Iterator[Finding]:
    """An error if the mesh's `axes` of this size do not divide a dimension that is never padded."""
    if value % size:
        yield error(
            name,
            f"{name} ({value}) is no multiple of the mesh's {axes} ({size}). Use "
            f"{name}={either(multiples_near(value, size))}, or a size of "
            f"{either(divisors_near(size, value))} there.",
        )
