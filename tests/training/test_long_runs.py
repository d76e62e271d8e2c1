"""Runs with very many rows in metrics.jsonl."""

import pytest
from helpers import python

SCRIPT = """
import json, pathlib, resource, sys

from paxml_exps.catalog import index
from paxml_exps.cli.app import app
from paxml_exps.training.tracking import trackers

folder, count = pathlib.Path("job"), int(sys.argv[1])
from paxml_exps.training.tracking.job_tracker import JobFolder
tracker = JobFolder(folder, index.built_in()[0])
tracker.start(0, count)
row = dict(loss=1 / 3, learning_rate=1 / 7, tokens_per_second=1e5 / 3, grad_norm=2 / 3)
with (folder / "metrics.jsonl").open("w") as file:
    rest = json.dumps(row | {"skipped_updates": 0})[1:]
    file.writelines(f'{{"step": {step}, {rest}\\n' for step in range(1, count + 1))
tracker.start(count - 2, count)
tracker.finish(trackers.RunState.PREEMPTED, count - 2)
app(["report", str(folder)], standalone_mode=False)
with (folder / "metrics.jsonl").open() as file:
    print(sum(1 for _ in file), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_resuming_and_reporting_a_million_rows_take_little_more_memory_than_ten(tmp_path):
    kilobytes = []
    for count in (10, 1_000_000):
        result = python("-c", SCRIPT, count, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        rows, peak = map(int, result.stdout.split()[-2:])
        assert rows == count - 2
        kilobytes.append(peak)
    print(f"{(kilobytes[1] - kilobytes[0]) / 1000:.0f} MB more")
    assert kilobytes[1] - kilobytes[0] < 300_000
