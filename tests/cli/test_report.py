import json
import math
import re

import pytest
import sweeping
from helpers import SPECS, invoke, invoke_json
from reported import Page, train

import paxml_exps as px
from paxml_exps.reporting.report import KIND
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import (
    HellaSwag,
    PairValidation,
    RunState,
    Summary,
    Validation,
)

HOSTILE = "<!--<script>alert('$x$')<\\script> & é"


def write_run(folder, steps, state=RunState.FINISHED, **settings):
    tracker = JobFolder(folder, SPECS["C4SpmdGpt3Tiny"].overridden(settings), {"run_id": "a"})
    tracker.start(steps[0] - 1, 99)
    for step in steps:
        tracker.summary(Summary(step, 1 / step, 0.1, 5.0))
    tracker.validation(Validation(steps[-1], 2.5, 7, HOSTILE))
    tracker.notice(steps[-1], HOSTILE)
    tracker.finish(state, steps[-1])
    return folder


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    first = write_run(tmp_path / HOSTILE, [1, 2, 3], RunState.PREEMPTED, DATA=HOSTILE)
    write_run(first, [4, 5], DATA=HOSTILE, LEARNING_RATE=0.25)
    second = write_run(tmp_path / "second", [1], RunState.DIVERGED, DATA="</script><b>")
    assert invoke("report", first, second, "--out", tmp_path / "new/page.html")[0] == 0
    page = Page((tmp_path / "new/page.html").read_text())
    assert page.tags.count("script") == 2 and "b" not in page.tags
    assert [link for link in page.links if not link.startswith("#")] == []
    assert {HOSTILE, "</script><b>", "diverged"} <= set(page.texts)
    assert [run["name"] for run in page.data["runs"]] == [HOSTILE, "second"]
    assert "preempted at step 3. LEARNING_RATE: 0.003 → 0.25." in "".join(page.texts)
    assert page.texts[2] == "The 2 runs differ in LEARNING_RATE."
    assert "0.003 up to step 3, then 0.25" in page.texts


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("run.json", "{", "run.json is damaged"),
        ("run.json", "[]", "run.json is damaged"),
        ("run.json", json.dumps({"format_version": 4}), "Upgrade it"),
        ("metrics.jsonl", '{"step": 1}\n{"st\n{"step": 3}\n', "line 2"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, file, content, said):
    (write_run(tmp_path, [1]) / file).write_text(content)
    status, text = invoke("report", tmp_path, "--out", tmp_path)
    assert (status, said in text) == (2, True)


@pytest.mark.parametrize("name", ["report", "eval"])
def test_a_folder_that_holds_no_run_is_refused(tmp_path, name):
    write_run(tmp_path / "inner", [1])
    for folder, said in [(tmp_path / "absent", "does not exist"), (tmp_path, "job folder")]:
        status, text = invoke(name, folder)
        assert (status, said in text) == (2, True)


def test_hellaswag_is_drawn_where_a_run_has_it(tmp_path):
    scored, plain = write_run(tmp_path / "scored", [1]), write_run(tmp_path / "plain", [1])
    with (scored / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(HellaSwag(1, 10_042, 0.2859, 0.2955).row()) + "\n")
    page = page_of(tmp_path, [scored, plain])
    assert page.charts("HellaSwag acc_norm") == {"": ["scored"]}
    assert {"0.2955", "of 10,042 at step 1"} <= set(page.texts)


def page_of(tmp_path, folders):
    assert invoke("report", *folders, "--out", tmp_path / "page.html")[0] == 0
    return Page((tmp_path / "page.html").read_text())


def test_fifty_runs_are_ranked_and_plotted_with_the_leaders_in_colour(tmp_path):
    folders = [
        sweeping.write_run(
            tmp_path / f"run{n}",
            lambda step, n=n: 9 - n / 10 if n else math.nan,
            LEARNING_RATE=1.2**-n,
            TRAIN_SPLIT=HOSTILE * (n % 2) + "$",
        )
        for n in range(50)
    ]
    page = page_of(tmp_path, folders)
    names = [text for text in page.texts if re.fullmatch(r"run\d+", text)]
    assert names[:50] == [f"run{n}" for n in reversed(range(50))]
    said = "\n".join(page.texts)
    assert f"The best is {tmp_path}/run49, with a validation loss of 4.1000" in said
    assert "lies at the low edge" in said and said.count("★") == 1
    assert [chart["x_label"] for chart in page.data["scatters"]] == ["LEARNING_RATE", "TRAIN_SPLIT"]
    assert [run["colour"] for run in page.data["runs"]] == [*range(5), *[None] * 45]


