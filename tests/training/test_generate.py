"""What a trained model writes: in its run, on command, in Pax's own mode and for the harness."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import pytest
from corpora import hugging_face_tokenizer, write_json_lines
from helpers import (
    ONE_LAYER,
    SPECS,
    forked,
    invoke,
    invoke_json,
    make,
    metrics,
    run_record,
    train,
)

import paxml_exps as px
from paxml_exps.catalog import checks
from paxml_exps.errors import InputError
from paxml_exps.formats import job_folder
from paxml_exps.formats.record import RunRecord
from paxml_exps.lookup.stored_run import find_run
from paxml_exps.params import c4, lm_cloud
from paxml_exps.training.evaluation import codec, harness_requests, scoring, task_scores
from paxml_exps.training.evaluation.generation import Generator
from paxml_exps.training.evaluation.sampling import Sampling

TEXT, CONTEXT = "abcdefghij", 40  # the only document, which the model learns by heart
BOS, EOS = 0, 256  # BOS is "!"
PROMPTS = ["", "abc"]
SETTINGS = {
    **ONE_LAYER,
    "VOCAB_SIZE": 260,
    "MAX_SEQ_LEN": CONTEXT,
    "TRAINABLE_PE_MAX_SEQ_LEN": CONTEXT,
    "ICI_MESH_SHAPE": [1, 2, 2],
    "PERCORE_BATCH_SIZE": 1,
    "LEARNING_RATE": 0.03,
    "LR_COS_WARMUP": 1,
    "NUM_TRAIN_STEPS": 60,
    "EVAL_INTERVAL_STEPS": 0,
    "EVAL_AT_START": False,
    "SUMMARY_INTERVAL_STEPS": 20,
    "SAMPLE_INTERVAL_STEPS": 40,
    "SAMPLE_PROMPTS": PROMPTS,
    "SAMPLE_TEMPERATURE": 0,
}


def ids_of(text):
    return [ord(letter) - ord("!") for letter in text]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("generate")
    write_json_lines(data := root / "data.jsonl.gz", [TEXT] * 200)
    tokenizer = hugging_face_tokenizer(root / "tokenizer.json")
    write_json_lines(held_out := root / "held_out.jsonl.gz", [TEXT[::-1]] * 20)
    options = "--tokenizer", tokenizer, "--bos", "--bos-token=!", "--eos", "--validation", held_out
    status, said = invoke("data", "prepare", data, "--out", root / "store", *options)
    assert status == 0, said
    return train(make(c4.C4SpmdGpt3Tiny, **SETTINGS, DATA=str(root / "store")), root / "job")


@pytest.fixture(scope="module")
def loaded(job):
    """The experiment, its generator, and the partitioner and state that it works with."""
    run = find_run(str(job), None, None, None, (), ())
    experiment = run.entry.load()
    generator = Generator(
        experiment, codec.of(experiment, job_folder.read_typed(job), run.tokenizer_digest)
    )
    with scoring.restored(experiment, run.step, run.checkpoint) as restored:
        pass
    return experiment, generator, restored.partitioner, restored.state


def test_a_run_logs_samples_at_its_interval_and_at_its_end(job):
    rows = metrics(job, "samples")
    assert [row["step"] for row in rows] == [40, 60]
    assert rows[-1]["samples"] == [{"prompt": p, "text": TEXT[len(p) :]} for p in PROMPTS]


def test_the_command_needs_neither_the_store_nor_the_mesh(job, tmp_path):
    copy = shutil.copytree(job, tmp_path / "job")
    record = run_record(job)
    record["attributes"] |= {"DATA": "gone", "ICI_MESH_SHAPE": [1, 64, 2]}
    (copy / "run.json").write_text(json.dumps(record))
    tokenizer = "--tokenizer", job.with_name("tokenizer.json")
    prompts = (
        "--prompt",
        "abcdef",
        "--prompt",
        "",
        "--ids",
        ",".join(map(str, ids_of("a" * 38 + "bc"))),
    )
    found = invoke_json(
        "generate", copy, *tokenizer, *prompts, "--temperature", 0, "--max-tokens", 6
    )
    assert (found["text"], found["ids"], found["step"]) == ("ghij", [*ids_of("ghij"), EOS], 60)
    assert [(each["text"], each["ended_by"]) for each in found["samples"]] == [
        ("ghij", "eos"),
        ("abcdef", "max_tokens"),
        ("d", "context"),
    ]


def test_prompts_begin_as_the_stores_documents_did(loaded):
    experiment, generator, *_ = loaded
    assert [each.ids for each in generator.encode(["ab", "!ab", [5]])] == [
        *[[BOS, *ids_of("ab")]] * 2,
        [5],
    ]
    least = {
        "experiment": "",
        "attributes": {},
        "format_version": 3,
        "state": "finished",
        "step": 1,
    }
    for record, expected in (
        ({}, (BOS, (EOS,))),  # from the store
        ({"bos_id": None, "eos_id": 7}, (None, (7,))),
        ({"bos_id": 3, "eos_id": None}, (3, (EOS, 3))),
    ):
        found = codec.of(experiment, RunRecord.of(least | record), None)
        assert (found.bos_id, found.eos_ids) == expected


def test_a_sentencepiece_text_keeps_its_first_space_and_gets_no_bos(corpus):
    found = codec.of(make(c4.C4SpmdGpt3Tiny, **corpus.settings()), None, None)
    first, second = corpus.train[0].split()[:2]
    assert (found.encode(first), found.start_id) == (corpus.encode(first), 1)
    assert found.continuation(found.encode(first), found.encode(second)) == f" {second}"


@pytest.mark.families
def test_a_draw_follows_the_seed_and_not_the_batch(loaded):
    _, generator, *where = loaded

    def draws(prompts, **settings):
        sampling = Sampling(8, temperature=50, top_k=100, top_p=0.9, **settings)
        return [
            each.ids for each in generator.generate(*where, generator.encode(prompts), sampling)
        ]

    five = draws(["a", "a", "ab" * 9, "a", "a"])  # in two batches, one of them wider
    assert draws(["a", "a"]) == five[:2]
    assert len({tuple(ids) for ids in [*five, *draws(["a"], seed=1)]}) == 6


@pytest.mark.families
def test_a_late_stop_cuts_the_text_that_would_have_come_without_it(loaded):
    _, generator, *where = loaded
    prompts, sampling = generator.encode([""]), Sampling(CONTEXT, temperature=1e4, seed=1)
    [whole] = generator.generate(*where, prompts, sampling)
    assert len(whole.ids) == CONTEXT
    before, stop = map(generator.codec.decode, (whole.ids[:34], whole.ids[34:38]))
    assert whole.text.index(stop) == len(before)
    [cut] = generator.generate(*where, prompts, dataclasses.replace(sampling, stop=(stop,)))
    assert (cut.text, cut.ids, cut.ended_by) == (before, whole.ids[:38], "stop")


@pytest.mark.families
def test_paxs_decoding_mode_writes_text(job, tmp_path):
    settings = {**SETTINGS, "DATA": str(job.with_name("store")), "SAMPLE_INTERVAL_STEPS": None}
    flags = [f"--fdl.{name}={value!r}" for name, value in settings.items()]
    flags += [
        "--exp=C4SpmdGpt3Tiny",
        "--mode=decode",
        f"--restore_checkpoint_dir={job}/checkpoints",
    ]
    result = forked("-m", "paxml_exps.main", *flags, "--job_log_dir=out", cwd=tmp_path, devices=4)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "SAMPLE_PROMPTS has no effect" not in result.stderr
    lines = (tmp_path / "out/decoder_out/samples/decoder_out_60_shard_0.jsonl").read_text()
    assert [json.loads(line)["text"] for line in lines.splitlines()] == [TEXT, TEXT[3:]]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--temperature", -1], "temperature must be a number, 0 or more"),
        (["--temperature", "nan"], "temperature must be"),
        (["--top-p", 1.5], "top_p must be"),
        (["--top-k", 0], "top_k must be"),
        (["--max-tokens", 0], "max_tokens must be"),
        (["--stop", ""], "not empty"),
        (["--ids", "1,x"], "--ids takes whole numbers"),
        (["--ids", "260"], "from 0 to 259"),
        (["--prompt", "a" * CONTEXT], "has 41 tokens, but MAX_SEQ_LEN is 40"),
    ],
)
def test_bad_input_is_refused(job, options, said):
    status, text = invoke("generate", job, *options)
    assert status == 2 and said in text


def test_models_without_text_are_refused(job):
    with pytest.raises(InputError, match="Pass several as separate arguments"):
        px.open_run(job).generate(PROMPTS)
    with pytest.raises(InputError, match="causal language model, and SmallMlp is none"):
        codec.of(make(lm_cloud.SmallMlp), None, None)
    with pytest.raises(InputError, match=r"no tokenizer.*--ids"):
        codec.of(make(lm_cloud.LmCloudSpmdTest), None, None).encode("a")
    spec = SPECS["LmCloudSpmdTest"].overridden({"SAMPLE_INTERVAL_STEPS": 5})
    assert [each.attribute for each in checks.errors_in(checks.check(spec))] == [
        "SAMPLE_INTERVAL_STEPS"
    ]


def test_the_harness_gets_likelihoods_of_endings_and_of_long_documents(loaded):
    answers, start = harness_requests.HarnessAnswers(*loaded), [BOS, *ids_of("abc")]
    long = [BOS, *ids_of(TEXT * 5)]
    pairs = [(start, ids_of("de")), (start, ids_of("dd")), (start, ids_of("d"))]
    pairs += [(long[:1], long[1:41]), (long[:41], long[41:]), (long[10:41], long[41:])]
    scores, are_greedy = zip(*answers.likelihoods(pairs), strict=True)
    assert are_greedy[:3] == (True, False, True)
    assert scores[1] < -2 < scores[0] < scores[2] < 0
    assert scores[4] == pytest.approx(scores[5], abs=1e-4) and answers.shortened == 1
    rolling = answers.rolling_likelihoods(["", TEXT * 5])
    np.testing.assert_allclose(rolling, [0, scores[3] + scores[4]], atol=1e-4)
    with pytest.raises(InputError, match="abc' has no tokens"):
        answers.likelihoods([(start, [])])
    with pytest.raises(InputError, match="no tokens to score"):
        answers.rolling_likelihoods([""])


def test_the_harness_gets_generations_in_the_order_that_it_asked(loaded):
    answers = harness_requests.HarnessAnswers(*loaded)
    greedy = {"until": ["", "gh"], "max_gen_toks": 8, "do_sample": False, "num_beams": 1}
    long = f"{TEXT}<|endoftext|>!" * 4 + "abcd"
    asked = [(context, greedy) for context in ("ab", long, "abcdefg")]
    assert (answers.generations(asked), answers.shortened) == (["cdef", "ef", "hij"], 1)
    for change, said in (({"num_beams": 4}, "num_beams"), ({"max_gen_toks": 40}, "no room")):
        with pytest.raises(InputError, match=said):
            answers.generations([("a", greedy | change)])


def test_the_harnesss_results_are_read_by_metric_and_filter():
    found = {"alias": "t", "sample_len": 9, "acc,none": np.float64(0.5), "acc_stderr,none": 0.1}
    found |= {"match,strict": float("nan"), "match_stderr,strict": "N/A"}
    results = {"results": {"t": found}, "n-samples": {"t": {"effective": 9}}, "n-shot": {"t": 2}}
    assert task_scores.read(results) == {
        "t": task_scores.TaskScore({"acc": 0.5, "match,strict": None}, {"acc": 0.1}, 9, 2)
    }


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--tasks", "piqa"], "pip install 'paxml_exps[harness]'"),
        (["--tasks", "piqa,"], "Name each task"),
        (["--tasks", "absent.yaml"], "no file absent.yaml"),
        (["--tasks", "piqa", "--include-path", "gs://a/b"], "only local tasks"),
        (["--tasks", "piqa", "--hellaswag"], "one at a time"),
        (["--fewshot", 0], "are for --tasks"),
    ],
)
def test_tasks_that_cannot_be_scored_are_refused(job, monkeypatch, options, said):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    status, text = invoke("eval", job, *options)
    assert status == 2 and said in text
