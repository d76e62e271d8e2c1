"""What a pod does to a run, done to real processes."""

import random
import signal
import subprocess
import time

import pytest
from helpers import command, metrics, run_record, validations
from jobs import Jobs, history, wait_for

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def one(tmp_path_factory, corpus):
    with Jobs(tmp_path_factory.mktemp("one"), **corpus.settings()) as jobs:
        jobs.start("whole").ends_with(0)
        yield jobs


def test_ctrl_c_and_kill_under_plain_paxml_main(one):
    """In new interpreters, so the stream is saved and restored with tf.data's own defaults."""
    host = one.start("job", plain=True, forked=False, HOLD_AT=5)
    with one.held(host):
        before = (one.root / "job/model_params.txt").stat().st_mtime_ns
        said = one.start("job", plain=True).ends_with(2)
        assert "Another run is using" in said and "Traceback" not in said
        assert (one.root / "job/model_params.txt").stat().st_mtime_ns == before
        host.send_signal(signal.SIGINT)
    assert "Stopped by SIGINT after step 6" in host.ends_with(75)

    one.hold_again()
    host = one.start("job", plain=True, forked=False, HOLD_AT=11)
    with one.held(host):
        wait_for((one.root / "job/resume/8/host-0.json").exists, [host])
        wait_for((one.root / "job/checkpoints/checkpoint_00000008").exists, [host])
        host.kill()
    one.hold_again()
    said = one.start("job", forked=False).ends_with(0)
    assert "The last start was killed" in said
    assert "Resuming from the checkpoint of step 8" in said
    assert "dropping" not in said
    assert history(one.root / "job") == history(one.root / "whole")


def test_a_full_disk_fails_in_a_line_and_the_run_resumes(one):
    disk = one.root / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk takes root")
    try:
        host = one.start(disk / "job", HOLD_AT=10)
        with one.held(host), pytest.raises(OSError, match="No space"):
            wait_for((disk / "job/checkpoints/checkpoint_00000008").exists, [host])
            wait_for((disk / "job/resume/8/host-0.json").exists, [host])
            (disk / "filler").write_bytes(bytes(200 << 20))
        said = host.ends_with(1)
        assert "is full" in said and "Traceback" not in said
        (disk / "filler").unlink()
        one.hold_again()
        assert "Resuming from the checkpoint of step 8" in one.start(disk / "job").ends_with(0)
        assert history(disk / "job") == history(one.root / "whole")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_divergence_exits_1_under_plain_paxml_main(tmp_path, corpus):
    with Jobs(tmp_path, **corpus.on_store(), LEARNING_RATE=1e30, SPIKE_RECOVERY=False) as jobs:
        said = jobs.start("job", plain=True).ends_with(1)
    assert "Error: The loss at step 3 is" in said and "Traceback" not in said
    assert run_record(tmp_path / "job")["state"] == "diverged"


def test_eval_rebuilds_the_experiment_from_the_job_folder(one, corpus):
    one.start("set", "--set", "HIDDEN_DIMS=8", "--steps", 2, "--data", corpus.store).ends_with(0)
    result = command("eval", "set", "--json", cwd=one.root, PAXML_EXPS_DATA="demo")
    assert result.returncode == 0, result.stderr
    assert f'"eval_log_pplx": {validations(one.root / "set")[-1]["eval_log_pplx"]}' in result.stdout


@pytest.mark.slow
def test_soak_of_20_kills_at_random_moments(one):
    """Most kills fall among steps, validations and checkpoints, and every fifth in the start-up."""
    job, moments = one.root / "soak", random.Random(0)

    def rows():
        return (job / "metrics.jsonl").read_text().count("\n") if job.exists() else 0

    def starts():
        return len(run_record(job)["starts"]) if (job / "run.json").exists() else 0

    start_up, longer = 0.0, ("--steps", 999, "--set", "CHECKPOINT_EVERY_N_STEPS=2")
    for kill in range(20):
        before, began = starts(), time.monotonic()
        host = one.start(job, *longer)
        if kill % 5 == 4:
            time.sleep(moments.uniform(0.3, 1) * start_up)
        else:
            wait_for(lambda before=before: starts() > before, [host])
            start_up, wanted = time.monotonic() - began, rows() + moments.randint(1, 7)
            wait_for(lambda wanted=wanted: rows() >= wanted, [host])
            time.sleep(moments.uniform(0, 0.4))
        host.kill()
        host.ends_with(-signal.SIGKILL)
    steps = (run_record(job)["starts"][-1]["step"] // 4 + 5) * 4
    one.start(job, "--steps", steps).ends_with(0)
    one.start("long", "--steps", steps, "--set", "CHECKPOINT_EVERY_N_STEPS=999").ends_with(0)
    assert [row["step"] for row in metrics(job, "loss")] == list(range(1, steps + 1))
    assert history(job) == history(one.root / "long")
    assert not any("dropping" in notice["text"] for notice in run_record(job)["notices"])
