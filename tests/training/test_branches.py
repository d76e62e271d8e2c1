"""Mixtures and branches, through Pax's trainer."""

import json

import numpy as np
import pytest
from helpers import TINY_GPT, invoke, losses, make, metrics, run_record, train, validations
from jobs import Jobs
from mixing import make_store

import paxml_exps as px
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import with_parents_data
from paxml_exps.params import c4

pytestmark = pytest.mark.families

SMALL = {
    **TINY_GPT,
    "VOCAB_SIZE": 512,
    "DROPOUT_PROB": 0.1,
    "ICI_MESH_SHAPE": [1, 4, 1],
    "PERCORE_BATCH_SIZE": 2,
    "NUM_TRAIN_STEPS": 8,
    "CHECKPOINT_EVERY_N_STEPS": 4,
    "EVAL_INTERVAL_STEPS": 8,
    "EVAL_AT_START": False,
}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    stores = [make_store(root, name, validation=n) for name, n in (("web", 8), ("code", 5))]
    weights = {"0": [3, 1], "6": [1, 3]}
    return {
        "DATA": stores,
        "DATA_WEIGHTS": weights,
        "TARGET_CORPUS": "code",
        "RESET_AT_DOCUMENTS": True,
    }


@pytest.fixture(scope="module")
def parent(mixture, tmp_path_factory):
    return train(make(c4.C4SpmdGpt3Tiny, **SMALL, **mixture), tmp_path_factory.mktemp("parent"))


def at(job, step):
    return str(job / f"checkpoints/checkpoint_{step:08d}")


def test_each_corpus_is_validated_whole_under_its_name_with_the_targets_first(parent, mixture):
    from paxml_exps.data.store.reading import TokenStore

    rows = validations(parent)
    assert [(row["dataset"], row["complete"]) for row in rows] == [("code", True), ("web", True)]
    for row, store in zip(rows, reversed(mixture["DATA"]), strict=True):
        tokens = TokenStore(store).split("validation")
        windows = len(tokens.windows_in_order(16))
        assert row["eval_tokens"] == tokens.length - windows


def test_a_branch_has_its_parents_losses(parent, mixture, tmp_path):
    train(make(c4.C4SpmdGpt3Tiny, **SMALL, **mixture, BRANCH_FROM=at(parent, 4)), tmp_path)
    assert losses(tmp_path) == losses(parent)[4:]
    assert validations(tmp_path) == validations(parent)
    assert not any("branch changes" in each["text"] for each in run_record(tmp_path)["notices"])


def test_a_run_from_the_weights_alone_warns_that_it_sees_the_same_text(parent, mixture, tmp_path):
    settings = {**SMALL, "NUM_TRAIN_STEPS": 1, "EVAL_INTERVAL_STEPS": 0}
    train(make(c4.C4SpmdGpt3Tiny, **settings, **mixture, INITIAL_WEIGHTS=at(parent, 4)), tmp_path)
    assert "TRAINING_NUM_BATCHES_TO_SKIP=4 goes on" in str(run_record(tmp_path)["notices"])


def test_a_branch_without_data_takes_its_parents(parent, mixture):
    entry = with_parents_data(px.find("C4SpmdGpt3Tiny", BRANCH_FROM=parent).entry)
    assert list(entry.overrides["DATA"].values()) == mixture["DATA"]
    assert entry.overrides["DATA_WEIGHTS"] == mixture["DATA_WEIGHTS"]


def test_a_branch_resumes_with_its_data_once_its_parent_is_gone(parent, mixture, tmp_path):
    gone = px.find("C4SpmdGpt3Tiny", BRANCH_FROM=at(tmp_path, 4)).entry
    assert list(with_parents_data(gone, parent).overrides["DATA"].values()) == mixture["DATA"]
    with pytest.raises(px.InputError, match="does not exist"):
        with_parents_data(gone, tmp_path / "new")


def test_a_sweep_of_branches_is_checked_against_its_parent(parent, mixture, tmp_path):
    branch = px.find("C4SpmdGpt3Tiny", **SMALL, RESET_AT_DOCUMENTS=True, BRANCH_FROM=at(parent, 4))
    rates = {"over": {"LEARNING_RATE": [0.01, 0.1]}, "dry_run": True}
    with pytest.raises(px.InputError, match="starts at step 4, so halve after that"):
        branch.sweep(tmp_path, halve_at=[4], **rates)
    left = 1 - 4 / SMALL["NUM_TRAIN_STEPS"]
    priced = branch.sweep(tmp_path, target="v5e-4", **rates)
    assert priced.chip_hours == pytest.approx(left * sum(run.chip_hours for run in priced.runs))
    with pytest.raises(px.InputError, match="1 of the 2 trials would fail, so none was started"):
        branch.sweep(tmp_path, over={"USE_GATED_ACTIVATION": [False, True]})


