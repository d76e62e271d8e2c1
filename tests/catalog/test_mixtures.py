"""The shares of a mixture, and what `show` and `check` say of it."""

import numpy as np
import pytest
from helpers import invoke, invoke_json
from mixing import make_store

from paxml_exps.catalog.corpora.drawing import Drawing, drawing_for
from paxml_exps.catalog.inputs import corpora_in

TINY = ("C4SpmdGpt3Tiny", "--set=MAX_SEQ_LEN=16", "--set=VOCAB_SIZE=512")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    return "--data", make_store(root, "web", documents=600), "--data", make_store(root, "code")


@pytest.mark.parametrize("first", [0, 10**15])
def test_any_thousand_rows_are_three_to_one_within_a_row(first):
    corpora, places = np.transpose(Drawing([(0, [3, 1])]).draw(first, 3001))
    in_each_thousand = np.convolve(corpora, np.ones(1000), "valid")
    assert np.abs(in_each_thousand - 250).max() <= 1
    assert all(set(np.diff(places[corpora == corpus])) == {1} for corpus in (0, 1))


def test_many_corpora_with_awkward_weights_stay_within_a_few_rows():
    weights = [0.1, 0, 1 / 3, 7, 1e-3, 2.5]
    for rows in (1, 999, 10**6 + 7):
        counts = Drawing([(0, weights)]).counts(rows)
        assert sum(counts) == rows and counts[1] == 0
        assert np.abs(counts - rows * np.divide(weights, sum(weights))).max() < 1.5


def test_the_order_is_that_of_every_release():
    drawn = Drawing([(0, [3, 1, 2])]).draw(0, 6)
    assert drawn == [(0, 0), (2, 0), (0, 1), (1, 0), (0, 2), (2, 1)]


def test_weights_change_at_their_step_wherever_the_run_began():
    weights = {"0": [1, 0], "10": [0, 1]}
    assert drawing_for(weights, 4).counts(4 * 12) == [40, 8]
    assert drawing_for(weights, 4, first_step=7, skipped=2).counts(4 * 6) == [20, 4]
    assert drawing_for(weights, 4, first_step=11).counts(4) == [0, 4]


def test_corpora_get_names_that_tell_them_apart():
    assert list(corpora_in(["a/web/", "gs://b/code"])) == ["web", "code"]
    assert list(corpora_in(["/a/store", "/b/store"])) == ["a/store", "b/store"]
    assert list(corpora_in(["/a", "/a"])) == ["a-1", "a-2"]


def test_show_gives_each_corpus_tokens_and_epochs(both):
    shown = invoke_json("show", *TINY, *both, "--weights=3,1", "--weights=100:0,1")
    web, code = shown["corpora"]
    assert (web["name"], web["share"], code["share"]) == ("web", 0.25, 0.75)
    assert web["tokens"] + code["tokens"] == shown["tokens"]
    ids = invoke_json("show", *TINY, *both[:2])["corpora"][0]
    assert web["epochs"] == pytest.approx(ids["epochs"] / 4)


def test_without_weights_every_corpus_is_read_equally_often(both):
    web, code = invoke_json("show", *TINY, *both)["corpora"]
    assert web["epochs"] == pytest.approx(code["epochs"], rel=0.01) and web["share"] > 0.7


@pytest.mark.parametrize(
    ("more", "status", "said"),
    [
        (["--weights=1,9"], 0, "The run reads code"),
        (["--weights=3,1"], 0, "web supplies 75.0% of the run"),
        (["--weights=3,1,1"], 1, "3 weight(s) from step 0, but DATA has 2"),
        (["--weights=0,0"], 2, "not all 0"),
        (["--weights=3,-1"], 2, "from 0 up"),
        (["--weights=3,nan"], 2, "from 0 up"),
        (["--weights=3;1"], 2, "such as 3,1"),
        (["--weights=3,1", "--weights=1,1"], 2, "once for each"),
        (["--weights=5:3,1"], 2, "by step from 0"),
        (["--weights=3,1", "--weights=900:1,1"], 0, "never used"),
        (["--set=TARGET_CORPUS=books"], 1, "Use web or code"),
        (["--set=NUM_TRAIN_EPOCHS=1"], 1, "epochs of its own"),
        (["--data=demo"], 1, "cannot be mixed"),
        (["--data=no/such"], 1, "no/such"),
        (["--set=RESET_AT_DOCUMENTS=True", "--set=PACKED_INPUT=False"], 1, "ignores the bound"),
    ],
)
def test_check(both, more, status, said):
    found, message = invoke("check", *TINY, *both, *more)
    assert found == status and said in message


def test_other_tokenizers_are_refused_and_a_missing_validation_is_named(both, corpus, tmp_path):
    other = make_store(tmp_path / "a", "books", tokenizer=corpus.tokenizer)
    assert "with another tokenizer" in invoke("check", *TINY, *both, "--data", other)[1]
    unscored = make_store(tmp_path / "b", "books", validation=0)
    assert "never scored" in invoke("check", *TINY, *both, "--data", unscored)[1]
    assert invoke("check", *TINY, "--data", unscored, *both)[0] == 1


def test_weights_without_a_mixture_are_idle(both):
    assert "DATA is not a mixture" in invoke("check", *TINY, *both[:2], "--weights=1")[1]


def test_a_launcher_passes_the_mixture_on(both, tmp_path):
    flags = ("--weights=3,1", "--job-dir", tmp_path, "--dry-run", "--processes=1")
    status, script = invoke("launch", "local", *TINY, *both, *flags)
    assert status == 0 and both[3] in script and "DATA_WEIGHTS=[3, 1]" in script


def test_a_branch_is_supplied_from_its_parents_step_on(both, tmp_path):
    (tmp_path / "checkpoint_00001000/state").mkdir(parents=True)
    branch = (f"--set=BRANCH_FROM={tmp_path}", "--set=NUM_TRAIN_STEPS=1002")
    shown = invoke_json("show", *TINY, *both, *branch, "--weights=1,1", "--weights=1000:3,1")
    assert [each["tokens"] for each in shown["corpora"]] == [6 * 16, 2 * 16]


def test_corpora_with_other_separators_get_a_warning(both, tmp_path):
    ended = make_store(tmp_path, "books", eos=True)
    assert "those of books have EOS" in invoke("check", *TINY, *both, "--data", ended)[1]
