"""A stored rollback and a stored average open as their writer left them."""

import json
import tarfile

import pytest
from helpers import ROOT, losses, make, run_record, train

import paxml_exps as px
from paxml_exps.params import lm_cloud


@pytest.fixture
def expected(tmp_path):
    with tarfile.open(ROOT / "tests/training/fixtures/recovery-v3.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.families
def test_a_resume_passes_over_the_batches_of_a_stored_rollback(tmp_path, expected):
    job = train(make(lm_cloud.LmCloudSpmdTest, **expected["settings"]), tmp_path / "job")
    record = run_record(job)
    assert [event["kind"] for event in record["spikes"]] == ["rollback"]
    assert record["starts"][-1]["step"] == record["spikes"][0]["to_step"]
    assert losses(job) == pytest.approx(expected["losses"], rel=1e-5)


def test_a_stored_average_has_its_weights_and_names_its_parts(tmp_path, expected):
    mean = px.open_run(tmp_path / "mean")
    sums = {name: weight.sum() for name, weight in mean.weights().items()}
    assert sums == pytest.approx(expected["sums"], abs=1e-4)
    assert [part["step"] for part in mean.record["averaged"]["checkpoints"]] == [24, 28]
