"""HellaSwag during training and from a checkpoint, against one ending at a time."""

import json
import shutil

import jax
import numpy as np
import pytest
from corpora import hellaswag_items, write_hellaswag
from helpers import SPECS, TINY, command, make, metrics, run_record, train
from jobs import Jobs
from praxis import base_layer

from paxml_exps.catalog import checks, miniature
from paxml_exps.errors import InputError
from paxml_exps.formats import checkpoint_files
from paxml_exps.params import c4, lm_cloud
from paxml_exps.recipes.architectures import Pipelined, PmapTransformer
from paxml_exps.training.evaluation import hellaswag, scoring

pytestmark = pytest.mark.families

COUNT, LENGTH = 23, 48
SMALL = {
    **TINY,
    "MAX_SEQ_LEN": LENGTH,
    "VOCAB_SIZE": 200,
    "PERCORE_BATCH_SIZE": 1,
    "NUM_TRAIN_STEPS": 5,
    "EVAL_INTERVAL_STEPS": 0,
    "HELLASWAG_INTERVAL_STEPS": 2,
}
GPT3 = {
    "NUM_LAYERS": 1,
    "USE_REPEATED_LAYER": False,
    "TRAINABLE_PE_MAX_SEQ_LEN": LENGTH,
    "ICI_MESH_SHAPE": [1, 2, 2],
    "LEARNING_RATE": 0.05,
    "LR_COS_WARMUP": 1,
}


@pytest.fixture(scope="module")
def small(corpus, tmp_path_factory):
    file = write_hellaswag(tmp_path_factory.mktemp("hellaswag") / "items.jsonl", COUNT)
    return {**SMALL, **corpus.on_store(), "HELLASWAG_FILE": str(file)}


@pytest.fixture(scope="module")
def job(small, tmp_path_factory):
    return train(make(c4.C4SpmdGpt3Tiny, **small | GPT3), tmp_path_factory.mktemp("job"))


def one_by_one(run, encode, size):
    """Each ending's summed and mean loss, from the logits of rows that hold one text each."""
    texts = [
        (len(encode(item["ctx"])), encode(f"{item['ctx']} {ending}"))
        for item in hellaswag_items(COUNT)
        for ending in item["endings"]
    ]
    variables = run.state.mdl_vars
    if run.partitioner.global_mesh is None:
        variables = jax.tree.map(lambda x: np.asarray(x)[0], variables)

    @jax.jit
    def log_probs(variables, ids):
        with base_layer.JaxContext.new_context(hparams=base_layer.JaxContext.HParams(do_eval=True)):
            return run.task.model.apply(
                variables, ids, 0.0 * ids, method=lambda model, *x: model.lm(*x).log_probs
            )

    ids = np.array([tokens + [0] * (LENGTH - len(tokens)) for _, tokens in texts])
    found = np.concatenate([log_probs(variables, part) for part in ids.reshape(-1, size, LENGTH)])
    each = [
        [-row[at - 1, tokens[at]] for at in range(first, len(tokens))]
        for row, (first, tokens) in zip(found, texts, strict=True)
    ]
    return np.array([[sum(losses), np.mean(losses)] for losses in each]).T.reshape(2, COUNT, 4)


def assert_scored_as_one_by_one(experiment, folder, corpus):
    rows = experiment.hellaswag_rows()
    assert rows.shortened == 0
    with scoring.restored(experiment, *checkpoint_files.find_checkpoint(str(folder))) as run:
        found = hellaswag.Scorer(experiment, rows, run.partitioner).losses(run.state)
        expected = one_by_one(run, corpus.encode, 4)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    labels = [item["label"] for item in hellaswag_items(COUNT)]
    last = metrics(folder, "hellaswag_acc")[-1]
    right = (expected.argmin(2) == labels).mean(1).tolist()
    assert [last["hellaswag_acc"], last["hellaswag_acc_norm"]] == right


def test_a_run_scores_at_its_start_its_interval_and_its_end(job):
    rows = metrics(job, "hellaswag_acc")
    assert [(row["step"], row["hellaswag_items"]) for row in rows] == [
        (step, COUNT) for step in (0, 2, 4, 5)
    ]
    events = b"".join(path.read_bytes() for path in job.glob("summaries/train/events*"))
    assert events.count(b"HellaSwag/acc_norm") == 4


def test_a_run_that_reaches_its_target_between_intervals_is_scored_there(small, tmp_path):
    early = {"EVAL_INTERVAL_STEPS": 3, "EVAL_AT_START": False, "TARGET_LOG_PPLX": 99}
    experiment = make(c4.C4SpmdGpt3Tiny, **small | GPT3 | early)
    assert run_record(train(experiment, tmp_path))["state"] == "target_reached"
    assert [row["step"] for row in metrics(tmp_path, "hellaswag_acc")] == [2, 3]


