"""Fitting loss against compute, and forecasting from that fit.

For a given exponent the law is linear in its other two constants, so every exponent of a fine grid
is solved exactly. No starting point can then lead the fit astray.
"""

import dataclasses
import math
from collections.abc import Sequence

from paxml_exps.errors import ExpsError
from paxml_exps.sweeps.outcomes import TRAINED, Outcome
from paxml_exps.sweeps.ranking import Ranking

CONFIDENCE = 0.95
FEWEST_POINTS = 4  # three constants, and one more to tell the scatter
LEAST_SPAN = 10  # of the points' compute
_EXPONENTS = (0.005, 2.0, 2000)

Points = Sequence[tuple[float, float]]  # FLOPs, and the loss that they bought


class NoFitError(ExpsError):
    """The points cannot support a fit."""


@dataclasses.dataclass(frozen=True)
class Law:
    """The loss is floor + scale * FLOPs ** -exponent."""

    floor: float
    scale: float
    exponent: float

    def loss(self, flops: float) -> float:
        return self.floor + self.scale * flops**-self.exponent

    def __str__(self) -> str:
        return f"loss = {self.floor:.4g} + {self.scale:.4g} * FLOPs^-{self.exponent:.3g}"


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The loss of one run at `flops`. If the law holds, it is from `low` to `high` 95% of times."""

    flops: float
    eval_log_pplx: float
    low: float
    high: float
    law: Law

    def __str__(self) -> str:
        interval = f"{CONFIDENCE:.0%} interval {self.low:.4f} to {self.high:.4f}"
        return f"{self.eval_log_pplx:.4f} ({interval}) at {self.flops:.3g} FLOPs"


def _least_squares(points: Points) -> tuple[Law, float]:
    """Returns the best law whose floor and scale are not negative, and its squared error."""
    import numpy as np

    flops, losses = np.array(points, float).T
    exponents = np.geomspace(*_EXPONENTS)
    terms = (flops / flops.min()) ** -exponents[:, None]
    centred = terms - terms.mean(1, keepdims=True)
    scales = np.maximum(centred @ losses / (centred**2).sum(1), 0)
    floors = losses.mean() - scales * terms.mean(1)
    scales = np.where(floors < 0, terms @ losses / (terms**2).sum(1), scales)
    floors = np.maximum(floors, 0)
    errors = ((floors[:, None] + scales[:, None] * terms - losses) ** 2).sum(1)
    best = errors.argmin()
    scale = scales[best] * flops.min() ** exponents[best]
    return Law(float(floors[best]), float(scale), float(exponents[best])), float(errors[best])


def _require_support(points: Points) -> None:
    sizes = sorted({flops for flops, _ in points})
    if len(sizes) < FEWEST_POINTS:
        raise NoFitError(
            f"A fit needs losses at {FEWEST_POINTS} amounts of compute, and there are "
            f"{len(sizes)}. Add rungs."
        )
    if (span := sizes[-1] / sizes[0]) < LEAST_SPAN:
        raise NoFitError(
            f"The largest rung has only {span:.2g} times the compute of the smallest, and a fit "
            f"needs {LEAST_SPAN} times. Lower --smallest, or raise --largest."
        )
    if max(points)[1] >= min(loss for flops, loss in points if flops < sizes[-1]):
        raise NoFitError(
            "The largest rung is no better than a smaller one, so the loss does not fall with "
            "compute. The learning rate may be too high for it, or the data too little."
        )


def forecast(points: Points, flops: float) -> Forecast:
    """The interval holds each loss that, as one more point, would pass Student's test of the fit.

    Unlike an interval from the fit's slopes, it follows how little the points say of the floor.
    """
    from scipy import optimize, special

    _require_support(points)
    law, errors = _least_squares(points)
    freedom, middle = len(points) - 3, law.loss(flops)
    limit = errors * (1 + special.stdtrit(freedom, (1 + CONFIDENCE) / 2) ** 2 / freedom) + 1e-12

    def excess(loss: float) -> float:
        return _least_squares([*points, (flops, loss)])[1] - limit

    losses = [loss for _, loss in points]
    low, high = (
        optimize.brentq(excess, middle, end, xtol=1e-5) if excess(end) > 0 else end
        for end in (0.0, 2 * max(losses))
    )
    if high - low > max(losses) - min(losses) and high > min(losses):
        raise NoFitError(
            f"The rungs lie too far from any one law: the loss could be anywhere from {low:.3g} "
            f"to {high:.3g}. Add rungs, or make them larger."
        )
    return Forecast(flops, middle, low, high, law)


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """The largest rung, and what the others alone would have forecast for it."""

    forecast: Forecast
    measured: float

    @property
    def is_missed(self) -> bool:
        return not self.forecast.low <= self.measured <= self.forecast.high

    def __str__(self) -> str:
        return (
            f"Without the largest rung, the others forecast {self.forecast} for it. "
            f"It measured {self.measured:.4f}."
        )


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a ladder says of the full experiment. Without a `forecast`, `problem` says why."""

    forecast: Forecast | None = None
    problem: str | None = None
    held_out: HeldOut | None = None
    caveats: tuple[str, ...] = ()


def _held_out(points: Points) -> HeldOut | None:
    *others, (flops, loss) = sorted(points)
    try:
        return HeldOut(forecast(others, flops), loss)
    except NoFitError:
        return None


def verdict_on(rungs: Sequence[Outcome], full_flops: float) -> Verdict:
    trained = [each for each in rungs if each.state in TRAINED]
    points = [(o.flops, o.loss) for o in trained if o.flops and o.loss is not None]
    caveats = [
        f"{each.name} is left out of the fit: its state is {each.state}."
        for each in rungs
        if each.state not in TRAINED
    ]
    try:
        if len(groups := Ranking.of(trained).groups) > 1 or any(g.by_bytes for g in groups):
            raise NoFitError("The rungs were not validated alike, so their losses differ in kind.")
        found = forecast(points, full_flops)
    except NoFitError as problem:
        return Verdict(problem=f"There is no forecast. {problem}", caveats=tuple(caveats))
    if (held_out := _held_out(points)) and held_out.is_missed:
        caveats.append(
            "The smaller rungs missed the loss of the largest, so the law may not hold here, and "
            "the interval may be too narrow."
        )
    if found.law.floor == 0:
        caveats.append(
            "The rungs show no sign yet of the floor that every loss has, so the forecast is more "
            "likely too low than too high."
        )
    (least, _), (most, _) = min(points), max(points)
    if math.log(full_flops / most) > math.log(most / least):
        caveats.append(
            f"The forecast reaches {full_flops / most:,.0f} times beyond the largest rung, and the "
            f"rungs span only {most / least:,.0f} times."
        )
    return Verdict(found, None, held_out, tuple(caveats))
