"""`make test-hf`: both directions against transformers, which runs in an environment of its own."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from corpora import hugging_face_tokenizer
from exchanging import GPT2, LLAMA, config_of, exported, imported, logits, write_case
from helpers import TINY, command, make, train
from hf_cases import CASES, KEPT, LOGITS
from hf_cases import IDS as LONG_IDS

from paxml_exps.data.store import encoders
from paxml_exps.params import c4, smol
from paxml_exps.recipes.architectures import Pipelined

pytestmark = pytest.mark.hf

IDS = np.random.default_rng(1).integers(0, 200, (4, 16))
ONLINE = {"HF_HUB_OFFLINE": "0", "XLA_FLAGS": ""}
TEXT = (
    "The lighthouse keeper counted 1,204 steps on his way up, as he had every night since 1987. "
    "At the top he wound the clockwork, trimmed the wick, and wrote one line in the log: "
    "wind north-east, sea calm, no ships."
)


@pytest.fixture(scope="module")
def transformers():
    """Calls a function of transformers_side.py."""
    side = [os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name("transformers_side.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(side, env=os.environ | ONLINE, **pipes) as process:

        def call(name, *arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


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
    with np.load(LOGITS) as references:
        np.testing.assert_allclose(np.load(file)[KEPT], references[name], rtol=0, atol=1e-4)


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


@pytest.fixture(scope="module")
def from_the_hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")

    def job_of(model):
        if not (root / model).exists():
            result = command("hf", "import", model, "--out", root / model, cwd=root, **ONLINE)
            assert result.returncode == 0, result.stderr
        return root / model

    return job_of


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
