"""Runs whose job folder is on the stand-in bucket, against each of Cloud Storage's rules."""

import gzip
import json
import tarfile
from pathlib import Path

import pytest
from bucket import contents
from helpers import TINY, command, invoke, losses, make, run_record, train
from jobs import history

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import checkpoint_files
from paxml_exps.params import c4, lm_cloud
from paxml_exps.storage import mirror, retrying
from paxml_exps.training.evaluation import scoring
from paxml_exps.training.tracking.trackers import Tracker

pytestmark = pytest.mark.families

FIXTURES = Path(__file__).with_name("fixtures")


def stored(name, folder):
    """fixtures/write.py made these. They are never written again."""
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def tiny(expected, **more):
    return make(lm_cloud.LmCloudSpmdTest, **{**expected["settings"], **more})


@pytest.mark.parametrize("name", ["job-v1", "job-v2", "job-v3", "stock-1.4.0"])
def test_a_stored_folder_resumes_from_a_bucket_with_the_losses_that_its_writer_got(
    name, bucket, tmp_path
):
    expected = stored(name, tmp_path)
    job = bucket.upload(tmp_path / "job", "job")
    before = contents(f"{job}/checkpoints")
    keeping_one = {"CHECKPOINT_MAX_TO_KEEP": 1, "CHECKPOINT_EVERY_N_STEPS": 1}
    train(tiny(expected, **keeping_one), job)
    copy = bucket.download("job", tmp_path / "copy")
    assert losses(copy) == pytest.approx(expected["losses"], abs=1e-5)
    assert run_record(copy)["starts"][-1]["step"] == 3
    assert contents(f"{job}/checkpoints").items() >= before.items()
    assert 5 not in checkpoint_files.CheckpointFiles(job).steps()
    notices = " ".join(notice["text"] for notice in run_record(copy)["notices"])
    assert ("not verified" in notices) == name.startswith("stock")
    if name == "job-v1":  # the uploaded one, and one that came back to a disk
        for place, step in [(job, 3), (str(copy), 6)]:
            [score] = scoring.evaluate(
                tiny(expected), *checkpoint_files.find_checkpoint(place, step), None
            )
            rows = [row for row in history(copy) if row["step"] == step and "dataset" in row]
            assert score.eval_log_pplx == pytest.approx(rows[0]["eval_log_pplx"], abs=1e-5)


def test_an_outage_during_a_restore_moves_and_cuts_nothing(bucket, tmp_path, monkeypatch):
    expected = stored("job-v2", tmp_path)
    before = contents(job := bucket.upload(tmp_path / "job", "job"))
    monkeypatch.setenv(retrying.VARIABLE, "0")
    for pattern in ("metadata/metadata", "/d/"):
        bucket.fail(503, f"GET .*{pattern}")
        bucket.set(seconds_between_writes=0)
        with pytest.raises(storage.UnavailableError, match="Nothing is damaged") as raised:
            train(tiny(expected), job)
        bucket.heal()
        assert raised.value.exit_status == 75
        now = contents(job)
        assert now.keys() >= before.keys()
        assert all(now[name] == before[name] for name in before if not name.endswith(".txt"))


def test_a_checkpoint_that_was_uploaded_gzipped_is_not_taken_for_damaged(bucket, tmp_path):
    expected = stored("job-v2", tmp_path)
    for name, content in contents(tmp_path / "job").items():
        bucket.put_gzipped(f"job/{name}", gzip.compress(content))
    with pytest.raises(InputError, match="Content-Encoding gzip, which TensorStore"):
        train(tiny(expected), bucket / "job")
    assert not storage.at(bucket / "job/set-aside").exists()


