"""The report of a start's first minutes. Of a TPU, only its kind and its memory are made up."""

import logging
import re
import types

import pytest
from helpers import ON_FOUR, SPECS, TINY_GPT, make, run_record, train

from paxml_exps.training.tracking import hardware_facts
from paxml_exps.training.tracking.first_minutes import FirstMinutes
from paxml_exps.training.tracking.timeline import Activity, Timeline

SPEC = SPECS["Llama31_8B"]


def chips(kind="TPU v6 lite", count=16, **stats):
    side = round(count**0.5)
    return [
        types.SimpleNamespace(
            device_kind=kind, coords=divmod(n, side), process_index=0, memory_stats=lambda: stats
        )
        for n in range(count)
    ]


PLAN = hardware_facts.planned(SPEC, chips())


def said(caplog, devices, step=1.0, reading=0.0, host=0.0, total=1000):
    """Plays a start whose host waits for each step. Its times are in planned steps."""
    now = 0.0
    timeline = Timeline(now, lambda: now)
    report = FirstMinutes(timeline, SPEC, devices)

    def spend(activity, seconds):
        nonlocal now
        timeline.turn_to(activity)
        now += seconds

    for activity, seconds in (("STARTING", 40), ("RESTORING", 25), ("SAVING", 9)):
        spend(Activity[activity], seconds)
    report.start(0, total)
    with caplog.at_level(logging.INFO, "paxml_exps"):
        for number in range(1, min(total, 200) + 1):
            spend(Activity.INPUT, reading * PLAN.step_seconds)
            timeline.step_is_dispatched()
            spend(Activity.OTHER, 100 if number == 1 else step * PLAN.step_seconds)
            report.step(number, 1.0, 1.0)
            spend(Activity.OTHER, host * PLAN.step_seconds)
            spend(Activity.VALIDATING, 50 * (number == 10))
    return [(record.levelname, record.getMessage()) for record in caplog.records]


def test_the_hosts_work_counts_only_while_the_devices_are_idle():
    times = iter([1, 2, 3, 4, 5, 10, 12, 15, 16])
    timeline = Timeline(0, lambda: now)
    read, dispatch = lambda: timeline.turn_to(Activity.INPUT), timeline.step_is_dispatched
    done = timeline.step_is_done
    for event in (read, dispatch, read, dispatch, read, done, done, dispatch, done):
        now = next(times)
        event()
    spent = {part.name: seconds for part, seconds in timeline.seconds().items() if seconds}
    assert spent == {"STARTING": 1, "INPUT": 1 + 3, "COMPILING": 8, "STEPPING": 2 + 1}


def test_a_run_as_planned_is_reported_once_and_raises_no_alarm(caplog):
    arrays = PLAN.hbm_bytes // 3
    devices = chips(bytes_in_use=arrays, peak_bytes_in_use=arrays, peak_bytes_reserved=2 * arrays)
    levels, (where, step, memory) = zip(*said(caplog, devices), strict=True)
    assert set(levels) == {"INFO"}
    assert "40 s starting up, 25 s making or restoring the weights, 100 s compiling" in where
    assert "9 s saving, 50 s validating." in where
    assert f"the remaining 978 take {978 * PLAN.step_seconds / 60:.1f} minutes" in where
    assert f"takes {PLAN.step_seconds:.3g} s, which is within" in step and "on v6e-16" in step
    assert f"peaks at {PLAN.hbm_bytes / 2**30:.1f} " in memory and "within" in memory


@pytest.mark.parametrize(
    ("times", "advice"),
    [
        ({"reading": 1}, "2.00 times the estimate. The devices wait .* for input.*data prepare"),
        ({"host": 0.5, "reading": 0.1}, "for the host.*SUMMARY_INTERVAL_STEPS"),
        ({"step": 3, "reading": 1}, "compile Llama31_8B --target v6e-16 --profile"),
        ({"step": 0.5}, "below .* too cautious"),
    ],
)
def test_a_step_outside_the_range_is_a_warning_with_its_cause(caplog, times, advice):
    _, (level, text) = said(caplog, chips(), **times)
    assert level == "WARNING" and re.search(advice, text)


@pytest.mark.parametrize(("factor", "side"), [(1.3, "above"), (0.5, "below")])
def test_so_is_memory(caplog, factor, side):
    level, text = said(caplog, chips(peak_bytes_in_use=factor * PLAN.hbm_bytes))[-1]
    assert level == "WARNING" and side in text and "paxml-exps compile" in text


def test_very_slow_steps_are_reported_after_three(caplog):
    assert "the remaining 995 take" in said(caplog, chips(), step=40)[0][1]


def test_other_devices_get_one_line_and_only_in_a_longer_run(caplog):
    assert said(caplog, chips("cpu"), total=10) == []
    [(level, text)] = said(caplog, chips("cpu"))
    assert level == "INFO" and "plan" not in text


def test_a_fault_in_the_report_does_not_end_the_run(caplog):
    assert len(said(caplog, chips(peak_bytes_in_use="a new format"))) == 2


@pytest.mark.families
def test_a_real_run_that_is_far_slower_than_its_tpu_has_notices(tmp_path, corpus, monkeypatch):
    from paxml_exps.params.c4 import C4SpmdGpt3Tiny

    tpu = chips(count=4, peak_bytes_in_use=2**33)
    planned, peak = hardware_facts.planned, hardware_facts.peak_bytes
    monkeypatch.setattr(hardware_facts, "planned", lambda spec, _: planned(spec, tpu))
    monkeypatch.setattr(hardware_facts, "peak_bytes", lambda _: peak(tpu))
    settings = {**TINY_GPT, **corpus.on_store(), "NUM_TRAIN_STEPS": 8, "EVAL_INTERVAL_STEPS": 0}
    record = run_record(train(make(C4SpmdGpt3Tiny, **ON_FOUR, **settings), tmp_path))
    step, memory = (each["text"] for each in record["notices"] if "`plan`" in each["text"])
    assert "above" in step and "on v6e-4" in step and "peaks at 8.0 " in memory
    assert record["state"] == "finished"
