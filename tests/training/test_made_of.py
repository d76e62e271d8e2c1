"""A run is what it was made of: resumes, branches and readers, through Pax's trainer."""

import json
import os
import shlex
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import pytest
from corpora import hugging_face_tokenizer, write_json_lines
from helpers import ON_FOUR, ONE_LAYER, invoke, losses, make, run_record, train
from mixing import make_store
from researching import OTHER_LOSS, SETTINGS, contents, own_class, remake, run

import paxml_exps as px
from paxml_exps import storage
from paxml_exps.formats import job_folder, kept_tokenizer
from paxml_exps.formats.checkpoint_files import CheckpointFiles
from paxml_exps.formats.pins import Pinned
from paxml_exps.lookup.continuing import continuing
from paxml_exps.lookup.entries import Catalog
from paxml_exps.lookup.stored_run import find_run
from paxml_exps.params.c4 import C4SpmdGpt3Tiny as Tiny
from paxml_exps.params.today import Llama32_1B
from paxml_exps.training.evaluation import scoring

pytestmark = pytest.mark.families

FLAGS = {"DATA_WEIGHTS": [9, 1], "SOFTMAX_CAP_LOGITS": 7.0}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    return [make_store(root, "web"), make_store(root, "code", documents=600)]


@pytest.fixture(scope="module")
def flags(stores):
    return {**SETTINGS, **FLAGS, "DATA": stores}


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    return train(make(Tiny, **flags, NUM_TRAIN_STEPS=20), tmp_path_factory.mktemp("main") / "job")


@pytest.fixture
def job(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "job")


def without(flags, name):
    return {key: value for key, value in flags.items() if key != name}


def claim(folder, cls=Tiny, **settings):
    experiment = make(cls, **{"NUM_TRAIN_STEPS": 30} | settings)
    experiment.follow(str(folder))
    experiment.prepare_data()
    experiment.claim(folder)
    experiment.release()


def refusal(*arguments, **settings):
    with pytest.raises(px.InputError) as caught:
        claim(*arguments, **settings)
    return str(caught.value)


def take_advice(said):
    """Claims the folder as the command in a refusal would."""
    _, name, _, folder, *sets = shlex.split(
        said.partition(" run:\n  paxml-exps")[2].partition("\n")[0]
    )
    claim(Path(folder), **Catalog().find(name, sets[1::2]).overrides)


@pytest.mark.short
@pytest.mark.parametrize("forgotten", [*FLAGS, "PERCORE_BATCH_SIZE"])
def test_a_forgotten_flag_is_refused_with_the_command_that_resumes(forgotten, job, flags):
    before = contents(job)
    said = refusal(job, **without(flags, forgotten))
    assert f"{'the global batch' if 'BATCH' in forgotten else forgotten}: " in said
    assert "--accept-changes" in said and contents(job) == before
    take_advice(said)


def test_an_accepted_change_is_recorded_and_shares_count_what_was_drawn(job, flags, caplog):
    lower = {**flags, "DATA_WEIGHTS": [1, 3], "LEARNING_RATE": 1e-6, "NUM_TRAIN_STEPS": 25}
    train(make(Tiny, **lower, ACCEPT_CHANGES=True), job)
    assert f"web supplies {(20 * 0.9 + 5 * 0.25) / 25:.1%} of the run" in caplog.text
    record = job_folder.read_typed(job)
    rates = [record.at(step).attributes["LEARNING_RATE"] for step in (20, 21)]
    assert rates == [Tiny.LEARNING_RATE, 1e-6]
    assert record.starts[-1].changed["LEARNING_RATE"] == tuple(rates)
    page = Path(px.report(job, out=job.parent)).read_text()
    assert f"{Tiny.LEARNING_RATE} up to step 20, then 1e-06" in page
    claim(job, **lower | {"NUM_TRAIN_STEPS": 30})  # as a restart would, and without the flag
    assert "LEARNING_RATE: 1e-06 there" in refusal(job, **flags)


def test_a_start_that_trains_nothing_changes_nothing(job, flags, trained):
    before, ended = (job / "run.json").read_bytes(), {**flags, "NUM_TRAIN_STEPS": 20}
    assert "would need more --steps" in refusal(
        job, **ended, LEARNING_RATE=1e-6, ACCEPT_CHANGES=True
    )
    assert "the first weights: random ones there" in refusal(job, **ended, BRANCH_FROM=str(trained))
    train(make(Tiny, **flags, NUM_TRAIN_STEPS=10), job)
    assert (job / "run.json").read_bytes() == before

    class Failing(px.Tracker):
        def start(self, step, total):
            raise px.ExpsError("Out of memory.")

    with pytest.raises(px.ExpsError, match="Out of memory"):
        run(Tiny, job, 30, accept=True, trackers=[Failing()], **flags, LEARNING_RATE=1e-6)
    record = run_record(job)
    assert (record["state"], record["attributes"]) == ("failed", json.loads(before)["attributes"])


