import json
import re
import shlex

import pytest
from helpers import ROOT, command, invoke, losses

FROZEN = """
from paxml.experiment_registry import register
from paxml.tasks.lm.params import lm_cloud

@register
class Own(lm_cloud.SmallMlp):  # Pax's own MLP, whose loss has no gradient
    pass
"""


def test_an_experiment_with_an_error_fails_before_shrinking_hides_it():
    status, said = invoke("smoke", "C4SpmdPipelineAdam", "--set", "NUM_LAYERS=25")
    assert status == 1
    assert "NUM_LAYERS=24 or 26" in said


@pytest.mark.families
@pytest.mark.parametrize(
    "name",
    [
        "C4SpmdPipelineGpt3AdamMLPerfHPBS8k1024Replicas",
        "LmCloudSpmdPipelineMultislice2BCircular",
        "LmCloudSpmdMultislice2B",
        "C4SpmdAdam",
        "LmCloudTransformerAdam",
        "LargeMlp",
        "Smol125M",
    ],
)
def test_one_of_each_family_passes(tmp_path, name):
    result = command("smoke", name, "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    record = json.loads(result.stdout)
    assert record["passed"]
    assert record["last_loss"] < record["first_loss"]
    assert record["changes"]["MAX_SEQ_LEN"][1] == 32


@pytest.mark.families
def test_a_model_that_does_not_learn_fails(tmp_path):
    (tmp_path / "own.py").write_text(FROZEN)
    result = command("smoke", "Own", "--module", "own", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert result.returncode == 1, result.stderr
    assert "does not learn" in result.stdout


@pytest.mark.slow
def test_the_commands_of_the_tutorial_work(tmp_path):
    page = (ROOT / "docs/first-experiment.md").read_text()
    (tmp_path / "my_experiments.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    scripts = "".join(re.findall(r"(?s)```sh\n(.*?)```", page)).replace("\\\n", "")
    lines = [shlex.split(line) for line in scripts.splitlines()]
    assert {"check", "smoke", "run"} <= {line[1] for line in lines}
    for _, *arguments in lines:
        result = command(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    first, *_, last = losses(tmp_path / "runs/mine")
    assert last < first
