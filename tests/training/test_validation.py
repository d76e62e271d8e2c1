"""Each validation set is scored whole and under its own name, or its row says that it was not."""

import json
import shutil

import jax
import numpy as np
import pytest
import seqio
import tensorflow as tf
from corpora import write_json_lines, write_tfds
from helpers import TINY_GPT, make, run_record, train, validations
from paxml import seqio_input
from praxis import pax_fiddle

from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.readers import sampling
from paxml_exps.data.store.prepare import Request, prepare
from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.params import c4
from paxml_exps.recipes.early_stopping import EarlyStoppingFn
from paxml_exps.training.evaluation import scoring, validation_sets
from paxml_exps.training.evaluation.validation import ValidationProgram

SMALL = {
    **TINY_GPT,
    "ICI_MESH_SHAPE": [1, 4, 1],
    "PERCORE_BATCH_SIZE": 1,
    "PERCORE_EVAL_BATCH_SIZE": 1,
    "NUM_TRAIN_STEPS": 2,
    "EVAL_INTERVAL_STEPS": 1,
    "EVAL_AT_START": False,
    "TRAIN_MIXTURE": "own_long",
    "EVAL_MIXTURE": "own_mix",
}
_VOCABULARY = seqio.PassThroughVocabulary(100, eos_id=1)


def register(name, rows, splits=("train", "validation"), preprocessors=()):
    def read(split, shuffle_files, seed=None):
        ragged = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows, tf.int32))
        return ragged.map(lambda ids: {"targets": ids})

    seqio.TaskRegistry.add(
        name,
        source=seqio.FunctionDataSource(read, splits),
        preprocessors=preprocessors,
        output_features={"targets": seqio.Feature(_VOCABULARY, add_eos=bool(preprocessors))},
    )


_ROWS = np.random.default_rng(0).integers(2, 100, (30, 20)).tolist()
register("own_few", [row[:16] for row in _ROWS[:5]])
register("own_many", [row[:9] for row in _ROWS])
register("own_unsplit", _ROWS, splits=["train"])
register("own_long", _ROWS)
register("own_zeros", [[5, 0, 6, 7, 0, 0]])
register("own_trims", _ROWS[:2], preprocessors=[seqio.preprocessors.append_eos_after_trim])
seqio.MixtureRegistry.add("own_mix", [("own_few", 0.8), ("own_many", 0.2), ("own_unsplit", 1)])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return train(make(c4.C4SpmdGpt3Tiny, **SMALL), tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def score(job):
    """The rows and Pax's metrics of the job's weights on an input, for each of some passes."""
    experiment = make(c4.C4SpmdGpt3Tiny, **SMALL)
    with scoring.restored(experiment, *find_checkpoint(str(job))) as run:
        key = run.partitioner.preprocess_prng_key(jax.random.PRNGKey(0))

        def passes(input_p, count=1, job_dir=run.scratch):
            program, rows = ValidationProgram(input_p), []
            program.report = rows.append
            program.setup(run.task, run.partitioner, type(run.scratch)(job_dir), key)
            metrics = [program.run(run.state, 2).eval_metrics for _ in range(count)]
            program.shutdown()
            return rows, metrics[-1]

        yield passes


def ours(**settings):
    return make(c4.C4SpmdGpt3Tiny, **SMALL | settings).datasets()[1]


def stock(task, **fields):
    """With Pax's defaults."""
    return pax_fiddle.Config(
        seqio_input.SeqIOInput,
        name="own",
        mixture_name=task,
        split_name="validation",
        task_feature_lengths={"targets": 16},
        feature_converter=seqio_input.LanguageModelFeatures(),
        batch_size=4,
        **fields,
    )


@pytest.mark.families
def test_each_task_of_a_mixture_is_scored_whole_in_a_row_of_its_own(job, score):
    rows = [row for row in validations(job) if row["step"] == 2]
    assert [(row["dataset"], row["eval_tokens"], row["complete"]) for row in rows] == [
        ("own_few", 5 * 15, True),
        ("own_many", 30 * 8, True),
    ]
    [alone], _ = score(ours(EVAL_MIXTURE="own_many"))
    assert (alone.dataset, alone.eval_log_pplx) == (
        "own_many",
        pytest.approx(rows[1]["eval_log_pplx"], abs=1e-6),
    )


@pytest.mark.families
def test_a_target_is_held_against_all_tokens_of_a_mixture_or_against_a_named_task(score):
    (few, many), metrics = score(ours())
    keyed = {f"eval_test_C4Validation/metrics/{key}": value for key, value in metrics.items()}
    overall = (75 * few.eval_log_pplx + 240 * many.eval_log_pplx) / 315
    for dataset, loss in (None, overall), ("C4Validation", overall), ("own_few", few.eval_log_pplx):
        targets = (loss - 1e-6, loss + 1e-6)
        stops = [EarlyStoppingFn(target_log_pplx=t, dataset=dataset)(keyed) for t in targets]
        assert stops == [False, True]


@pytest.mark.families
def test_a_run_records_what_seqio_leaves_out(job):
    said = " ".join(notice["text"] for notice in run_record(job)["notices"])
    assert "leaves out own_unsplit, for lack of a split 'validation'" in said
    assert "cuts off 120 of 600 tokens in the first training examples of own_long" in said


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ("own_long", "cuts off 120 of 600 tokens"),
        ("own_trims", "cuts off 10 of 42 tokens"),
        ("own_zeros", "takes 1 of 4 tokens in the validation set own_zeros for padding"),
    ],
)
@pytest.mark.families
def test_a_set_that_loses_tokens_is_not_complete(score, caplog, task, said):
    [row], _ = score(ours(EVAL_MIXTURE=task))
    assert not row.complete
    assert said in caplog.text


