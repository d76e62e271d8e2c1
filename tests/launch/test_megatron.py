"""`export megatron`, as far as it can be judged without Megatron."""

import dataclasses
import json
import re
import shutil
import subprocess

import pytest
from helpers import SPECS, invoke, look
from megatron_scripts import CASES, REFUSED, exported, script, sets, started_by

from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Setting, Trait
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron import command as megatron
from paxml_exps.exchange.megatron import model
from paxml_exps.exchange.megatron.translation import Choices

TINY, PIPELINE = "C4SpmdGpt3Tiny", "C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas"
AWKWARD = "a b/'c' \"d\" $HOME `id` \\ é\n# !x"


def fields(*arguments):
    """Flags by name. A bare one is True."""
    words, found = exported(*arguments)["command"], {}
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            found[word[2:].replace("-", "_")] = following.startswith("--") or following
    return found


def differences(*arguments):
    return {d["attribute"]: d["message"] for d in exported(*arguments)["differences"]}


@pytest.mark.short
def test_mlperfs_pipeline_keeps_its_model_layout_batch_and_schedule():
    expected = {
        "nproc_per_node": "8",
        "nnodes": "64",
        "num_layers": "96",
        "hidden_size": "12288",
        "num_attention_heads": "96",
        "ffn_hidden_size": "49152",
        "seq_length": "2048",
        "tensor_model_parallel_size": "8",
        "pipeline_model_parallel_size": "8",
        "global_batch_size": "2048",
        "micro_batch_size": "1",
        "sequence_parallel": True,
        "lr": "2e-05",
        "min_lr": "2e-06",
        "lr_decay_style": "cosine",
        "lr_warmup_iters": "199",
        "lr_decay_iters": "81450",
        "weight_decay": "0.1",
        "clip_grad": "1.0",
        "adam_beta2": "0.95",
        "adam_eps": "1e-08",
    }
    found = fields(PIPELINE)
    assert {name: found.get(name) for name in expected} == expected
    assert not {"failslow_aware", "fp16", "swiglu"} & found.keys()
    assert fields(PIPELINE, "--failslow-aware")["failslow_aware"] is True


@pytest.mark.parametrize("flag", ["--failslow-aware", "--no-fsdp"])
def test_the_flag_that_turns_fsdp_off_is_named(flag):
    name = "C4Spmd16BAdam32Replicas"
    assert "use_megatron_fsdp" not in fields(name, flag)
    [said] = [d for d in exported(name, flag)["differences"] if "are copied" in d["message"]]
    assert said["attribute"] is None and said["message"].startswith(f"{flag} turns FSDP off")
    assert (
        "--fsdp restores" in said["message"] and fields(name, flag, "--fsdp")["use_megatron_fsdp"]
    )


def test_a_llama_keeps_its_layers_and_says_that_its_optimizer_is_lost():
    expected = {
        "num_query_groups": "3",
        "normalization": "RMSNorm",
        "swiglu": True,
        "position_embedding_type": "rope",
        "rotary_base": "1000000",
        "disable_bias_linear": True,
        "attn_logit_softcapping": "50.0",
        "lr_decay_style": "linear",
        "untie_embeddings_and_output_weights": None,
    }
    found = fields("Smol125M")
    assert {name: found.get(name) for name in expected} == expected
    lost = {"OPTIMIZER", "NORMALIZE_GRADIENTS", "SCALE_EMBEDDING", "SOFTMAX_CAP_LOGITS"}
    assert lost <= differences("Smol125M").keys()
    plain = sets(
        OPTIMIZER="adamw", NORMALIZE_GRADIENTS=False, SCALE_EMBEDDING=False, SOFTMAX_CAP_LOGITS=0
    )
    assert not lost & differences("Smol125M", *plain).keys()


@pytest.mark.parametrize("case", CASES)
def test_each_difference_in_parameters_has_its_own_cause(case):
    result = exported(*CASES[case])
    listed = [d for d in result["differences"] if d["params"]]
    assert result["megatron_params"] == result["params"] + sum(d["params"] for d in listed)
    assert not any("not expressed" in d["message"] for d in listed)


