"""Two processes on loopback."""

import signal

import pytest
from helpers import losses, run_record, validations
from jobs import Jobs, history, largest_file, wait_for

from paxml_exps.formats.checkpoint_files import CheckpointFiles, note_in

pytestmark = pytest.mark.faults

TWO = {"ICI_MESH_SHAPE": [1, 2, 1], "PERCORE_BATCH_SIZE": 2}
WATCHED = {"EVAL_INTERVAL_STEPS": 0, "CHECKPOINT_EVERY_N_STEPS": 999, "SLOW_HOST_WINDOW_STEPS": 10}


@pytest.mark.parametrize(
    ("each", "in_validation"),
    [
        (0.25, 0.75),
        pytest.param(0.75, 0.5, marks=pytest.mark.slow),
        pytest.param(1.5, 2, marks=pytest.mark.slow),
    ],
)
def test_fractional_batches_validate_as_on_one_process(tmp_path, corpus, each, in_validation):
    devices = 4 if each == 1.5 else 8  # three sequences need hosts of four devices
    settings = {
        "ICI_MESH_SHAPE": [1, devices // 2, 2],
        "PERCORE_BATCH_SIZE": each,
        "PERCORE_EVAL_BATCH_SIZE": in_validation,
        "NUM_TRAIN_STEPS": 2,
    }
    with Jobs(tmp_path, **corpus.settings(), **settings) as jobs:
        for host in jobs.start_two("two", plain=True, devices=devices // 2):
            host.ends_with(0)
        jobs.start("one", plain=True, devices=devices).ends_with(0)
    one, two = validations(tmp_path / "one"), validations(tmp_path / "two")
    assert [row["step"] for row in two] == [0, 2]
    assert {row["eval_tokens"] for row in two} == {corpus.scored_tokens(16)}
    assert two[0]["eval_log_pplx"] == pytest.approx(one[0]["eval_log_pplx"], abs=1e-6)
    assert len({(row["eval_bytes"], row["eval_text"]) for row in one + two}) == 1
    assert two[0]["eval_bits_per_byte"] == pytest.approx(one[0]["eval_bits_per_byte"], abs=1e-5)


def test_a_signal_a_kill_and_a_damaged_shard_on_one_host_lose_nothing(tmp_path, corpus):
    """There is one training file, which the two hosts share out."""
    from corpora import write_json_lines

    for split in ("train", "validation"):
        write_json_lines(tmp_path / f"c4/c4-{split}.00000-of-00001.json", getattr(corpus, split))
    job = tmp_path / "job"
    with Jobs(tmp_path, **corpus.settings(tmp_path / "c4"), **TWO) as jobs:
        # The run to compare with saves by time, which must change none of its figures.
        by_time = ("--set=CHECKPOINT_EVERY_N_STEPS=999", "--set=CHECKPOINT_EVERY_MINUTES=0.001")
        for host in jobs.start_two("whole", *by_time, DELAY=0.3):
            host.ends_with(0)
        saved = CheckpointFiles(tmp_path / "whole").steps().values()
        assert [note_in(each).is_timed for each in saved] == [False, True, False]

        hosts = jobs.start_two(job, "--jax_fully_async_checkpoint", plain=True, HOLD_AT=5)
        with jobs.held(*hosts):
            hosts[1].send_signal(signal.SIGTERM)
        for host in hosts:
            assert "Stopped by SIGTERM on host 1 after step 7" in host.ends_with(75)

        jobs.hold_again()
        hosts = jobs.start_two(job, HOLD_AT=14)
        with jobs.held(*hosts):
            wait_for((job / "checkpoints/checkpoint_00000012").exists, hosts)
            hosts[1].kill()
        assert "Lost contact with another host" in hosts[0].ends_with(75, seconds=200)

        only_host_1_reads = job / "checkpoints/checkpoint_00000012/state/ocdbt.process_1"
        largest_file(only_host_1_reads).write_bytes(b"\0")
        said, _ = (host.ends_with(0) for host in jobs.start_two(job))
        assert "step 12 is damaged" in said and "Resuming from the checkpoint of step 8" in said
        assert "dropping" not in said
        assert history(job) == history(tmp_path / "whole")

        said = jobs.start(job, "--steps", 17, "--accept-changes", devices=2).ends_with(0)
        assert "The number of hosts has changed, so this resume is not exact" in said


def test_a_slow_host_is_named_and_a_healthy_run_raises_no_alarm(tmp_path, corpus):
    settings = {**TWO, **WATCHED, "SLOW_HOST_ACTION": "exit", "NUM_TRAIN_STEPS": 400}
    with Jobs(tmp_path, **corpus.on_store(), **settings) as jobs:
        for host in jobs.start_two("job", second={"SLOW_FROM": 200, "DELAY": 0.3}):
            assert "Stopped by slow host 1" in host.ends_with(75)
    record = run_record(tmp_path / "job")
    [alarm] = [notice for notice in record["notices"] if "slow" in notice["text"]]
    assert alarm["text"].startswith("Host 1 is slow")
    assert 200 < alarm["step"] <= record["step"] <= min(alarm["step"] + 3, 240)
    assert list((tmp_path / "job/checkpoints").glob(f"*{record['step']}"))


def test_a_step_is_dispatched_before_the_last_loss_and_a_hung_host_ends_the_others(
    tmp_path, corpus
):
    """Host 1 never takes step 6, so its loss never exists. Host 0 dispatches step 7 anyway."""
    with Jobs(tmp_path, **corpus.on_store(), **TWO, **WATCHED, HOST_TIMEOUT_SECONDS=20) as jobs:
        hosts = jobs.start_two("job", second={"HOLD_AT": 5}, TELL=1)
        # Whichever host gives up first says so, and the other may only see it go.
        assert "No progress for 20 s" in "".join(host.ends_with(75) for host in hosts)
    dispatched = {path.name for path in tmp_path.glob("dispatched*-[5-9]")}
    assert dispatched == {"dispatched1-5", "dispatched0-5", "dispatched0-6", "dispatched0-7"}
    assert len(losses(tmp_path / "job")) == 5
    assert run_record(tmp_path / "job")["state"] in ("failed", "preempted")


def test_divergence_stops_both_hosts(tmp_path, corpus):
    settings = {**TWO, **WATCHED, "LEARNING_RATE": 1e30, "SPIKE_RECOVERY": False}
    with Jobs(tmp_path, **corpus.on_store(), **settings) as jobs:
        for host in jobs.start_two("job"):
            assert "The loss at step 3 is" in host.ends_with(1)
    assert run_record(tmp_path / "job")["state"] == "diverged"
