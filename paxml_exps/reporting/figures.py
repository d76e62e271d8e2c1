"""What a report keeps of metrics.jsonl, which it reads once and never holds whole."""

import array
import bisect
import collections
import math
from typing import NamedTuple

import numpy as np

from paxml_exps.formats.metrics_file import Row
from paxml_exps.formats.record import RunRecord
from paxml_exps.reporting import costs
from paxml_exps.reporting.thinning import Curve

# These are the keys that get a chart, in the page's order.
TITLES = {
    "loss": "Training loss",
    "eval_log_pplx": "Validation loss",
    "eval_bits_per_byte": "Validation bits per byte",
    "eval_dpo_loss": "Validation DPO loss",
    "eval_dpo_margin": "Validation margin",
    "eval_dpo_accuracy": "Validation accuracy",
    "dpo_margin": "Training margin",
    "dpo_accuracy": "Training accuracy",
    "hellaswag_acc_norm": "HellaSwag acc_norm",
    "hellaswag_acc": "HellaSwag acc",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}
_MOST_SKIPS = 200


class Series(NamedTuple):
    """Names a curve. A validation has one for each period, since a restart may change its set."""

    key: str
    dataset: str = ""
    period: int = 0


class Skips(NamedTuple):
    after: int
    by: int
    updates: int


class Figures:
    def __init__(self, record: RunRecord, points: int) -> None:
        self.curves = collections.defaultdict[Series, Curve](lambda: Curve(points))
        self.validations: dict[Series, Row] = {}  # A row of each, on the whole set if any is.
        self.skips = collections.deque[Skips](maxlen=_MOST_SKIPS)
        self.stopwatch = costs.Stopwatch(record)
        self.last_step = 0
        self._ends = [period.until for period in record.periods]
        self._newest: dict[tuple[str, str], Row] = {}
        self._speeds = array.array("f")
        # A branch goes on with its parent's count, which its own rows do not tell.
        self._skipped = None if costs.first_step(record) else (0, 0)

    def _count_skips(self, step: int, count: int) -> None:
        if self._skipped and count > self._skipped[1]:
            self.skips.append(Skips(self._skipped[0], step, count - self._skipped[1]))
        self._skipped = step, count

    def _add_figure(self, key: str, value: float, row: Row) -> None:
        step, is_whole = row["step"], row.get("complete", True)
        series = Series(key)
        if key.startswith("eval_"):
            series = Series(key, row.get("dataset", ""), bisect.bisect_left(self._ends, step))
            if is_whole or series not in self.validations:
                self.validations[series] = row
        elif key == "tokens_per_second":
            if value <= 0 or self.stopwatch.is_setting_up(step):
                return
            self.stopwatch.add(step, value)
            self._speeds.append(value)
        self.curves[series].add(step, value, is_partial=not is_whole)

    def add(self, row: Row) -> Row:
        """Returns the row, so that another reader can follow in the same pass."""
        self.last_step, dataset = row["step"], row.get("dataset", "")
        for key, value in row.items():
            self._newest[key, dataset] = row
            if key in TITLES and isinstance(value, int | float) and math.isfinite(value):
                self._add_figure(key, value, row)
        if (count := row.get("skipped_updates")) is not None:
            self._count_skips(row["step"], count)
        return row

    def last(self, key: str, dataset: str = "") -> Row | None:
        return self._newest.get((key, dataset))

    @property
    def speed(self) -> float | None:
        """Returns the median tokens a second."""
        return float(np.median(self._speeds)) if self._speeds else None
