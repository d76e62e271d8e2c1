"""show, diff, check and golden on the built-in experiments."""

import pytest
from helpers import ROOT, command, invoke, invoke_json, look, python

MLPERF = "C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas"


@pytest.mark.short
def test_show_gives_attributes_their_origins_and_what_follows():
    status, said = invoke("show", MLPERF)
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert status == 0
    assert "MODEL_DIMS 12288 Size175B" in lines
    assert "Mesh 512 device(s): stage=8, replica=1, data=8, mdl=8" in lines
    assert "Pipeline 8 stages x 1 repeat(s), 256 microbatches, bubble 2.7%" in lines
    assert any(line.startswith("2e-05 |") for line in lines)


def test_show_follows_overrides_and_says_what_they_move():
    arguments = ("show", MLPERF, "--set", "PERCORE_BATCH_SIZE=8", "--set", "NUM_LAYERS=48")
    record = invoke_json(*arguments)
    keys = ("global_batch", "learning_rate", "warmup_steps", "decay_end", "params")
    assert [record[key] for key in keys] == [4096, 3e-5, 100, 40725, 87_811_252_224]
    assert (record["attributes"]["NUM_LAYERS"], record["set_by"]["NUM_LAYERS"]) == (48, "--set")
    assert "The warm-up changes from 199 to 100" in invoke(*arguments)[1]


def test_show_saves_a_plot(tmp_path):
    assert invoke("show", MLPERF, "--plot", tmp_path / "rate.png")[0] == 0
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")
    assert invoke("show", MLPERF, "--plot", tmp_path / "rate.png/rate.png")[0] == 2


@pytest.mark.parametrize("ending", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_a_plot(tmp_path, ending):
    arguments = ("show", MLPERF, "--plot", file := tmp_path / f"rate.{ending}")
    assert (invoke(*arguments)[0], invoke(*arguments)[0]) == (0, 0)
    file.write_bytes(other := file.read_bytes().replace(b"paxml-exps", b"some-other"))
    status, said = invoke(*arguments)
    assert (status, "Remove it" in said, file.read_bytes()) == (2, True, other)


def test_show_prints_the_real_configs_and_weights():
    record = invoke_json(
        "show", "C4SpmdPipelineAdam", "--fiddle", "--model", "--set", "NUM_LAYERS=2"
    )
    assert record["config"]["task.model.lm_tpl.vocab_size"] == "32128"
    assert record["config"]["datasets[1].eval_loop_num_batches"] == "-1"
    (up,) = (weight for weight in record["weights"] if weight["name"].endswith("layer1.linear.w"))
    assert (up["shape"], up["sharding"]) == ([2, 2048, 8192], ["stage", "data", "mdl"])
    assert invoke("show", "C4SpmdGpt3Tiny", "--model")[1].split()[-2:] == ["Total", "3,450,624"]


def test_diff_shows_only_what_differs():
    names = ("LmCloudSpmd2B", "LmCloudSpmd2BLimitSteps")
    record = invoke_json("diff", *names)
    assert record["attributes"] == {"NUM_TRAIN_STEPS": {"a": 10_000_000, "b": 300}}
    assert set(record["figures"]) == {"steps", "tokens"}
    assert list(invoke_json("diff", *names, "--fiddle")["config"]) == ["task.train.num_train_steps"]
    assert "No difference in attributes" in invoke("diff", names[0], names[0])[1]
    assert list(invoke_json("diff", MLPERF, MLPERF, "--set", "USE_FP8=1")["attributes"]) == [
        "USE_FP8"
    ]


@pytest.mark.short
def test_check_exits_1_on_an_error_and_2_on_bad_usage(tmp_path):
    assert invoke("check", MLPERF) == (0, f"{MLPERF}: no findings\n")
    assert invoke("check", MLPERF, "--set", "NUM_LAYERS=90")[0] == 1
    (finding,) = invoke_json("check", MLPERF, "--data", tmp_path)["findings"]
    assert (finding["severity"], finding["attribute"]) == ("error", "DATA")
    for arguments in ((), (MLPERF, "--all"), ("Nothing",), (MLPERF, "--set", "NUM_LAYERS=x")):
        assert invoke("check", *arguments)[0] == 2


@pytest.mark.parametrize(
    "arguments", [("show", MLPERF), ("diff", MLPERF, MLPERF), ("check", "--all")]
)
def test_looking_imports_neither_jax_nor_tensorflow(tmp_path, arguments):
    record, slow = look(*arguments, "--set", "WEIGHT_DECAY=0", cwd=tmp_path)
    assert record
    assert not slow


@pytest.mark.parametrize("name", ["show", "check"])
def test_looking_imports_nothing_that_only_runs_and_raw_files_need(corpus, tmp_path, name):
    words = (name, "SmolTiny", "--data", corpus.store)
    result = python("-X", "importtime", "-m", "paxml_exps.cli", *words, cwd=tmp_path)
    imported = {line.rpartition("| ")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "paxml_exps.lookup.entries" in imported
    assert not imported & {"etils", "paxml_exps.formats.record", "paxml_exps.exchange.hf.hf_config"}


def test_the_golden_files_are_fresh():
    result = command("golden", "--check", "--dir", "tests/golden", cwd=ROOT, devices=3)
    assert result.returncode == 0, f"{result.stdout}{result.stderr}\nRun `make generated`."