@pytest.mark.parametrize("name", [TINY, "SmolTiny", "C4SpmdPipelineAdam", "LmCloudTransformerAdam"])
def test_no_attribute_changes_in_silence(name):
    """Another value changes what is printed, unless `check` says that it has no effect."""
    before, silent = invoke("export", "megatron", name), []
    for attribute, value in SPECS[name].attributes.items():
        if isinstance(value, bool):
            other = not value
        elif isinstance(value, int | float):
            other = value * 2 if value > 0 else 1
        else:
            continue
        if invoke("export", "megatron", name, *sets(**{attribute: other})) == before:
            silent.append(attribute)
    assert silent == []


def with_settings(name, *traits, **values):
    spec = SPECS[name]
    settings = {**spec.settings, **{key: Setting(value, "Mine") for key, value in values.items()}}
    return dataclasses.replace(spec, settings=settings, traits=spec.traits | set(traits))


@pytest.mark.parametrize("name", REFUSED)
def test_todays_models_are_refused_by_what_it_cannot_express(name):
    status, said = invoke("export", "megatron", name)
    assert status == 2
    assert re.search("cannot express .*(ROPE_SCALING|QK_NORM|NUM_EXPERTS|ROTARY_PATTERN)=", said)


def test_an_attribute_that_it_has_never_heard_of_is_not_expressed():
    spec = with_settings(TINY, NUM_MEMORIES=8, NOTE="one\nrm -r two")
    result = megatron.export(CheckedExperiment.by_formula(spec), Choices())
    assert result.not_expressed["NUM_MEMORIES"] == 8
    assert "NUM_MEMORIES=8" in result.script
    assert all(line.startswith("#") for line in result.script.partition("\n\n")[0].splitlines())


def test_a_users_own_code_gets_the_parameters_that_attributes_do_not_explain():
    examined = CheckedExperiment.by_formula(with_settings(TINY, Trait.CUSTOM))
    figures = dataclasses.replace(examined.figures, params=examined.figures.params + 640)
    result = megatron.export(dataclasses.replace(examined, figures=figures), Choices())
    assert [d.params for d in result.differences if "code of its own" in d.message] == [-640]
    figures = dataclasses.replace(figures, schedule=None)
    with pytest.raises(InputError, match="schedule of its own"):
        megatron.export(dataclasses.replace(examined, figures=figures), Choices())


def test_paxs_own_gpt3_has_biases_and_no_cap_whatever_its_attributes_say():
    spec = with_settings(TINY, Trait.UPSTREAM, USE_BIAS=False, SOFTMAX_CAP_LOGITS=30.0)
    examined = dataclasses.replace(CheckedExperiment.by_formula(SPECS[TINY]), spec=spec)
    result = megatron.export(examined, Choices())
    assert result.megatron_params == result.params
    assert not {"USE_BIAS", "SOFTMAX_CAP_LOGITS"} & {d.attribute for d in result.differences}


def test_the_constants_are_those_of_the_real_configs():
    from paxml_exps.lookup.entries import Catalog
    from paxml_exps.recipes import configs

    tasks = {name: Catalog().find(name).load().task() for name in (TINY, "LmCloudSpmdTest")}
    assert tasks[TINY].model.params_init.scale == model.GPT3_INIT_STD
    for name, task in tasks.items():
        found, adam = fields(name), task.train.learner.optimizer
        assert float(found["norm_epsilon"]) == configs.transformer_layer(task).ln_tpl.epsilon
        flags = ("adam_beta1", "adam_beta2", "adam_eps", "weight_decay", "clip_grad")
        assert [float(found[flag]) for flag in flags] == [
            *(adam.beta1, adam.beta2, adam.epsilon),
            *(adam.weight_decay, adam.clip_gradient_norm_to_value),
        ]
        assert ("ADAM_CLIP_THRESHOLD" in differences(name)) == (adam.clip_threshold > 0)


def test_fewer_gpus_keep_the_global_batch_and_the_microbatch():
    smaller = ("C4Spmd16BAdam32Replicas", "--nnodes", 1, "--nproc-per-node", 8)
    whole, found = fields(smaller[0]), fields(*smaller)
    assert (whole["nnodes"], found["nnodes"]) == ("4", "1")
    for name in ("global_batch_size", "micro_batch_size", "lr"):
        assert found[name] == whole[name]
    assert "4 microbatch" in differences(*smaller)["GRADIENT_ACCUMULATION_STEPS"]