@pytest.mark.families
def test_paxs_defaults_neither_drop_a_batch_nor_score_an_example_twice(score):
    first, second = score(stock("own_few", eval_auto_pad=False), count=2)[0]
    assert first == second
    assert (first.dataset, first.eval_tokens, first.complete) == ("own", 5 * 16, True)


@pytest.mark.families
def test_a_count_of_batches_is_complete_only_if_it_reaches_the_end(score):
    [row], _ = score(stock("own_many", eval_loop_num_batches=2))
    assert (row.eval_tokens, row.complete) == (8 * 9, False)
    [row], _ = score(stock("own_few", repeat=True, eval_loop_num_batches=2))
    assert (row.eval_tokens, row.complete) == (8 * 16, False)
    with pytest.raises(InputError, match="would never end"):
        score(stock("own_few", repeat=True, eval_loop_num_batches=-1))


@pytest.fixture
def books(corpus, tmp_path):
    write_json_lines(tmp_path / "books/train.jsonl", corpus.train)
    return write_json_lines(tmp_path / "books/val.jsonl", corpus.validation).parent


def of_data(corpus, data):
    return ours(**corpus.settings(data), EVAL_MIXTURE=None)


def test_only_c4_is_called_c4(corpus, books, tmp_path):
    stores = [
        prepare(Request([str(data)], str(corpus.tokenizer)), f"{tmp_path}/{name}").folder
        for data, name in ((corpus.json, "web"), (books, "novels"))
    ]
    names = [
        validation_sets.sets_of(of_data(corpus, data))[0].name
        for data in (corpus.json, corpus.tfds, stores[0], books, stores[1], "demo")
    ]
    assert names == [*["C4Validation"] * 3, "books", "novels", "demo"]


@pytest.mark.families
def test_a_run_that_called_its_set_c4_goes_on_calling_it_so(corpus, books, score, tmp_path):
    names = []
    for tokens in (corpus.scored_tokens(16), 7):
        row = {"step": 1, "eval_log_pplx": 5.0, "eval_tokens": tokens, "dataset": "C4Validation"}
        (tmp_path / "metrics.jsonl").write_text(json.dumps(row) + "\n")
        [found], metrics = score(of_data(corpus, books), job_dir=tmp_path)
        names.append(found.dataset)
        assert metrics["log_pplx"] == pytest.approx(metrics["books/log_pplx"])
    assert names == ["C4Validation", "books"]


@pytest.mark.families
@pytest.mark.parametrize(("before", "warns"), [(75, False), (90, True)])
def test_a_set_without_an_origin_is_held_against_earlier_rows(
    score, caplog, tmp_path, before, warns
):
    row = {"step": 1, "eval_tokens": before, "dataset": "own_few", "complete": True}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    score(ours(EVAL_MIXTURE="own_few"), job_dir=tmp_path)
    assert ("are not of the same text" in caplog.text) == warns


def test_the_origin_of_a_validation_set_follows_its_bytes(corpus, books, tmp_path):
    def origin(data):
        return C4Input.origin(of_data(corpus, data)).data

    before, file = origin(books), books / "val.jsonl"
    assert origin(shutil.copytree(books, tmp_path / "moved")) == before
    file.write_text(file.read_text().replace("a", "b", 1))
    edited = origin(books)
    write_json_lines(file, corpus.validation[:-1])
    assert len({before, edited, origin(books)}) == 3


def test_the_origin_of_training_files_is_that_of_the_first_release(corpus, tmp_path):
    write_json_lines(tmp_path / "train.jsonl", ["a", "b"])
    input_p = make(c4.C4SpmdGpt3Tiny, **corpus.settings(tmp_path)).datasets()[0]
    assert C4Input.origin(input_p).data == (
        "444260d585d733f597a2a7b8dc833f409b585fa129be4f39075290c7e8a5fc9e"
    )


def test_the_origin_of_a_tfds_split_follows_its_shards_and_not_its_place(corpus, tmp_path):
    def origin(data):
        return C4Input.origin(make(c4.C4SpmdGpt3Tiny, **corpus.settings(data)).datasets()[0]).data

    fewer = write_tfds(tmp_path / "fewer/c4/en/3.0.1", {"train": corpus.train[:-1]})
    moved = shutil.copytree(corpus.tfds, tmp_path / "moved")
    assert origin(corpus.tfds) == origin(moved) != origin(fewer)


def test_a_large_set_is_told_by_its_size_and_by_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_BYTES", 40)
    digests = []
    for content in (b"a" * 1000, b"a" * 999, b"a" * 999 + b"b", b"a" * 100 + b"b" + b"a" * 899):
        (tmp_path / "val.txt").write_bytes(content)
        digests.append(sampling.digest_of_files([f"{tmp_path}/val.txt"]))
    assert (len({*digests[:3]}), digests[3]) == (3, digests[0])
