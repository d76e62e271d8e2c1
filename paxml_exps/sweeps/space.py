"""The values that a sweep tries. PyGlove, which Pax tunes with, walks and samples them."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paxml_exps import secrecy
from paxml_exps.catalog import overrides
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import SWEEP, Spec
from paxml_exps.errors import InputError

MOST_TRIALS = 1000
_DRAWS_A_TRIAL = 50  # after which a small range of whole numbers counts as used up
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})(:log)?")
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)

Point = dict[str, Any]  # a value for each attribute that is swept
Over = Mapping[str, str | Iterable[object]]  # by attribute: its values, or text as --over takes it


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def at(self, share: float) -> float:
        """Returns the value at that share of the range, cut to four digits so it can be typed."""
        low, high = self.low, self.high + self.is_whole
        value = low * (high / low) ** share if self.is_log else low + (high - low) * share
        if self.is_whole:
            return min(math.floor(value), int(self.high))
        scale = value if self.is_log else high - low
        digits = 3 - math.floor(math.log10(min(scale, high - low)))
        return min(max(round(value, digits), self.low), self.high)


Space = dict[str, list[object] | Range]


def identity(point: Mapping[str, object]) -> str:
    """Returns one text for equal points, whatever their order, and whether they say 1 or 1.0."""
    return json.dumps(json.loads(json.dumps(point), parse_float=_whole_if_it_is), sort_keys=True)


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def from_flags(flags: Iterable[str]) -> dict[str, str]:
    over: dict[str, str] = {}
    for flag in flags:
        name, equals, text = (part.strip() for part in flag.partition("="))
        if not equals:
            raise InputError(
                "--over takes KEY=V1,V2, KEY=LOW..HIGH or KEY=LOW..HIGH:log, such as "
                f"LEARNING_RATE=1e-3,3e-3, not {flag!r}."
            )
        if name in over:
            raise InputError(f"--over names {name} twice. Give all its values at once, as V1,V2.")
        over[name] = text
    return over


def _split(text: str) -> list[str]:
    """Splits at the commas outside brackets and quotes."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def _range(name: str, found: re.Match[str], spec: Spec) -> Range:
    low, high = (overrides.parse([f"{name}={end}"], spec)[name] for end in found.group(1, 2))
    if not all(type(end) in (int, float) for end in (low, high)):
        raise InputError(f"{name} is no number, so it has no range. List its values, as V1,V2.")
    if not low < high:
        raise InputError(f"The range of {name} must rise from LOW to HIGH, unlike {found[0]}.")
    if found[3] and low <= 0:
        raise InputError(f"A logarithmic range starts above 0, and that of {name} starts at {low}.")
    if name in ATTRIBUTES:
        is_whole = not ATTRIBUTES[name].type.accepts(0.5)
    else:
        is_whole = all(type(value) is int for value in (low, high, spec.attributes[name]))
    return Range(low, high, bool(found[3]), is_whole)


def _axis(name: str, given: object, spec: Spec) -> list[object] | Range:
    if name in ("JOB_DIR", SWEEP):
        raise InputError(f"{name} cannot be swept. Each trial gets a folder in the sweep's own.")
    if isinstance(given, str):
        if found := _RANGE.fullmatch(given.strip()):
            return _range(name, found, spec)
        assignments = [f"{name}={text}" for text in _split(given)]
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        assignments = [text for value in given for text in overrides.as_sets({name: value})]
    else:
        assignments = []
    if not assignments:
        raise InputError(
            f"A sweep over {name} takes a list of values, or a range such as '1e-4..1e-2:log', "
            f"not {given!r}."
        )
    values = [overrides.parse([assignment], spec)[name] for assignment in assignments]
    if secrecy.is_secret(name, values):
        raise InputError(
            f"{name} holds a secret, which a sweep would record. Sweep something else."
        )
    return list({identity({name: value}): value for value in values}.values())


def space_of(spec: Spec, over: Over | None, fixed: Sequence[str]) -> Space:
    """Reads `over`, or else the class's SWEEP without the attributes that the user has `fixed`."""
    if both := [name for name in over or () if name in fixed]:
        raise InputError(f"{both[0]} is both swept and set to one value. Keep one of the two.")
    if not over:
        declared = spec.attributes.get(SWEEP) or {}
        if not isinstance(declared, dict):
            raise InputError(
                f"{SWEEP} gives values by attribute, as in {{'LEARNING_RATE': [1e-3, 3e-3]}}, "
                f"not {declared!r}."
            )
        over = {name: given for name, given in declared.items() if name not in fixed}
    if not over:
        raise InputError(
            f"There is nothing to sweep. Pass --over KEY=V1,V2, or give the class a {SWEEP}."
        )
    return {name: _axis(name, given, spec) for name, given in over.items()}


def _proposals(space: Space, draws: int | None, seed: int) -> Iterator[Point]:
    import pyglove as pg

    axes = list(space.items())
    template = pg.List(
        [
            pg.floatv(0.0, 1.0) if isinstance(axis, Range) else pg.oneof(list(range(len(axis))))
            for _, axis in axes
        ]
    )
    found = pg.iter(template) if draws is None else pg.random_sample(template, draws, seed=seed)
    for choices in found:
        yield {
            name: axis.at(choice) if isinstance(axis, Range) else axis[choice]
            for (name, axis), choice in zip(axes, choices, strict=True)
        }


def points(space: Space, trials: int | None, seed: int) -> list[Point]:
    """Returns the whole grid, or up to `trials` distinct draws. More draws begin with the same."""
    size = math.prod(math.inf if isinstance(a, Range) else len(a) for a in space.values())
    if trials is None and size == math.inf:
        raise InputError("A range is drawn from at random. Say how many times, with --trials N.")
    if not 1 <= (count := min(size, size if trials is None else trials)) <= MOST_TRIALS:
        raise InputError(
            f"A sweep has from 1 to {MOST_TRIALS:,} trials, not {count:,}. --trials N draws N "
            "of a large grid."
        )
    seen = set[str]()

    def is_new(point: Point) -> bool:
        known = len(seen)
        seen.add(identity(point))
        return len(seen) > known

    draws = None if count == size else _DRAWS_A_TRIAL * int(count)
    return list(itertools.islice(filter(is_new, _proposals(space, draws, seed)), int(count)))
