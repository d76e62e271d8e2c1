"""Which runs are ranked together, and what is said of a lead. The job folders are made up."""

import json
import math

import numpy as np
import pytest
from corpora import hugging_face_tokenizer, write_json_lines
from helpers import invoke
from scipy import stats
from sweeping import write_run

import paxml_exps as px
from paxml_exps.api import training
from paxml_exps.api.sweeping import here
from paxml_exps.formats import job_folder, metrics_file
from paxml_exps.sweeps import seeds
from paxml_exps.sweeps.outcomes import Outcome, outcome_of
from paxml_exps.sweeps.ranking import Ranking
from paxml_exps.sweeps.seeds import Setting


@pytest.fixture
def run(tmp_path):
    def written(name, loss, recorded=(), **settings):
        folder = write_run(tmp_path / name, lambda step: loss, NUM_TRAIN_STEPS=2, **settings)
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(record | dict(recorded)))
        return outcome_of(name, job_folder.read_typed(folder), metrics_file.rows_in(folder))

    return written


def names(ranking):
    return [[each.name for each in group] for group in ranking.groups]


def test_tokenizers_on_the_same_text_are_ranked_by_bits_per_byte(run):
    letters = run("letters", 1.0, tokenizer="a", data="a", text=(7, "same"))
    words = run("words", 3.0, tokenizer="b", data="b", text=(28, "same"))
    (group,) = Ranking.of([letters, words]).groups
    assert ([*group], group.key) == ([words, letters], "eval_bits_per_byte")
    assert group.score(words) == pytest.approx(0.75 / math.log(2))
    for text, said in [((28, "other"), "spell different texts"), (None, "not every run recorded")]:
        other = run(f"other-{bool(text)}", 0.1, tokenizer="c", data="c", text=text)
        ranking = Ranking.of([other, letters, words])
        assert names(ranking) == [["words", "letters"], [other.name]] and said in ranking.why_apart


def test_sets_are_told_apart_by_any_digest_that_both_records_have(run):
    old = run("old", 2.0)
    new, edited = (
        run(name, 1.0, {"validation_contents": {"C4Validation": name}}, text=(9, "same"))
        for name in ("new", "edited")
    )
    assert names(Ranking.of([old, new, edited])) == [["new", "old"], ["edited"]]
    assert len(Ranking.of([new, run("spelled", 1.0, text=(9, "other"))]).groups) == 2
    assert len(Ranking.of([new, run("shuffled", 1.0, data="w", text=(9, "same"))]).groups) == 2


def test_settings_are_ranked_by_their_mean_and_a_small_lead_is_called_chance(run):
    def rate(value, *losses):
        return [
            run(f"{value}-{seed}", loss, LEARNING_RATE=value, RANDOM_SEED=seed)
            for seed, loss in enumerate(losses)
        ]

    lucky, steady, bad = rate(0.1, 2.90, 3.20), rate(0.2, 3.00, 3.02), rate(0.3, 5.0, 5.1)
    (group,) = Ranking.of([*lucky, *steady, *bad]).groups
    assert [group.rank(each) for each in (*lucky, *steady, *bad)] == [2, 2, 1, 1, 3, 3]
    assert "leads 0.1-0 by 0.04" in group.verdict and "is within the spread" in group.verdict
    assert "is beyond the spread" in Ranking.of([*steady, *bad]).groups[0].verdict
    assert "spread of seeds is unknown" in Ranking.of([lucky[0], bad[1]]).groups[0].verdict
    assert "has the same" in Ranking.of([steady[0], *rate(0.6, 3.00)]).groups[0].verdict
    assert "none is the best" in Ranking.of(steady).groups[0].verdict
    assert "unknown" in Ranking.of([*rate(0.4, 3.0, 3.0), bad[0]]).groups[0].verdict
    assert "0.5-1 diverged" in " ".join(Ranking.of(rate(0.5, 3.0, math.nan)).caveats())


def test_runs_that_differ_in_more_than_a_seed_are_no_repeats(run):
    first = run("first", 3.0, {"first_weights": {"given": "a", "step": 1}})
    for name, step, repeats in [("same", 1, True), ("later", 2, False)]:
        other = run(name, 3.1, {"first_weights": {"given": "a", "step": step}}, TRAINING_SEED=1)
        assert seeds.differ_only_in_seed(first, other) == repeats
    assert not seeds.differ_only_in_seed(first, first)


