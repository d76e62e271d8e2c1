"""`make test-hf`: both directions against transformers, which runs in an environment of its own."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from corpora import hugging_face_tokenizer
from exchanging import GPT2, LLAMA, TEXT, config_of, exported, imported, logits, write_case
from helpers import ONLINE, TINY, command, make, train
from hf_cases import CASES, KEPT, saved_logits
from hf_cases import IDS as LONG_IDS

import paxml_exps as px
from paxml_exps.data.store import encoders
from paxml_exps.params import c4, smol
from paxml_exps.recipes.architectures import Pipelined

pytestmark = pytest.mark.hf

IDS = np.random.default_rng(1).integers(0, 200, (4, 16))


@pytest.fixture
def assert_same(transformers, tmp_path):
    def check(ours, model, ids):
        unused = transformers("logits", model, np.asarray(ids).tolist(), tmp_path / "logits.npy")
        error = np.abs(ours - np.load(tmp_path / "logits.npy")).max()
        print(f"Largest difference in logits: {error:.1e}, with {Path(model).name}")
        assert error < 1e-3
        assert ours.std() > 0.1
        return unused

    return check


NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
RANDOM_MODELS = {
    "gpt2 untied": GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False},
    "llama with biases": LLAMA | {"attention_bias": True, "tie_word_embeddings": True},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "mixtral": CASES["mixtral"],
    "qwen3_moe": CASES["qwen3_moe"] | {"norm_topk_prob": True},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "vaultgemma": {
        **LLAMA,
        "model_type": "vaultgemma",
        "head_dim": 4,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
}


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_each_family_is_imported_and_exported(transformers, assert_same, tmp_path, name):
    model = tmp_path / "model"
    transformers("make", model, RANDOM_MODELS[name] | NO_TOKENS, "bfloat16", False)
    hugging_face_tokenizer(model / "tokenizer.json")
    ours = logits(job := imported(model, tmp_path / "job"), IDS)
    assert_same(ours, model, IDS)
    out = exported(job, tmp_path / "out")
    assert assert_same(ours, out, IDS) == []
    answer = transformers("tokenize", out, ["!a é"])
    assert answer == {"ids": [[0, 64, 220, 127, 102]], "texts": ["!a é"], "eos": 256}


@pytest.mark.parametrize("name", CASES)
def test_an_export_in_shards_gives_the_stored_logits(transformers, tmp_path, name):
    job = imported(write_case(tmp_path / "model", name), tmp_path / "job")
    out, file = exported(job, tmp_path / "out", max_shard_size="20KB"), tmp_path / "logits.npy"
    assert transformers("logits", out, LONG_IDS.tolist(), file) == []
    np.testing.assert_allclose(np.load(file)[KEPT], saved_logits(name), rtol=0, atol=1e-4)


class Gpt3InStages(Pipelined, c4.C4SpmdGpt3Tiny):
    NUM_STAGES = 2
    CIRCULAR_REPEAT = 2
    ICI_MESH_SHAPE = [2, 1, 1, 2]
    MICROBATCH_SIZE = 2


class SmolInStages(Pipelined, smol.SmolTiny):
    NUM_STAGES = 2
    ICI_MESH_SHAPE = [2, 1, 2, 1]
    MICROBATCH_SIZE = 2


ON_FOUR = {"ICI_MESH_SHAPE": [1, 2, 2]}
COMPLETEP = {"OPTIMIZER": "adamw", "PARAMETRIZATION": "completep", "BASE_NUM_LAYERS": 1}
COMPLETEP |= {"BASE_MODEL_DIMS": 8, "BASE_DIMS_PER_HEAD": 2}
TRAINED = {
    "gpt3": (c4.C4SpmdGpt3Tiny, ON_FOUR, "gpt2"),
    "gpt3 in circular scanned stages": (
        Gpt3InStages,
        {"NUM_LAYERS": 8, "USE_REPEATED_LAYER": True, "COMBINE_QKV": False, "USE_BIAS": False},
        "gpt2",
    ),
    # The caps are low, so that a side without them would be far off.
    "smol": (
        smol.SmolTiny,
        {**ON_FOUR, "ATTEN_LOGIT_CAP": 1.0, "SOFTMAX_CAP_LOGITS": 2.0, "SCHEDULE_FREE": True},
        "vaultgemma",
    ),
    "smol without caps in unrolled stages": (
        SmolInStages,
        {"NUM_LAYERS": 4, "ATTEN_LOGIT_CAP": 0.0, "SOFTMAX_CAP_LOGITS": None, "OPTIMIZER": "adamw"},
        "llama",
    ),
    "gpt3 with its multipliers folded in": (c4.C4SpmdGpt3Tiny, ON_FOUR | COMPLETEP, "gpt2"),
    "smol with its multipliers folded in": (smol.SmolTiny, ON_FOUR | COMPLETEP, "vaultgemma"),
}


@pytest.mark.parametrize("name", TRAINED)
def test_a_model_trained_here_is_exported(transformers, assert_same, corpus, tmp_path, name):
    cls, changes, kind = TRAINED[name]
    settings = {**TINY, **corpus.settings(), "NUM_HEADS": 4, "VOCAB_SIZE": 201}
    settings.update(PERCORE_BATCH_SIZE=1, LEARNING_RATE=0.05, NUM_TRAIN_STEPS=20)
    experiment = make(cls, **settings | changes, EVAL_INTERVAL_STEPS=0)
    job = train(experiment, tmp_path / "job")
    out = exported(job, tmp_path / "out", experiment)
    assert config_of(out)["model_type"] == kind
    assert assert_same(logits(job, IDS, experiment), out, IDS) == []
    answer = transformers("tokenize", out, corpus.validation)
    assert answer == {"ids": corpus.encode(corpus.validation), "texts": corpus.validation, "eos": 1}


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_published_model_gives_its_logits(
    transformers, assert_same, from_the_hub, tmp_path, model
):
    job = from_the_hub(model)
    [ids] = encoders.load_encoder(str(job / "tokenizer.json")).encode([TEXT.encode()], 1)
    assert_same(ours := logits(job, [ids]), model, [ids])
    out = exported(job, tmp_path / "out")
    assert assert_same(ours, out, [ids]) == []
    assert transformers("tokenize", out, [TEXT]) == transformers("tokenize", model, [TEXT])
    assert transformers("tokenize", out, [TEXT])["ids"] == [ids.tolist()]


@pytest.mark.parametrize("name", CASES)
def test_each_family_gives_transformers_greedy_ids_past_its_window(transformers, tmp_path, name):
    job = imported(model := write_case(tmp_path / "model", name), tmp_path / "job")
    prompts = [LONG_IDS[0, :3].tolist(), LONG_IDS[1, :11].tolist()]
    ours = [
        each.ids
        for each in px.open_run(job).generate(*prompts, max_tokens=30, temperature=0).samples
    ]
    theirs = transformers("greedy", model, prompts, 30, 256)
    print(f"{name}: {[*map(len, ours)]} ids, {len({*ours[0], *ours[1]})} of them different")
    assert ours == theirs


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_published_model_gives_transformers_greedy_ids(
    transformers, from_the_hub, tmp_path, model
):
    prompts = [TEXT, "def fibonacci(n):"]
    options = *(f"--prompt={text}" for text in prompts), "--max-tokens=50", "--temperature=0"
    result = command("generate", from_the_hub(model), *options, "--json", cwd=tmp_path, **ONLINE)
    assert result.returncode == 0, result.stderr
    print(samples := json.loads(result.stdout)["samples"])
    encoded = transformers("tokenize", model, prompts)
    theirs = transformers("greedy", model, encoded["ids"], 50, encoded["eos"])
    assert [each["ids"] for each in samples] == theirs


@pytest.mark.skipif(not os.environ.get("HELLASWAG"), reason="HELLASWAG names no file")
def test_gpt2_gets_72_and_62_of_the_first_200_hellaswag_items(from_the_hub, tmp_path):
    file = os.path.abspath(os.environ["HELLASWAG"])
    arguments = from_the_hub("openai-community/gpt2"), "--hellaswag", file, "--items", 200, "--json"
    result = command("eval", *arguments, cwd=tmp_path, **ONLINE)
    assert result.returncode == 0, result.stderr
    print(score := json.loads(result.stdout))
    assert (score["items"], score["shortened"]) == (200, 0)
    right = [round(200 * score["acc"]), round(200 * score["acc_norm"])]
    assert right == pytest.approx([72, 62], abs=1)