def test_training_waits_for_no_write_and_loses_no_row_that_the_bucket_refused(
    bucket, tmp_path, monkeypatch
):
    """At first no checkpoint can be committed, and then none deleted. No row ever gets through."""
    expected, job, seen = stored("job-v2", tmp_path), bucket / "job", {}

    class Watcher(Tracker):
        def step(self, step, *_):
            seen[step] = storage.at(f"{job}/checkpoints").children().keys()
            if step == 2:
                assert checkpoint_files.CheckpointFiles(job).steps() == {}
                bucket.heal(503)
                bucket.fail(503, "DELETE .*checkpoint_00000002/commit")
            if step == 10:
                bucket.heal(503)

    monkeypatch.setattr(mirror, "SECONDS_BETWEEN_ROUNDS", 0.5)
    bucket.fail(403, "POST .*(metrics.jsonl|tfevents)")
    bucket.fail(503, "POST .*commit_success")
    every_two = {"CHECKPOINT_MAX_TO_KEEP": 1, "CHECKPOINT_EVERY_N_STEPS": 2}
    experiment = tiny(expected, **every_two, NUM_TRAIN_STEPS=10)
    trackers = experiment.trackers
    experiment.trackers = lambda folder: [*trackers(folder), Watcher()]
    train(experiment, job)
    assert "checkpoint_00000002" in seen[10]
    assert list(checkpoint_files.CheckpointFiles(job).steps()) == [0, 10]
    assert not storage.at(f"{job}/metrics.jsonl").exists()
    bucket.heal()
    train(tiny(expected, **every_two, NUM_TRAIN_STEPS=11), job)
    copy = bucket.download("job", tmp_path / "copy")
    assert len(losses(copy)) == 11
    assert losses(copy)[:6] == pytest.approx(expected["losses"], abs=1e-5)
    assert list(copy.glob("summaries/train/*tfevents*"))


@pytest.mark.parametrize("cut", ["rewriteTo", "DELETE .*checkpoint"])
def test_fresh_that_is_cut_short_splits_no_run(bucket, tmp_path, cut):
    expected = stored("job-v1", tmp_path)
    before = contents(job := bucket.upload(tmp_path / "job", "job"))
    bucket.set(seconds_between_writes=0)
    bucket.fail(403, cut, skip=5)
    with pytest.raises(storage.ForbiddenError):
        tiny(expected).claim(job, fresh=True)
    bucket.heal()
    for arguments in (["eval", job], ["report", job, "--out", tmp_path]):
        assert "--fresh was cut short" in invoke(*arguments)[1]
    (experiment := tiny(expected)).claim(job)  # as a launcher starts it again
    experiment.release()
    assert (contents(job), contents(f"{job}.old-1")) == ({}, before)


def test_a_missing_or_forbidden_bucket_is_refused_at_once(bucket, tmp_path):
    run = ["run", "LmCloudSpmdTest", "--job-dir"]
    result = command(*run, "gs://no-such-bucket/job", cwd=tmp_path)
    assert (result.returncode, "gs://no-such-bucket does not exist" in result.stderr) == (2, True)
    bucket.fail(403)
    result = command(*run, bucket / "job", cwd=tmp_path)
    assert (result.returncode, "is denied" in result.stderr) == (2, True)
    assert len(bucket.requests()) == 2  # for its record, and for the right to write
    for arguments in (["eval", bucket / "job"], ["report", bucket / "job", "--out", tmp_path]):
        status, said = invoke(*arguments)
        assert (status, "is denied" in said) == (2, True)
    with pytest.raises(InputError, match="does not exist"):  # as under plain paxml.main
        make(lm_cloud.LmCloudSpmdTest).claim("gs://no-such-bucket/job")
    assert list(tmp_path.iterdir()) == []


def test_federated_credentials_are_refused_before_the_run_starts(
    bucket, corpus, tmp_path, monkeypatch
):
    tfds = bucket.upload(corpus.tfds, "tfds")
    (key := tmp_path / "key.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    refusal = "type external_account, with which TensorStore and TensorFlow cannot"
    status, said = invoke("run", "LmCloudSpmdTest", "--job-dir", bucket / "job")
    assert (status, refusal in " ".join(said.split())) == (2, True)
    with pytest.raises(InputError, match=refusal):  # as under plain paxml.main
        make(lm_cloud.LmCloudSpmdTest).claim(bucket / "job")
    assert contents(bucket / "job") == {}
    settings = {**TINY, "ICI_MESH_SHAPE": [1, 4, 1], "TOKENIZER": str(corpus.tokenizer)}
    with pytest.raises(InputError, match=refusal):
        make(c4.C4SpmdGpt3Tiny, **settings, DATA=tfds).validate()


def test_report_reads_and_writes_a_bucket(bucket, tmp_path, monkeypatch):
    stored("job-v2", tmp_path / "stored")
    monkeypatch.chdir(tmp_path)
    job = bucket.upload(tmp_path / "stored/job", "job")
    assert invoke("report", job, "--out", job)[1].endswith(f"\nWrote {job}/report.html\n")
    assert b"Gradient norm" in storage.at(f"{job}/report.html").read()
    assert invoke("report", job, "--out", "s3://elsewhere/page.html")[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["stored"]
