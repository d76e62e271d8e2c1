"""Counting the collectives and cycles of one step in the text that the TPU's compiler writes."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator

_SHAPE = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
# The metadata of a Pallas kernel has lines that start in the first column, with a brace too.
COMPUTATION = re.compile(
    r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}(?:, execution_thread=.*)?$", re.M
)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|send)"
    r"(-start)?\("
)
_DCN = "DCN transfer"


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    calls: int  # in one step, so once for each turn of the loops around it
    bytes: int  # of the results of those calls, on one device


@functools.cache
def item_bits(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) if bits else 8


def shape_bytes(text: str) -> int:
    """Returns the total size of the arrays that `text` names."""
    total = 0
    for dtype, sizes in _SHAPE.findall(text):
        elements = math.prod(int(size) for size in sizes.split(",") if size)
        total += elements * item_bits(dtype) // 8
    return total


def _turns(condition: str) -> int:
    """JAX's loops count from 0 up to a constant."""
    limits = re.findall(r"32\[\]\S* constant\((\d+)\)", condition)
    return int(limits[0]) if len(limits) == 1 else 1


def _result_bytes(shapes: str, kind: str, is_start: bool) -> int:
    if kind == "all-reduce" or not (is_start or kind == "send"):
        return shape_bytes(shapes)
    # These return their operand and some flags beside the result.
    return max((shape_bytes(shape[0]) for shape in _SHAPE.finditer(shapes)), default=0)


def _lines(program: str) -> Iterator[tuple[str, str, int]]:
    """Yields each instruction of a step, with its computation's name and how often it runs."""
    found = COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}
    pending = [(name, 1) for entry, name, _ in found if entry]
    while pending:
        name, times = pending.pop()
        for line in bodies.get(name, "").splitlines():
            if loop := re.search(r"condition=%([^\s,]+), body=%([^\s,]+)", line):
                pending.append((loop[2], times * _turns(bodies.get(loop[1], ""))))
                continue
            if called := re.search(r"\bcalls=%([^\s,]+)", line):
                pending.append((called[1], times))
            elif " conditional(" in line:  # it counts as its longest branch
                branches = re.findall(r"%([^\s,}]+)", line.partition("_computation")[2])
                pending.append((max(branches, key=lambda b: len(bodies.get(b, ""))), times))
            yield name, line, times


def collectives(program: str) -> list[Collective]:
    """Adds up the collectives by kind, and puts the kind with the most bytes first."""
    calls: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    seen = set()
    for name, line, times in _lines(program):
        if "calls=%" not in line and (match := _COLLECTIVE.search(line)):
            # One that overlaps with other work appears in each fusion that it spans.
            channel = re.search(r"channel_id=\d+", line)
            identity = (channel[0], match[2], times) if channel and "fus" in name else line
            if identity in seen:
                continue
            seen.add(identity)
            kind = _DCN if match[2] == "send" else match[2]
            kind = "reduce-scatter" if name.startswith("all-reduce-scatter") else kind
            calls[kind] += times
            sizes[kind] += times * _result_bytes(match[1], match[2], bool(match[3]))
    return [Collective(kind, calls[kind], size) for kind, size in sizes.most_common()]


def cycles(program: str) -> Iterator[tuple[str, int, int]]:
    """Yields JAX's name for each fusion, its calls in a step and their estimated cycles."""
    for name, line, times in _lines(program):
        if "fused" not in name and (estimate := re.search(r"estimated_cycles\W+(\d+)", line)):
            source = re.search(r'op_name="([^"]*)"', line)
            yield source[1] if source else "", times, times * int(estimate[1])