def test_what_cannot_be_a_branch_is_refused(parent, mixture, tmp_path):
    other = make(c4.C4SpmdGpt3Tiny, **SMALL, **mixture, BRANCH_FROM=str(parent), OPTIMIZER="adamw")
    with pytest.raises(InputError, match="cannot change OPTIMIZER"):
        other.claim(tmp_path)
    both = ("C4SpmdGpt3Tiny", "--from", parent, f"--set=INITIAL_WEIGHTS={parent}")
    assert "Use INITIAL_WEIGHTS=None" in invoke("check", *both)[1]
    late = invoke("check", "C4SpmdGpt3Tiny", "--from", parent, "--set=NUM_TRAIN_STEPS=8")[1]
    assert "so it trains nothing" in late


@pytest.mark.slow
def test_a_branch_of_a_stream_has_its_parents_losses_also_after_a_resume(corpus, tmp_path):
    def run(name, **more):
        settings = {**SMALL, **corpus.settings(), "EVAL_INTERVAL_STEPS": 0, **more}
        return train(make(c4.C4SpmdGpt3Tiny, **settings), tmp_path / name)

    start = at(parent := run("parent"), 4)
    run("branch", BRANCH_FROM=start, NUM_TRAIN_STEPS=6)
    assert losses(run("branch", BRANCH_FROM=start)) == losses(parent)[4:]
    assert "dropping" not in str(run_record(tmp_path / "branch")["notices"])


@pytest.mark.faults
def test_a_mixture_resumes_bit_for_bit_on_another_number_of_hosts(mixture, tmp_path):
    settings = {**SMALL, **mixture, "ICI_MESH_SHAPE": [1, 2, 1], "EVAL_INTERVAL_STEPS": 0}
    with Jobs(tmp_path, **settings) as jobs:
        whole, moved = tmp_path / "whole", tmp_path / "moved"
        jobs.start(whole, devices=2).ends_with(0)
        for host in jobs.start_two(moved, "--steps", 4):
            host.ends_with(0)
        jobs.start(moved, devices=2).ends_with(0)
    assert losses(moved) == losses(whole)


def test_raw_files_with_a_hugging_face_tokenizer_get_a_store_and_experts_report_loads(
    tmp_path, caplog
):
    from paxml_exps.params import today

    make_store(tmp_path, "web")
    raw = {"DATA": str(tmp_path / "raw/web"), "TOKENIZER": str(tmp_path / "tokenizer.json")}
    moe = {
        "NUM_LAYERS": 2,
        "USE_REPEATED_LAYER": True,
        "NUM_KV_HEADS": 1,
        "NUM_EXPERTS": 4,
        "DROPOUT_PROB": 0,
        "OPTIMIZER": "muon",
    }
    moe |= {
        "ICI_MESH_SHAPE": {"expert": 2, "sequence": 2},
        "NUM_TRAIN_STEPS": 2,
        "EVAL_INTERVAL_STEPS": 2,
    }
    job = train(make(today.Mixtral8x7B, **SMALL | moe, **raw), tmp_path / "job")
    assert "into the token store" in caplog.text
    assert run_record(job)["attributes"]["DATA"] == raw["DATA"]
    row = metrics(job, "loss")[0]
    assert np.sum(row["expert_load"], axis=1) == pytest.approx([1, 1], abs=1e-3)
    assert np.shape(row["expert_load"]) == (2, 4) and 0.9 < row["balance_loss"] < 2
    assert validations(job)[0]["dataset"] == "web"


def test_a_stream_of_the_first_release_goes_on_without_its_newlines(tmp_path):
    import sentencepiece

    from paxml_exps.data.c4_input import C4Input

    (file := tmp_path / "train.txt").write_text("".join(f"line {n} of a text\n" for n in range(50)))
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {
        "vocab_size": 285,
        "byte_fallback": True,
        "hard_vocab_limit": False,
        "minloglevel": 2,
    }
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        input=file, model_prefix=tmp_path / "sp", **options, **ids
    )
    settings = {**SMALL, "DATA": str(file), "TOKENIZER": str(tmp_path / "sp.model")}
    experiment = make(c4.C4SpmdGpt3Tiny, **settings)
    now, before = (
        C4Input.origin(experiment.datasets()[0].set(drops_newlines=on)).data for on in (None, True)
    )
    record = {
        "format_version": 1,
        "state": "preempted",
        "step": 1,
        "experiment": "",
        "attributes": {},
    }
    (tmp_path / "run.json").write_text(json.dumps(record | {"input": {"data": before}}))
    experiment.follow(tmp_path)
    experiment.prepare_data()
    assert C4Input.origin(experiment.datasets()[0]).data == before != now