def test_an_old_records_parent_in_the_home_folder_is_checked(job, flags, trained, monkeypatch):
    monkeypatch.setenv("HOME", str(trained.parent))
    record = run_record(job)  # which has no `first_weights`, like those of formats 1 and 2
    record["attributes"]["INITIAL_WEIGHTS"] = f"~/{trained.name}"
    (job / "run.json").write_text(json.dumps(record))
    other = shutil.copytree(trained, job.with_name("other"))
    assert "the first weights: ~/job there" in refusal(job, **flags, INITIAL_WEIGHTS=str(other))
    claim(job, **flags, INITIAL_WEIGHTS=str(trained))


def test_what_cannot_change_the_result_needs_no_flag(job, flags, stores, tmp_path):
    moved = [str(shutil.copytree(store, tmp_path / Path(store).name)) for store in stores]
    free = {"ICI_MESH_SHAPE": [1, 4, 1], "EVAL_INTERVAL_STEPS": 3, "CHECKPOINT_MAX_TO_KEEP": 9}
    claim(job, **flags | free | {"DATA": moved})
    renamed = type("Renamed", (Tiny,), flags | {"STARTED_AT": os.urandom(4).hex()})
    claim(job, renamed)


@pytest.mark.short
def test_code_counts_by_what_it_builds(job, flags, tmp_path):
    claim(job, own_class(tmp_path), **flags)  # whose task() changes nothing that counts
    said = refusal(job, own_class(tmp_path, *OTHER_LOSS), **flags)
    assert "label_smoothing_prob: as the recipe has it there, 0.1 here" in said
    assert "use the code that it had" in said


def test_a_setting_of_the_data_counts_where_code_assigns_it(job, flags, tmp_path):
    def assigning(line):
        method = f"    def __init__(self):\n        self.{line}\n\n"
        return own_class(tmp_path, "    def task", method + "    def task")

    said = refusal(job, assigning("TRAINING_SEED = 5"), **flags)
    assert "input.input_random_seed: as the recipe has it there, 5 here" in said
    moved = [str(shutil.copytree(each, tmp_path / Path(each).name)) for each in flags["DATA"]]
    claim(job, assigning(f"DATA = {moved}"), **flags)


@pytest.mark.parametrize("way", ["INITIAL_WEIGHTS", "INITIAL_CHECKPOINT", "BRANCH_FROM"])
def test_weights_under_another_model_are_refused_until_that_is_accepted(way, job, flags, caplog):
    new, other = job.parent / "new", {**flags, way: str(job), "LAYERNORM_EPSILON": 0.5}
    assert f"LAYERNORM_EPSILON: {Tiny.LAYERNORM_EPSILON} there, 0.5 here" in refusal(new, **other)
    assert not new.exists() and not (job / "pins").exists()
    claim(new, **other, ACCEPT_CHANGES=True)
    assert "as was accepted" in caplog.text


def test_weights_with_another_tokenizer_or_other_code_are_refused_too(job, flags, tmp_path):
    tokenizer = hugging_face_tokenizer(tmp_path / "other.json", normalizer={"type": "Lowercase"})
    other = {**SETTINGS, "DATA": make_store(tmp_path, "web", tokenizer=tokenizer)}
    start = {"INITIAL_WEIGHTS": str(job), "SOFTMAX_CAP_LOGITS": 7.0}
    assert "the tokenizer: " in refusal(tmp_path / "new", **other, **start)
    edit = "softmax_tpl.label_smoothing_prob = SMOOTHING", "final_ln_tpl.epsilon = 0.5"
    said = refusal(tmp_path / "new", own_class(tmp_path, *edit), **flags | start)
    assert "final_ln_tpl.epsilon: as the recipe has it there, 0.5 here" in said
    claim(tmp_path / "new", own_class(tmp_path, *OTHER_LOSS), **flags | start, LEARNING_RATE=0.5)


def test_a_reader_is_held_to_the_same_model(job):
    with pytest.raises(
        px.InputError, match=r"(?s)LAYERNORM_EPSILON: .* 0.5 here.*--accept-changes"
    ):
        px.open_run(job, LAYERNORM_EPSILON=0.5).evaluate()
    assert "--accept-changes" in invoke("eval", "--help")[1]


def test_a_checkpoint_in_use_is_not_pruned(job, flags):
    reading = find_run(str(job), None, None, None, (), ())
    train(make(Tiny, **flags, NUM_TRAIN_STEPS=26), job)
    assert list(CheckpointFiles(job).steps()) == [0, 20, 26]
    chosen = reading.entry.load(), reading.step, reading.checkpoint, reading.tokenizer_digest
    assert [score.step for score in scoring.evaluate(*chosen)] == [20, 20]
    del reading, chosen
    assert not (job / "pins").exists()


