"""Each exported script before torchrun and Megatron themselves. `make test-megatron` runs these."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import invoke_json
from megatron_scripts import CASES, TRANSFORMERS, exported, script, started_by

from paxml_exps.catalog.attributes import COSINE, EXPONENTIAL
from paxml_exps.lookup.entries import Catalog

pytestmark = pytest.mark.megatron


def schedule_of(case):
    name, *words = map(str, CASES[case])
    values = [value for flag, value in zip(words, words[1:], strict=False) if flag == "--set"]  # noqa: RUF007
    return Catalog().find(name, values).examine().figures.schedule


def steps_of(schedule):
    end = max(schedule.decay_end, 2 * schedule.warmup_steps)
    return [0, 1, schedule.warmup_steps, schedule.decay_start, *(end * i // 20 for i in range(23))]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    asked = {
        case: started_by(script(folder, *words)) | {"steps": steps_of(schedule_of(case))}
        for case, words in CASES.items()
    }
    (folder / "asked.json").write_text(json.dumps(asked))
    judge = Path(__file__).with_name("megatron_judge.py")
    python = os.path.abspath(os.environ["MEGATRON_PYTHON"])
    result = subprocess.run(
        [python, judge, "asked.json", "answered.json"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads((folder / "answered.json").read_text())


def accepted(verdicts, case):
    assert "error" not in verdicts[case], verdicts[case]["error"]
    return verdicts[case]


@pytest.mark.parametrize("case", CASES)
def test_its_model_has_our_parameters_and_the_listed_differences(verdicts, case):
    ours = exported(*CASES[case])
    listed = sum(difference["params"] for difference in ours["differences"])
    assert accepted(verdicts, case)["params"] == ours["megatron_params"] == ours["params"] + listed


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_it_finds_our_layout_and_batch(verdicts, name):
    args, shown = accepted(verdicts, name)["args"], invoke_json("show", name)
    axes = shown["mesh_axes"] or {"replica": 8, "data": 1, "mdl": 1}
    assert args["data_parallel_size"] == axes["replica"] * axes["data"]
    assert args["tensor_model_parallel_size"] == axes["mdl"]
    assert args["pipeline_model_parallel_size"] == axes.get("stage", 1)
    repeats = shown["attributes"].get("CIRCULAR_REPEAT", 1)
    assert (args["virtual_pipeline_model_parallel_size"] or 1) == repeats
    batch = shown["global_batch"] or 8 * shown["attributes"]["PERCORE_BATCH_SIZE"]
    assert args["global_batch_size"] == batch
    at_once = args["micro_batch_size"] * args["data_parallel_size"]
    passes = shown["attributes"]["GRADIENT_ACCUMULATION_STEPS"]
    assert batch == at_once * passes * (shown["microbatches"] or 1)


@pytest.mark.parametrize("case", [case for case in CASES if case != "fraction"])
def test_its_rates_are_ours_or_as_far_off_as_listed(verdicts, case):
    ours = schedule_of(case)
    theirs = zip(steps_of(ours), accepted(verdicts, case)["rates"], strict=True)
    gaps = {step: abs(rate - ours.rate(step)) / ours.peak for step, rate in theirs}
    said = " ".join(d["message"] for d in exported(*CASES[case])["differences"])
    allowed = 0
    if ours.kind == EXPONENTIAL:
        listed = float(re.search(r"up to ([\d.]+)% of the peak", said)[1]) / 100
        assert max(gaps.values()) == pytest.approx(listed, abs=0.002)
        allowed = listed + 0.0005  # it is rounded
    elif "one step earlier" in said:
        assert ours.kind == COSINE
        allowed = 1.6 / (ours.decay_end - ours.decay_start)  # the cosine's steepest step
    for step, gap in gaps.items():
        assert gap <= (allowed if ours.warmup_steps < step < ours.decay_end else 0) + 1e-9, step


def test_every_option_arrives(verdicts):
    verdict = accepted(verdicts, "every-option")
    launch = {"nproc_per_node": "4", "nnodes": "4", "node_rank": 3, "master_addr": "head"}
    assert (launch | {"master_port": 6000}).items() <= verdict["torchrun"].items()
    expected = {
        "micro_batch_size": 4,
        "sequence_parallel": True,
        "use_megatron_fsdp": False,
        "distributed_backend": "gloo",
        "fp16": True,
        "loss_scale": 1024,
        "eval_iters": 7,
        "data_path": ["my data/c4_text"],
        "split": "949,50,1",
        "mock_data": False,
        "vocab_file": "vocab.json",
        "merge_file": "merges.txt",
        "log_throughput": True,
        "save": "./-out",
        "load": "in",
        "data_parallel_size": 4,
    }
    assert {name: verdict["args"][name] for name in expected} == expected
    assert accepted(verdicts, "fraction")["args"]["lr_warmup_fraction"] == 0.5
