"""Saying early where a start's time goes, and whether the step and memory are as `plan` said."""

import dataclasses
import logging
from collections.abc import Sequence

import jax

from paxml_exps.catalog.spec import Spec
from paxml_exps.planning.estimate import HBM_TOLERANCE, Estimate
from paxml_exps.planning.hardware import GIB
from paxml_exps.training.tracking import hardware_facts
from paxml_exps.training.tracking.clock import duration
from paxml_exps.training.tracking.timeline import Activity, Timeline
from paxml_exps.training.tracking.trackers import Tracker

_log = logging.getLogger(__name__)

_UNSTEADY_STEPS = 2  # the first compiles, and the second may compile small programs beside it
_FEWEST_STEPS = 3
# The report comes once the steady steps have reached one of these numbers and durations.
_ENOUGH = ((20, 30.0), (_FEWEST_STEPS, 180.0))


@dataclasses.dataclass(frozen=True)
class _Pace:
    """These are the mean seconds of a steady step, without saves and validations."""

    devices: float
    input: float
    host: float

    @property
    def seconds(self) -> float:
        return self.devices + self.input + self.host


class FirstMinutes(Tracker):
    """Reports once, from the recorder's thread, so that no step waits for it."""

    def __init__(self, timeline: Timeline, spec: Spec, devices: Sequence[jax.Device]) -> None:
        self._timeline, self._spec, self._devices = timeline, spec, devices

    def start(self, step: int, total: int) -> None:
        self._total = total

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        if not self._timeline.is_open:
            return
        try:
            self._timeline.step_is_done()
            self._report_if_due(step)
        except Exception:  # the run matters more than this account of it
            self._timeline.close()
            _log.debug("The first minutes could not be reported.", exc_info=True)

    def _report_if_due(self, step: int) -> None:
        steps = self._timeline.steps
        if (steady := len(steps) - _UNSTEADY_STEPS) < _FEWEST_STEPS:
            return
        seconds = steps[-1][1] - steps[_UNSTEADY_STEPS - 1][1]
        is_enough = any(steady >= count and seconds >= least for count, least in _ENOUGH)
        if not is_enough and step < self._total:
            return
        self._timeline.close()
        plan = hardware_facts.planned(self._spec, self._devices)
        if not (plan or is_enough):  # a short trial is worth a report only on a pod
            return
        spent = self._timeline.seconds(after=_UNSTEADY_STEPS)
        parts = Activity.STEPPING, Activity.INPUT, Activity.OTHER
        pace = _Pace(*(spent[part] / steady for part in parts))
        self._say_where_the_time_went(step, pace)
        if plan:
            self._compare_step(pace, plan)
            self._compare_memory(plan)

    def _say_where_the_time_went(self, step: int, pace: _Pace) -> None:
        spent = self._timeline.seconds()
        parts = (f"{duration(s)} {part.value}" for part, s in spent.items() if s >= 0.5)
        text = f"The first {duration(sum(spent.values()))}: {', '.join(parts)}."
        if left := self._total - step:
            text += (
                f" At {pace.seconds:.3g} s a step, the remaining {left:,} take "
                f"{duration(left * pace.seconds)}, plus saves and validations."
            )
        _log.info("%s", text)

    def _compile(self, plan: Estimate, *flags: str) -> str:
        command = " ".join(["paxml-exps compile", self._spec.name, plan.target.flags, *flags])
        return f"With this run's settings, `{command}`"

    def _compare_step(self, pace: _Pace, plan: Estimate) -> None:
        least, most = plan.step_seconds_range
        figures = f"`plan`'s {least:.3g} to {most:.3g} s on {plan.target}"
        if least <= pace.seconds <= most:
            _log.info("A step takes %.3g s, which is within %s.", pace.seconds, figures)
            return
        side = "above" if pace.seconds > most else "below"
        _log.warning(
            "A step takes %.3g s, which is %s %s, so the run will cost %.2f times the estimate. %s",
            *(pace.seconds, side, figures, pace.seconds / plan.step_seconds),
            self._cause(pace, plan),
        )

    def _cause(self, pace: _Pace, plan: Estimate) -> str:
        """Names whatever adds most to the estimate."""
        trace = "--set PROFILER_CAPTURE_STEP=10"
        profile = self._compile(plan, "--profile")
        if pace.seconds < plan.step_seconds:
            return f"The estimate is too cautious for this model. {profile} gives a finer one."
        most = max(pace.input, pace.host, pace.devices - plan.step_seconds)
        if most == pace.input:
            return (
                f"The devices wait {pace.input:.3g} s a step for input. Train on a token store "
                "from `paxml-exps data prepare`, kept in the devices' own region."
            )
        if most == pace.host:
            return (
                f"The devices wait {pace.host:.3g} s a step for the host, which may be writing "
                f"summaries. Raise SUMMARY_INTERVAL_STEPS, or record a trace with `{trace}`."
            )
        others = ", or else they wait for a slow host" if plan.target.hosts > 1 else ""
        return (
            f"The devices' own step takes {pace.devices:.3g} s, so the compiled program is likely "
            f"slower than the formulas{others}. {profile} lists its slowest operations, and "
            f"`{trace}` records a trace."
        )

    def _compare_memory(self, plan: Estimate) -> None:
        if not (peak := hardware_facts.peak_bytes(self._devices)):
            return
        least, most = (plan.hbm_bytes * (1 + sign * HBM_TOLERANCE) for sign in (-1, 1))
        side = "above" if peak > most else "below" if peak < least else "within"
        text = (
            f"A device's memory peaks at {peak / GIB:.1f} of "
            f"{plan.target.chip.usable_bytes / GIB:.1f} GiB, which is {side} `plan`'s "
            f"{least / GIB:.1f} to {most / GIB:.1f} GiB."
        )
        if side == "within":
            _log.info("%s", text)
            return
        cause = {
            "above": "The program likely holds buffers that the formulas do not count.",
            "below": "The program likely keeps less than the formulas count, so a larger batch "
            "or less recomputation may fit.",
        }[side]
        _log.warning("%s %s %s shows what fills it.", text, cause, self._compile(plan))