def test_the_command_and_its_python_form_give_the_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "a", 0, 20, loss=lambda step: 3, CHECKPOINT_EVERY_N_STEPS=7)
    train(tmp_path / "b", 0, 20, loss=lambda step: 2, batch=8, LEARNING_RATE=0.5)
    found = px.report("a", "b")
    assert found.answer[:2] == [
        "The 2 runs differ in LEARNING_RATE and the global batch.",
        "The best is b, with a validation loss of 2.0000: LEARNING_RATE=0.5 and "
        "the global batch 8.",
    ]
    assert (found.best, found.differences["the global batch"]) == ("b", {"a": "4", "b": "8"})
    assert [(run.name, run.rank, run.score) for run in found.runs] == [("b", 1, 2), ("a", 2, 3)]
    assert found.to_json() == invoke_json("report", "a", "b")
    said = invoke("report", "a", "b")[1]
    assert all(sentence in said for sentence in (*found.answer, *found.caveats, "Wrote "))
    page = Page((tmp_path / "report.html").read_text())
    assert page.texts[2 : 2 + len(found.answer)] == found.answer and page.data["x"] == "tokens"


def test_a_study_of_budgets_is_about_those_and_not_what_follows_from_them(tmp_path):
    folders = []
    for count in (1, 2):
        entry = px.find("SmolTiny", TRAIN_TOKENS=count**2 * 1e7, BATCH_TOKENS=count * 8192).entry
        tracker = JobFolder(tmp_path / str(count), entry.spec)
        tracker.start(0, 9)
        tracker.validation(Validation(9, 4 - count, 7, "web"))
        tracker.finish(RunState.FINISHED, 9)
        folders.append(tmp_path / str(count))
    found = px.report(*folders, out=tmp_path)
    assert found.answer[1].endswith("2.0000: TRAIN_TOKENS=40000000 and BATCH_TOKENS=16384.")


def test_a_loss_on_pairs_shares_no_chart_with_a_language_models(tmp_path):
    pairs, plain = train(tmp_path / "pairs", 0, 1), train(tmp_path / "plain", 0, 1)
    rows = Summary(1, 0.6, 0.1, 5.0, dpo_loss=0.6), PairValidation(1, 0.5, 0.2, 0.7, 9, "web")
    (pairs / "metrics.jsonl").write_text("".join(f"{json.dumps(row.row())}\n" for row in rows))
    page = page_of(tmp_path, [pairs, plain])
    assert list(page.charts("Training loss").values()) == [["pairs"], ["plain"]]
    assert page.charts("Validation margin") == {"on web": ["pairs"]}
    assert "0.5000 (DPO)" in page.texts and page.texts[3].startswith("None of them has won")


def test_seeds_alone_have_no_winner(tmp_path):
    folders = [
        train(tmp_path / str(n), 0, 20, loss=lambda step, n=n: 3 + n, RANDOM_SEED=n) for n in (1, 2)
    ]
    found = px.report(*folders, out=tmp_path)
    assert found.best is None and "none is the best" in found.answer[1]


def test_tokenizers_share_an_axis_only_in_bits_per_byte(tmp_path):
    sets = {"sets": ("web", "code")}
    short = train(tmp_path / "short", 0, 20, loss=lambda step: 2, tokens_per_byte=0.5, **sets)
    long = train(tmp_path / "long", 0, 20, loss=lambda step: 3, tokenizer="u", **sets)
    page = page_of(tmp_path, [short, long])
    assert page.texts[2] == "The 2 runs differ in the tokenizer."
    assert page.texts[3].startswith(f"The best is {long}, with 1.0820 bits per byte")
    both = ["long", "short"]
    assert page.charts("Validation bits per byte") == {"on web": both, "on code": both}
    assert page.charts("Training loss") == {
        "with the tokenizer u": ["long"],
        "with the tokenizer t": ["short"],
    }
    assert [len(names) for names in page.charts("Validation loss").values()] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("other", "said"), [({"tokenizer": "u"}, "the tokenizer."), ({"data": "w"}, "validation data.")]
)
def test_losses_that_cannot_be_compared_are_ranked_apart(tmp_path, other, said):
    folders = [
        sweeping.write_run(tmp_path / str(loss), lambda step, loss=loss: loss, **facts)
        for loss, facts in [(1, other), (3, {}), (2, {})]
    ]
    text = "\n".join((page := page_of(tmp_path, folders)).texts)
    assert list(page.charts("Validation loss").values()) == [["2", "3"], ["1"]]
    assert said in text and "ranked in 2 separate groups" in text
    assert re.findall(r"The best.* is (\S+),", text) == [str(tmp_path / "2")]


def test_a_report_replaces_only_a_report(tmp_path):
    run = write_run(tmp_path / "run", [1, 2])
    (page := tmp_path / "page.html").write_text('<!doctype html>\n<html lang="en">\n<head>\n')
    (empty := tmp_path / "empty").touch()
    before = (file := run / "metrics.jsonl").read_bytes()
    status, said = invoke("report", run, "--out", file)
    assert (status, "is not a report" in said, file.read_bytes()) == (2, True, before)
    assert not any(map(KIND.describes, (page, empty)))
    page.unlink()
    (link := tmp_path / "link.html").symlink_to(page)
    assert invoke("report", run, "--out", page)[0] == 0
    KIND.write(link, re.sub(rb"script-src \S+ ", b"", page.read_bytes()))  # as 0.3.0 began it
    KIND.write(link, b"new")
    assert (link.is_symlink(), page.read_bytes()) == (True, b"new")
