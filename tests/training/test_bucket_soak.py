"""Two processes on the stand-in bucket, through 20 faults."""

import random
import signal
import time

import pytest
from bucket import contents
from helpers import metrics, run_record
from jobs import Jobs, history, wait_for

from paxml_exps import storage
from paxml_exps.formats.checkpoint_files import CheckpointFiles

pytestmark = pytest.mark.faults

SETTINGS = {
    "ICI_MESH_SHAPE": [1, 2, 1],
    "PERCORE_BATCH_SIZE": 2,
    "CHECKPOINT_EVERY_N_STEPS": 2,
    "CHECKPOINT_MAX_TO_KEEP": 2,
    "EVAL_INTERVAL_STEPS": 8,
    "EVAL_AT_START": False,
    "EVAL_STEPS": 2,
    "TARGET_LOG_PPLX": None,
}
# A request that shows the run to be in that phase.
PHASES = {
    "fresh": "rewriteTo|DELETE .*job/(checkpoints|summaries)",
    "restore": r"GET .*checkpoint_\d+/state/.*alt=media",
    "save": r"POST .*name=job/checkpoints/(?!.*/deleted)",
    "prune": r"POST .*unfinished/deleted",
}
# The faults of each start. A burst leaves it running, and a signal ends it.
STARTS = [
    [("fresh", 503), ("fresh", signal.SIGKILL)],
    [("fresh", signal.SIGTERM)],
    [("save", 429), ("save", signal.SIGKILL)],
    [("save", 503), ("prune", signal.SIGKILL)],
    [("restore", signal.SIGKILL)],
    [("restore", 503), ("prune", 429), ("save", signal.SIGTERM)],
    [("restore", 429), ("prune", 503), ("save", signal.SIGKILL)],
    [("restore", signal.SIGTERM)],
    [("save", 503), ("prune", signal.SIGTERM)],
    [("save", 429), ("prune", 503), ("prune", signal.SIGKILL)],
]


@pytest.mark.slow
def test_20_faults_at_random_moments_lose_nothing(bucket, corpus, tmp_path):
    assert sum(map(len, STARTS)) == 20
    job, moments = bucket / "job", random.Random(0)
    earlier = {f"checkpoints/checkpoint_00000009/state/{n}": bytes([n]) for n in range(250)}
    earlier["run.json"] = b"of the earlier run"
    storage.in_parallel(lambda name: (storage.at(job) / name).write(earlier[name]), earlier)
    bucket.set(delay=0.03)

    with Jobs(tmp_path, **corpus.on_store(), **SETTINGS) as jobs:
        for faults in STARTS:
            bucket.forget_requests()
            hosts = jobs.start_two(job, "--steps", 9999, *["--fresh"] * (faults[0][0] == "fresh"))
            for phase, fault in faults:
                wait_for(lambda phase=phase: bucket.requests(PHASES[phase]), hosts, 200)
                time.sleep(moments.uniform(0, 0.3 if phase == "save" else 0.05))
                if fault in (503, 429):
                    bucket.fail(fault, seconds=(seconds := moments.uniform(0.5, 2)))
                    time.sleep(seconds)
                    bucket.forget_requests()
            victims = moments.choice([hosts[:1], hosts[1:], hosts])
            for host in hosts if phase == "fresh" else victims:
                host.send_signal(fault)
            if fault == signal.SIGTERM and phase != "fresh":
                for host in hosts:
                    host.ends_with(75)
            for host in hosts:  # as a scheduler ends what is left of a job
                host.wait(1)
                host.kill()
                host.wait()
        assert b"Beginning step" in storage.at(f"{job}/train.host1.log").read()

        reached = max(CheckpointFiles(storage.at(job)).steps())  # run.json lags after a kill
        steps = ("--steps", (reached // 8 + 2) * 8)
        for folder in (job, "whole"):
            for host in jobs.start_two(folder, *steps):
                host.ends_with(0)

    bucket.set(delay=0)
    copy = bucket.download("job", tmp_path / "copy")
    assert [row["step"] for row in metrics(copy, "loss")] == list(range(1, steps[1] + 1))
    assert history(copy) == history(tmp_path / "whole")
    assert contents(f"{job}.old-1") == earlier and not storage.at(f"{job}.old-2").exists()
    assert not (copy / "set-aside").exists()
    kept = [
        sorted(p.name for p in (f / "checkpoints").iterdir()) for f in (copy, tmp_path / "whole")
    ]
    assert kept[0] == kept[1]
    print(f"{steps[1]} steps, from {[start['step'] for start in run_record(copy)['starts']]}")
