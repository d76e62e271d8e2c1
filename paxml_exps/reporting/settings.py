"""The settings of some runs as text, sorted by whether they differ and whether that matters."""

import collections
import dataclasses
import json
import math
from collections.abc import Sequence

from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.spec import STEPS
from paxml_exps.formats.record import Makeup, RunRecord
from paxml_exps.provenance.comparison import Kind, code_of, differences
from paxml_exps.reporting.reading import ReportedRun

ABSENT = "(absent)"
_UNRECORDED = "(not recorded)"
_FIRST_WEIGHTS, _BATCH = "the first weights", "the global batch"
# Beside attributes, these subjects of the comparison can be what a study is about.
_CHOSEN = (_BATCH, "the tokenizer", "the training data", "the experiment")

Table = dict[str, dict[str, str]]  # The values are by setting, and then by run.


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def as_numbers(texts: Sequence[str]) -> list[float]:
    """Returns nothing unless every text is a finite number."""
    try:
        numbers = [*map(float, texts)]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _differs(by_run: dict[str, str]) -> bool:
    return len(set(by_run.values())) > 1


def _earlier_values(run: ReportedRun) -> dict[str, str]:
    """Says, for each setting that has changed, what it was and for how long."""
    found, record = collections.defaultdict[str, str](str), run.record
    later = [*(period.made_of for period in record.periods[1:]), record]
    for period, following in zip(record.periods, later, strict=False):
        if period.until > run.first_step:  # What came before that is its parent's.
            for each in differences(period.made_of, following.replaced(first_weights=None)):
                found[each.subject] += f"{_text(each.there)} up to step {period.until:,}, then "
    return found


def _first_weights(run: ReportedRun) -> str:
    if run.parent:
        return f"{run.parent.name} at step {run.first_step:,}"
    return str(run.record.first_weights or run.source_of_weights or "random")


def _recorded(run: ReportedRun) -> dict[str, str]:
    record = run.record
    values = run.outcome.attributes | {f"{name} version": v for name, v in record.versions.items()}
    for fields in code_of(record).values():
        values |= {f"the code's {field}": text for field, text in fields.items()}
    return {name: _text(value) for name, value in values.items()}


def _compared(runs: Sequence[ReportedRun]) -> dict[str, tuple[Makeup, Makeup]]:
    """Returns each subject in which the runs differ, with two that differ in it.

    Every run is held against the one with the fullest record, and the fullest of its own class.
    """
    records = sorted((run.record for run in runs), key=lambda record: record.format_version)
    of_class = {record.experiment: record for record in records}
    return {
        each.subject: (other, record)
        for record in records
        for other in (records[-1], of_class[record.experiment])
        for each in differences(other, record)
        if each.kind is not Kind.FIRST_WEIGHTS
    }


def _as_compared(subject: str, record: RunRecord, others: Sequence[Makeup]) -> str:
    """Returns the comparison's own words for what a run has, such as a batch or some data."""
    found = (each for other in others for each in differences(other, record))
    return next((_text(each.here) for each in found if each.subject == subject), _UNRECORDED)


def _start_differs(runs: Sequence[ReportedRun]) -> bool:
    """Weights count by their content, and random ones differ from any checkpoint."""
    if len({bool(run.source_of_weights) for run in runs}) > 1:
        return True
    found = (each for run in runs[1:] for each in differences(runs[0].record, run.record))
    return any(each.kind is Kind.FIRST_WEIGHTS for each in found)


def _following_from_budgets(runs: Sequence[ReportedRun]) -> set[str]:
    """Returns the settings that a budget in tokens has set in every run, so that nobody chose."""
    stated = [run.record.stated or {} for run in runs]
    found = {name for name in stated[0] if all(each.get(name) in BUDGETS for each in stated)}
    has_batches = all(run.record.attributes.get("BATCH_TOKENS") for run in runs)
    return found | {_BATCH} if has_batches else found


def _add_changes(table: Table, runs: Sequence[ReportedRun]) -> list[str]:
    """Puts earlier values before the present ones, and returns the subjects that have any."""
    changed = []
    for run in runs:
        for subject, earlier in _earlier_values(run).items():
            if subject not in table:
                before = [period.made_of for period in run.record.periods]
                table[subject] = {r.name: _as_compared(subject, r.record, before) for r in runs}
            table[subject][run.name] = earlier + table[subject][run.name]
            changed.append(subject)
    return changed


@dataclasses.dataclass(frozen=True)
class Settings:
    deciding: Table  # These differ, and can change a result or were swept.
    others: Table  # These differ too, such as paths, intervals and versions.
    shared: dict[str, str]
    varied: list[str]  # These are those of the deciding settings that the study is about.

    @classmethod
    def of(cls, runs: Sequence[ReportedRun], *, on_same_text: bool) -> "Settings":
        """With `on_same_text`, the validation data differs only in the ids that spell it."""
        recorded = {run.name: _recorded(run) for run in runs}
        names = sorted({name for values in recorded.values() for name in values})
        table = {n: {run: v.get(n, ABSENT) for run, v in recorded.items()} for n in names}
        for subject, both in (compared := _compared(runs)).items():
            if subject not in table:
                table[subject] = {r.name: _as_compared(subject, r.record, both) for r in runs}
        found = [*compared, *_add_changes(table, runs)]
        found = [n for n in found if not (on_same_text and n.startswith("the validation data"))]
        found.sort(key=lambda name: (not name.isupper(), -len(set(table[name].values()))))
        if _start_differs(runs):
            table[_FIRST_WEIGHTS] = {run.name: _first_weights(run) for run in runs}

        swept = [name for run in runs if run.sweep for name in run.sweep.swept]
        differing = {name: values for name, values in table.items() if _differs(values)}
        shared = {n: values[runs[0].name] for n, values in table.items() if n not in differing}
        following = _following_from_budgets(runs) - {*swept}
        found = [*swept, *BUDGETS, *found, STEPS, _FIRST_WEIGHTS]
        in_order = sorted(dict.fromkeys(found), key=following.__contains__)
        deciding = {name: differing.pop(name) for name in in_order if name in differing}
        varied = [name for name in deciding if name in swept and all(run.sweep for run in runs)]
        chosen = [n for n in deciding if n not in following and (n.isupper() or n in _CHOSEN)]
        return cls(deciding, differing, shared, varied or chosen)