def test_another_mesh_and_batch_give_the_losses_of_one_ending_at_a_time(small, job, corpus):
    other = {"ICI_MESH_SHAPE": [1, 4, 1], "PERCORE_EVAL_BATCH_SIZE": 0.75}
    assert_scored_as_one_by_one(make(c4.C4SpmdGpt3Tiny, **small | GPT3 | other), job, corpus)


def test_all_10042_items_are_scored_without_the_training_data(small, job, tmp_path):
    items = [
        {"ctx": "abc", "endings": list("abcd"), "label": label} for label in [0, 1, 2, 3] * 2510
    ]
    (tmp_path / "many.json").write_text(json.dumps([*items, *items[:2]]))
    changes = {"DATA": str(tmp_path / "gone"), "PERCORE_EVAL_BATCH_SIZE": 64}
    experiment = make(c4.C4SpmdGpt3Tiny, **small | GPT3 | changes)
    found = checkpoint_files.find_checkpoint(str(job))
    file = str(tmp_path / "many.json")
    score = scoring.evaluate_hellaswag(experiment, *found, None, file=file)
    # The items differ only in their label, so one of each four is right.
    assert score.items == 10_042
    assert {round(score.acc * 10_042), round(score.acc_norm * 10_042)} <= {2510, 2511}
    with pytest.raises(InputError, match="another tokenizer"):
        scoring.evaluate_hellaswag(experiment, *found, "0" * 64, file=file)


def test_a_missing_file_is_refused_before_the_job_folder_is_made(small, tmp_path):
    experiment = make(c4.C4SpmdGpt3Tiny, **small | GPT3 | {"HELLASWAG_FILE": "absent.jsonl"})
    with pytest.raises(InputError, match=r"absent\.jsonl does not exist"):
        train(experiment, tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_it_needs_text_and_a_miniature_leaves_it_out():
    on = {"HELLASWAG_INTERVAL_STEPS": 10}
    [finding] = checks.errors_in(checks.check(SPECS["LmCloudSpmdTest"].overridden(on)))
    assert finding.attribute == "HELLASWAG_INTERVAL_STEPS"
    with pytest.raises(InputError, match="needs a tokenizer"):
        hellaswag.prepare_rows(make(lm_cloud.LmCloudSpmdTest), None)
    assert miniature.shrink(SPECS["C4SpmdAdam"].overridden(on))["HELLASWAG_INTERVAL_STEPS"] is None


class OnPmap(PmapTransformer, c4.C4UnsupervisedDataset):
    PACKED_INPUT = False


class InStages(Pipelined, c4.C4SpmdGpt3Tiny):
    NUM_STAGES = 2
    ICI_MESH_SHAPE = [2, 1, 2, 1]
    MICROBATCH_SIZE = 2
    ATTENTION = "flash"


@pytest.mark.slow
@pytest.mark.parametrize("cls", [OnPmap, InStages])
def test_pmap_and_a_pipeline_score_alike(small, corpus, tmp_path, cls):
    experiment = make(cls, **small)
    assert_scored_as_one_by_one(experiment, train(experiment, tmp_path), corpus)


@pytest.mark.slow
def test_a_resumed_run_repeats_no_score(small, job, tmp_path):
    again = shutil.copytree(job, tmp_path / "job")
    train(make(c4.C4SpmdGpt3Tiny, **small | GPT3 | {"NUM_TRAIN_STEPS": 6}), again)
    assert [row["step"] for row in metrics(again, "hellaswag_acc")] == [0, 2, 4, 5, 6]


@pytest.mark.slow
def test_two_hosts_under_plain_paxml_main_score_as_eval_does_on_one(small, tmp_path):
    settings = {**small, **GPT3, "ICI_MESH_SHAPE": [1, 4, 1], "PERCORE_EVAL_BATCH_SIZE": 0.5}
    with Jobs(tmp_path, **settings) as jobs:
        for host in jobs.start_two("two", plain=True, devices=2):
            host.ends_with(0)
    on_one = ["--set", "ICI_MESH_SHAPE=[1,1,1]", "--set", "PERCORE_EVAL_BATCH_SIZE=7"]
    result = command("eval", "two", "--hellaswag", "--json", *on_one, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    score = json.loads(result.stdout)
    assert metrics(tmp_path / "two", "hellaswag_acc")[-1] == {
        "step": score.pop("step"),
        **{f"hellaswag_{key}": value for key, value in score.items()},
    }