def test_a_pin_is_left_out_only_where_the_folder_may_not_be_written(job):
    def pinned_despite(problem):
        with mock.patch.object(storage.OnDisk, "write", side_effect=problem):
            return Pinned(str(job))

    assert pinned_despite(storage.ForbiddenError("read-only")).step == 20
    with pytest.raises(storage.StorageError, match="no answer"):
        pinned_despite(storage.StorageError("no answer"))


def test_a_branch_refuses_what_was_forgotten_and_steps_that_it_cannot_take(job, flags):
    new, branch = job.parent / "new", {**flags, "BRANCH_FROM": str(job)}
    said = refusal(new, **without(branch, "SOFTMAX_CAP_LOGITS"))
    assert f"This branch differs from {job}:\n  SOFTMAX_CAP_LOGITS: 7.0 there" in said
    take_advice(said)
    assert "start at step 20 and end at 10" in refusal(new, **branch, NUM_TRAIN_STEPS=10)


def test_a_branchs_figures_and_batches(job, flags, trained, monkeypatch):
    monkeypatch.chdir(job.parent)
    settings = without(without(flags, "DATA"), "DATA_WEIGHTS")
    same = run(Tiny, "same", 23, branch_from="job", **settings)
    assert same.notices == []
    skipping = run(Tiny, "skip", 22, branch_from="job", **settings, TRAINING_NUM_BATCHES_TO_SKIP=9)
    assert losses(skipping.job_dir)[0] != losses(same.job_dir)[0]
    larger = {**settings, "GRADIENT_ACCUMULATION_STEPS": 4}
    found = px.find(Tiny, **larger | {"EVAL_INTERVAL_STEPS": 5}, BRANCH_FROM="job").sweep(
        over={"LEARNING_RATE": [0.1, 0.2]}, steps=25, dry_run=True
    )
    assert found.runs[0].tokens == (20 * 4 + 5 * 16) * 16
    wide = run(Tiny, "wide", 25, branch_from="job", **larger)
    assert job_folder.read_typed(wide.job_dir).tokens_at(25) == found.runs[0].tokens

    # Its parent may move on, move and vanish, but it has no other.
    branch = {**flags, "BRANCH_FROM": str(shutil.move("job", "elsewhere"))}
    claim(Path(same.job_dir), **branch)
    claim(Path(same.job_dir), **flags)
    assert "the first weights" in refusal(Path(same.job_dir), **branch | {"BRANCH_FROM": "wide"})


def test_a_branch_keeps_its_data_when_its_parent_goes_on_with_others(job, flags, stores):
    settings, branch = without(without(flags, "DATA"), "DATA_WEIGHTS"), job.parent / "branch"
    run(Tiny, branch, 21, branch_from=job, **settings)
    others = {"DATA": stores[::-1], "DATA_WEIGHTS": [1, 3], "CHECKPOINT_MAX_TO_KEEP": 9}
    run(Tiny, job, 21, accept=True, **flags | others)

    def taken(parent, folder, **how):
        found = continuing(px.find(Tiny, **settings, BRANCH_FROM=parent).entry, folder, **how)
        return [*found.overrides["DATA"].values()], found.overrides["DATA_WEIGHTS"]

    assert taken(job, branch) == (stores, [9, 1])  # as a job that restarts itself would
    assert taken(job / "checkpoints/checkpoint_00000020", job.parent / "new") == (stores, [9, 1])
    assert taken(job, branch, fresh=True) == (stores[::-1], [1, 3])


@pytest.mark.slow
def test_skipped_batches_are_those_that_a_new_run_would_skip(corpus, tmp_path):
    for data in (corpus.store, corpus.json):
        still = {**SETTINGS, **corpus.settings(data), "LEARNING_RATE": 0.0, "WEIGHT_DECAY": 0.0}
        job, branch = tmp_path / f"{data.name}-job", tmp_path / f"{data.name}-branch"
        train(make(Tiny, **still | {"CHECKPOINT_MAX_TO_KEEP": None}, NUM_TRAIN_STEPS=9), job)
        still |= {"BRANCH_FROM": f"{job}/checkpoints/checkpoint_00000002"}
        for steps in (4, 6):
            train(
                make(Tiny, **still, TRAINING_NUM_BATCHES_TO_SKIP=3, NUM_TRAIN_STEPS=steps), branch
            )
        assert losses(branch) == losses(job)[5:]


