"""With the real client, offline."""

import json

import pytest
from etils import epath
from helpers import SPECS

from paxml_exps.training.tracking.trackers import HellaSwag, RunState, Summary, Validation
from paxml_exps.training.tracking.wandb_tracker import WandbTracker

pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def away_from_the_users_account(tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def report(folder, steps, state, project="lab"):
    settings = {"WANDB_PROJECT": project, "WANDB_ENTITY": "team", "WANDB_MODE": "offline"}
    tracker = WandbTracker(epath.Path(folder), SPECS["SmallMlp"].overridden(settings), "abc123")
    tracker.start(steps[0] - 1, 9)
    for step in steps:
        tracker.summary(Summary(step, 1 / step, 0.1, 5.0))
    tracker.validation(Validation(steps[-1], 2.0, 7, "set", True, 0.75, 27, "abc"))
    tracker.evaluated(HellaSwag(steps[-1], 8, 0.25, 0.5))
    tracker.finish(state, steps[-1])


def records(path):
    """W&B's file is a LevelDB log: a header, then blocks of records that may be in parts."""
    from wandb.proto import wandb_internal_pb2

    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(parts)
            parts = b""


def test_a_resumed_run_is_the_same_run_and_keeps_the_steps_that_it_repeats(tmp_path):
    report(tmp_path, [1, 2, 3], RunState.PREEMPTED)
    report(tmp_path, [3, 4], RunState.FINISHED)
    found = [r for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for r in records(path)]
    runs = {(r.run.entity, r.run.project, r.run.run_id) for r in found if r.HasField("run")}
    assert runs == {("team", "lab", "abc123")}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in found
        if r.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == [
        (step, 1 / step) for step in (1, 2, 3, 3, 4)
    ]
    assert [row["step"] for row in rows if "set/eval_log_pplx" in row] == [3, 4]
    assert [row["step"] for row in rows if row.get("set/eval_bits_per_byte") == 0.75] == [3, 4]
    assert [row["step"] for row in rows if row.get("hellaswag_acc_norm") == 0.5] == [3, 4]


def test_its_failure_is_a_warning(tmp_path, caplog):
    report(tmp_path, [1, 2], RunState.FINISHED, project="no/such:name")
    assert "training goes on without it" in caplog.text