def test_the_script_passes_text_as_it_is(tmp_path):
    arguments = (TINY, "--save", AWKWARD, "--data-path", AWKWARD, "--vocab-file", AWKWARD)
    arguments += ("--merge-file", "m", *sets(WANDB_PROJECT=AWKWARD), "--", "--x", AWKWARD)
    command = started_by(script(tmp_path, *arguments))["command"]
    assert command == exported(*arguments)["command"]
    assert command.count(AWKWARD) == 6


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="`make lint` installs shellcheck")
@pytest.mark.parametrize(
    "arguments", [[PIPELINE], [TINY, "--save", AWKWARD]], ids=["nodes", "text"]
)
def test_the_script_passes_shellcheck(tmp_path, arguments):
    subprocess.run(["shellcheck", script(tmp_path, *arguments)], check=True)


def test_one_script_serves_every_node(tmp_path):
    started = started_by(script(tmp_path, PIPELINE), NODE_RANK="5", MASTER_ADDR="head")
    assert started["command"][5:9] == ["--node-rank", "5", "--master-addr", "head"]
    assert started["environment"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_a_dry_run_prints_the_script_and_no_file_is_replaced(tmp_path):
    path = script(tmp_path, TINY)
    written = path.read_text()
    assert invoke("export", "megatron", TINY, "--dry-run", "--out", tmp_path / "no") == (0, written)
    status, said = invoke("export", "megatron", PIPELINE, "--out", path)
    assert (status, path.read_text()) == (2, written)
    assert "exists already" in said
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (json.dumps({"a": 0, "b": 60_000}), "--set VOCAB_SIZE=60032"),
        ("#version: 0.2\na b", "not a vocab.json"),
        ('{"a": Infinity}', "not a vocab.json"),
        ("[1]", "not a vocab.json"),
        ("{}", "not a vocab.json"),
    ],
)
def test_a_vocabulary_that_is_here_is_checked(tmp_path, content, said):
    (tmp_path / "v.json").write_text(content, encoding="utf-8-sig")
    tokenizer = ("--vocab-file", tmp_path / "v.json", "--merge-file", "m.txt")
    status, message = invoke("export", "megatron", TINY, *tokenizer)
    assert status == 2
    assert said in message


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("SmallMlp", "not one of the transformers"),
        ("C4SpmdPipelineAdam --set NUM_LAYERS=25", "NUM_LAYERS"),
        (f"{TINY} --set NUM_TRAIN_EPOCHS=2", "--set NUM_TRAIN_STEPS=N"),
        (f"{TINY} SmolTiny", "Give one NAME"),
        (f"{TINY} --node-rank 1", "1 node(s)"),
        (f"{TINY} --nproc-per-node 8", "both --nnodes and --nproc-per-node"),
        (f"{PIPELINE} --nnodes 2", "both --nnodes and --nproc-per-node"),
        (f"{TINY} --nnodes 1 --nproc-per-node 8", "whole sequences"),
        (f"{TINY} --micro-batch-size 3", "Use 2 or 4"),
        (f"{TINY} --sequence-parallel", "two or more tensor shards"),
        (f"{PIPELINE} --tensor-model-parallel-size 5", "--tensor-model-parallel-size 4 or 8"),
        ("Smol125M --set ICI_MESH_SHAPE=[1,2,2]", "--tensor-model-parallel-size 1."),
        (f"{PIPELINE} --pipeline-model-parallel-size 7", "--pipeline-model-parallel-size 4 or 8"),
        (f"{PIPELINE} --fsdp", "single stage"),
        (f"{TINY} --loss-scale 8", "Add --fp16"),
        (f"{TINY} --fp16 --loss-scale nan", "finite"),
        (f"{TINY} --set LR_COS_MIN_RATIO=2", "LR_COS_MIN_RATIO"),
        (f"{TINY} --data-path a --mock-data", "either"),
        (f"{TINY} --split 90/10", "969,30,1"),
        (f"{TINY} --split 0,1,1", "969,30,1"),
        (f"{TINY} --vocab-file v.json", "Give both"),
        (f"{TINY} --save gs://bucket/run", "file system"),
        (f"{TINY} --out /no/such/folder/train.sh", "Cannot write"),
        (f"{TINY} --out ~no-such-user/train.sh", "Cannot write"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(arguments, said):
    status, message = invoke("export", "megatron", *arguments.split())
    assert status == 2
    assert said in message


def test_it_needs_no_jax(tmp_path):
    result, imported = look("export", "megatron", TINY, cwd=tmp_path)
    assert (result["command"][0], imported) == ("torchrun", False)
