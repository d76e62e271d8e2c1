"""`make test-harness`: the real lm-eval, on an import and on transformers' own model."""

import itertools
import json
import os

import pytest
from corpora import write_json_lines
from exchanging import TEXT
from helpers import command

from paxml_exps.data.readers.documents import Reading, read_texts

pytestmark = pytest.mark.harness

MODEL = "openai-community/gpt2"
QUESTIONS = [
    {"question": f"The capital of {land} is", "answer": f" {city}", "choices": [city, "a", "here"]}
    for land, city in [("France", "Paris"), ("Italy", "Rome"), ("Peru", "Lima"), ("Japan", "Tokyo")]
]


def write_task(folder, name, file, metrics, **more):
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}},
        "test_split": "test",
        "metric_list": [{"metric": metric} for metric in metrics],
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config | more))
    return name


@pytest.fixture
def compare(transformers, from_the_hub, tmp_path):
    def check(tasks, items):
        options = "--tasks", ",".join(tasks), "--include-path", tmp_path, "--items", items, "--json"
        result = command("eval", from_the_hub(MODEL), *options, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        ours = json.loads(result.stdout)
        theirs = transformers("harness", MODEL, tasks, tmp_path, items)
        assert set(ours["tasks"]) == set(theirs)
        for name, task in ours["tasks"].items():
            expected = {metric: theirs[name][f"{metric},none"] for metric in task["metrics"]}
            print(name, task["metrics"], "and with transformers", expected)
            assert expected and task["metrics"] == pytest.approx(expected, rel=1e-4)
        return ours

    return check


def test_each_kind_of_request_scores_as_with_transformers(compare, tmp_path):
    questions, documents = tmp_path / "questions.json", tmp_path / "documents.json"
    questions.write_text(json.dumps(QUESTIONS))
    documents.write_text(json.dumps([{"text": TEXT}, {"text": " ".join([TEXT] * 22)}]))
    asked = {"doc_to_text": "question", "doc_to_target": "answer", "target_delimiter": ""}
    written = {"generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 12}, "num_fewshot": 2}
    whole = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    tasks = [
        write_task(
            tmp_path, "last", questions, ["perplexity", "acc"], output_type="loglikelihood", **asked
        ),
        write_task(tmp_path, "written", questions, ["exact_match", "chrf"], **asked, **written),
        write_task(tmp_path, "whole", documents, ["word_perplexity", "bits_per_byte"], **whole),
    ]
    scores = compare(tasks, 4)["tasks"]
    assert scores["written"]["metrics"]["exact_match"] > 0
    assert (scores["written"]["fewshot"], scores["whole"]["items"]) == (2, 2)


@pytest.mark.skipif(not os.environ.get("DOCUMENTS"), reason="DOCUMENTS names no file")
def test_a_validations_bits_per_byte_are_the_harnesss(transformers, from_the_hub, tmp_path):
    """The harness gets 24 documents end to end, as a validation reads them, and also one by one."""
    file = os.environ["DOCUMENTS"]
    texts = [text.decode() for text in itertools.islice(read_texts(file, Reading()), 24)]
    files = {"apart": texts, "joined": ["".join(texts)]}
    whole = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    for name, documents in files.items():
        written = write_json_lines(tmp_path / f"{name}.jsonl", documents)
        write_task(tmp_path, name, written, ["bits_per_byte"], **whole)
    job, raw, ours = from_the_hub(MODEL), tmp_path / "apart.jsonl", {}
    for eos in ("--no-eos", "--eos"):
        options = "--validation", raw, "--tokenizer", job, "--out", tmp_path / eos, eos
        result = command("data", "prepare", tmp_path / "joined.jsonl", *options, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        sets = "--set=FPROP_DTYPE=float32", "--set=PERCORE_EVAL_BATCH_SIZE=1", "--json"
        result = command("eval", job, "--data", tmp_path / eos, *sets, cwd=tmp_path, XLA_FLAGS="")
        assert result.returncode == 0, result.stderr
        ours[eos] = json.loads(result.stdout)
        print(eos, ours[eos]["validations"], flush=True)
    found = transformers("harness", MODEL, [*files], tmp_path, len(texts))
    theirs = {name: found[name]["bits_per_byte,none"] for name in files}
    print(f"The harness, on {(size := len(files['joined'][0].encode())):,} bytes:", theirs)
    assert ours["--no-eos"]["eval_bits_per_byte"] == pytest.approx(theirs["joined"], rel=0.01)
    assert all(0.995 * size < each["eval_bytes"] < size for each in ours.values())


@pytest.mark.skipif(not os.environ.get("HELLASWAG"), reason="HELLASWAG names no file")
def test_200_hellaswag_items_score_as_with_transformers(compare, tmp_path):
    task = write_task(
        *(tmp_path, "local_hellaswag", os.path.abspath(os.environ["HELLASWAG"])),
        ["acc", "acc_norm"],
        output_type="multiple_choice",
        doc_to_text="ctx",
        doc_to_target="label",
        doc_to_choice="endings",
    )
    assert compare([task], 200)["tasks"][task]["items"] == 200


def test_a_mistake_in_a_task_is_a_short_error(from_the_hub, tmp_path):
    write_task(tmp_path, "lost", tmp_path / "absent.json", ["acc"])
    for task, said in (("hellaswog", "Did you mean hellaswag"), (tmp_path / "lost.yaml", "absent")):
        result = command("eval", from_the_hub(MODEL), "--tasks", task, cwd=tmp_path)
        assert result.returncode == 2 and said in result.stderr, result.stderr