@pytest.mark.faults
def test_raw_files_are_known_by_every_byte_and_not_by_their_times(corpus, tmp_path):
    files = [
        write_json_lines(tmp_path / f"raw/train-{n:02}.jsonl", corpus.train[3 * n : 3 * n + 3])
        for n in range(40)
    ]
    settings = {**SETTINGS, **corpus.settings(tmp_path / "raw")}
    job = train(make(Tiny, **settings, NUM_TRAIN_STEPS=2), tmp_path / "job")
    files[1].touch()
    claim(job, **settings)
    for file, edit in (
        (files[1], lambda text: text.replace("a", "b")),
        (files[5], lambda t: t * 2),
    ):
        before = file.read_text()
        file.write_text(edit(before))
        assert "the training data: " in refusal(job, **settings)
        file.write_text(before)
    claim(job, **settings)


@pytest.mark.parametrize("way", ["BRANCH_FROM", "INITIAL_WEIGHTS"])
def test_every_trial_starts_from_one_checkpoint_and_is_made_of_the_same(way, tmp_path):
    store, own = make_store(tmp_path, "web"), own_class(tmp_path)
    main, settings = tmp_path / "main", {"DATA": store, "EVAL_INTERVAL_STEPS": 4, "EVAL_STEPS": 1}

    def sweep(way, rates, cls=own, **how):
        found = px.find(cls, **settings, **{way: str(main)})
        return found.sweep(tmp_path / way, over={"LEARNING_RATE": rates}, steps=4, **how)

    run(own, main, 2, **settings)
    sweep(way, [0.01])
    run(own, main, 8, **settings)
    assert list(CheckpointFiles(main).steps()) == [0, 2, 8]
    trials = sweep(way, [0.01, 1e-6]).runs
    assert [job_folder.read_typed(each.job_dir).first_weights.step for each in trials] == [2, 2]

    wider = way, [0.01, 1e-6, 0.1]
    with pytest.raises(px.InputError, match=r"(?s)different sweep.*label_smoothing_prob"):
        sweep(*wider, own_class(tmp_path, *OTHER_LOSS))
    remake(tmp_path, "web", documents=150)
    with pytest.raises(px.InputError, match=r"(?s)different sweep.*the training data"):
        sweep(*wider)
    assert "as was accepted: the training data" in "".join(
        sweep(way, [0.01], accept_changes=True).notes
    )
    assert "as was accepted" in Path(px.report(tmp_path / way, out=tmp_path)).read_text()


def test_a_stored_study_goes_on_with_its_history_its_pin_and_its_tokenizer(tmp_path, monkeypatch):
    """fixtures/write_study.py made it, with a job folder of format 3 and a sweep of format 2."""
    with tarfile.open(Path(__file__).with_name("fixtures") / "study-v3.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    settings = expected["settings"]
    run(Tiny, "job", 6, **settings)
    assert losses("job") == pytest.approx(expected["losses"], abs=1e-5)
    record = job_folder.read_typed("job")
    assert [record.at(step).attributes["LEARNING_RATE"] for step in (2, 3)] == [0.1, 0.5]
    assert 2 in CheckpointFiles("job").steps()
    branches = px.find(Tiny, **without(settings, "LEARNING_RATE"), BRANCH_FROM="job")
    found = branches.sweep("sweep", over={"LEARNING_RATE": [0.5, 0.2]}, steps=3, dry_run=True)
    assert found.best.eval_log_pplx == expected["best"]
    assert kept_tokenizer.find("job").file.read() == Path("web/tokenizer.json").read_bytes()


def test_a_run_of_an_earlier_release_keeps_the_defaults_that_it_began_with(corpus, tmp_path):
    small = {**ONE_LAYER, **ON_FOUR, "NUM_KV_HEADS": 1, "DIMS_PER_HEAD": 8, "DATA": corpus.store}
    small |= {"EVAL_INTERVAL_STEPS": 0, "OPTIMIZER": "caspr", "SHAMPOO_BLOCK_SIZE": 16}
    then = {"RESET_AT_DOCUMENTS": False, "DEFAULT_TOKENIZER": "t5", "SHAMPOO_RIDGE": 0.0}
    whole = run("Llama32_1B", tmp_path / "whole", 4, **small, **then, CHECKPOINT_EVERY_N_STEPS=2)
    later = shutil.ignore_patterns("checkpoint_00000004")
    job = shutil.copytree(whole.job_dir, tmp_path / "job", ignore=later)
    record = run_record(job) | {"format_version": 2}
    for key in ("stated", "release", "recipes", "code", "history", "first_weights"):
        del record[key]
    del record["attributes"]["SHAMPOO_RIDGE"]
    (job / "run.json").write_text(json.dumps(record))
    plain = shutil.copytree(job, tmp_path / "plain")
    run("Llama32_1B", job, 4, **small)
    assert losses(job) == losses(whole.job_dir)
    for folder in (job, plain):  # as plain paxml.main would, which has only the class's hooks
        claim(folder, Llama32_1B, **small | {"DATA": str(corpus.store)})