@pytest.mark.parametrize("counts", [(2, 2), (3, 2), (3, 1)])
def test_the_margin_is_that_of_students_test(counts):
    rng = np.random.default_rng(0)
    best, other = (Setting([Outcome("")] * n, [*rng.normal(3, 0.01, n)]) for n in counts)
    low, high = stats.ttest_ind(other.scores, best.scores).confidence_interval(0.95)
    assert seeds.gap_between(best, other, []).margin == pytest.approx((high - low) / 2)


@pytest.fixture
def trained(monkeypatch):
    """Lists what was trained. The rate of 0.01 is better on average, and 0.1 has the best seed."""
    losses, legs = {0.01: [3.0, 3.1], 0.1: [2.9, 3.6], 0.5: [4.0, 4.1]}, []

    def train(entry, job_dir, trackers):
        values, first = entry.spec.values, job_folder.read_record(job_dir).get("step", 0)
        legs.append((values.LEARNING_RATE, values.RANDOM_SEED, first))
        write_run(
            job_dir, lambda _: losses[values.LEARNING_RATE][values.RANDOM_SEED], entry.spec, first
        )

    monkeypatch.setattr(here, "_preflight", lambda scheduler: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    monkeypatch.setattr(training, "train", train)
    return legs


def test_a_sweep_halves_and_ranks_whole_settings(tmp_path, trained):
    over = {"LEARNING_RATE": [0.1, 0.01, 0.5], "RANDOM_SEED": [0, 1]}
    options = {"over": over, "data": "demo", "steps": 4, "halve_at": [2]}
    found = px.find("C4SpmdGpt3Tiny").sweep(tmp_path, **options)
    assert trained[6:] == [(rate, seed, 2) for rate in (0.1, 0.01) for seed in (0, 1)]
    assert [(each.rank, each.within_spread) for each in found.runs[::2]] == [
        (1, None),
        (2, True),
        (3, None),
    ]
    assert (found.best.overrides["LEARNING_RATE"], found.best.mean) == (0.01, pytest.approx(3.05))
    words = "--over=LEARNING_RATE=0.1,0.01,0.5", "--over=RANDOM_SEED=0,1", "--halve-at=2"
    _, said = invoke(
        "sweep", "C4SpmdGpt3Tiny", *words, "--data=demo", "--steps=4", "--job-dir", tmp_path
    )
    assert "trial-003: --set LEARNING_RATE=0.01\n" in said and "within the spread" in said


def test_a_halving_is_priced_with_all_the_seeds_that_go_on():
    over = {"LEARNING_RATE": [1e-3, 2e-3, 3e-3], "RANDOM_SEED": [0, 1]}
    found = px.find("Smol125M").sweep(over=over, halve_at=[1], target="v4-8", dry_run=True)
    assert found.chip_hours == pytest.approx(4 * found.runs[0].chip_hours, rel=1e-3)


def test_a_sweep_is_told_beforehand_what_it_cannot_rank(tmp_path, corpus):
    def store(name, tokenizer, train, validation):
        files = [write_json_lines(tmp_path / f"{t}.jsonl", [t]) for t in (train, validation)]
        px.prepare_data(files[0], validation=files[1], out=tmp_path / name, tokenizer=tokenizer)
        return str(tmp_path / name)

    def told(data=None, **over):
        found = tiny.sweep(over=over, data=data, dry_run=True)
        return " ".join(note for note in found.notes if "separate groups" in note)

    tiny = px.find("C4SpmdGpt3Tiny", MAX_EPOCHS=10**9)
    of_bytes = hugging_face_tokenizer(tmp_path / "tokenizer.json")
    first = store("first", of_bytes, "abc", "bad cab")
    assert not told(DATA=[first, store("more", of_bytes, "abc def", "bad cab")])
    assert not told(DATA=[first, store("pieces", corpus.tokenizer, "abc", "bad cab")])
    assert "validation data, so" in told(DATA=[first, store("other", of_bytes, "abc", "cab")])
    assert "tokenizer and" in told(DATA=[first, store("both", corpus.tokenizer, "abc", "cab")])
    assert "prove to spell" in told("demo", TOKENIZER=["demo", str(corpus.tokenizer)])
    assert "part of the validation set" in told("demo", EVAL_STEPS=[1, 2])
