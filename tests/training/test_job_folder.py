import pytest
from etils import epath
from helpers import SPECS, metrics, run_record

from paxml_exps.errors import InputError
from paxml_exps.formats.job_folder import move_aside
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import RunState, Summary, Validation


def test_a_resumed_run_repeats_no_step_even_after_a_torn_line(tmp_path):
    folder = JobFolder(tmp_path, SPECS["SmallMlp"])
    folder.start(0, 9)
    for step in (1, 2, 3):
        folder.summary(Summary(step, 1.0, 0.1, 5.0))
        folder.validation(Validation(step, 2.0, 7, "set"))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    folder.start(2, 9)
    folder.summary(Summary(3, float("nan"), 0.1, 5.0))
    folder.finish(RunState.DIVERGED, 3)
    rows = [(row["step"], row["loss"]) for row in metrics(tmp_path, "loss")]
    assert rows == [(1, 1.0), (2, 1.0), (3, None)]
    assert [row["step"] for row in metrics(tmp_path, "eval_tokens")] == [1, 2]
    assert run_record(tmp_path)["experiment"] == "paxml_exps.params.lm_cloud.SmallMlp"


def test_only_a_run_is_moved_aside_and_none_is_lost(tmp_path):
    job = epath.Path(tmp_path / "job")
    for number in (1, 2):
        job.mkdir()
        (job / "run.json").write_text(str(number))
        assert (move_aside(job) / "run.json").read_text() == str(number)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.old-1", "job.old-2"]
    with pytest.raises(InputError, match="no run"):
        move_aside(epath.Path(tmp_path))
