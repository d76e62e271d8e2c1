"""Prints the best constants for planning/memory.py and planning/timing.py.

Memory's come from calibration.jsonl, and time's from Pax's published runs. After changing a
constant or a formula of memory, move held_out.jsonl into calibration.jsonl and draw a new one.
"""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scipy import optimize

from paxml_exps.planning import memory, timing
from tools import published
from tools.evidence import read_cases

_FAR_TOO_LARGE = 2  # times the capacity: there the size no longer matters


def _solve(start: Any, errors: Callable[[Any], list[float]], scale: float) -> None:
    found = optimize.least_squares(
        lambda values: errors(type(start)(*values)),
        dataclasses.astuple(start),
        bounds=(0, math.inf),
        loss="soft_l1",
        f_scale=scale,
        diff_step=1e-3,
    )
    for (name, now), best in zip(vars(start).items(), found.x, strict=True):
        print(f"{type(start).__name__}.{name}: {best:.2f} (now {now})")


def main() -> None:
    sized = [
        (case.estimate(), case.compiled.hbm_bytes)
        for case in read_cases(Path(__file__).with_name("calibration.jsonl"))
        if case.compiled and case.compiled.hbm_bytes < _FAR_TOO_LARGE * case.compiled.capacity_bytes
    ]
    timed = [(row.case.estimate(), row.mfu) for row in published.PAX]

    def memory_errors(copies: memory.Copies) -> list[float]:
        parts = ((memory.hbm_parts(e.work, e.target, copies), size) for e, size in sized)
        return [math.log(sum(each.values()) / size) for each, size in parts]

    def mfu_errors(fit: timing.Fit) -> list[float]:
        return [
            dataclasses.replace(e, step_parts=timing.step_parts(e.work, e.target, fit)).mfu_palm
            - mfu
            for e, mfu in timed
        ]

    _solve(memory.FITTED, memory_errors, 0.1)
    _solve(timing.FITTED, mfu_errors, 1)


if __name__ == "__main__":
    main()
