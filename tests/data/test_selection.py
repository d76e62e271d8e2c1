import os

import pytest
from corpora import write_json_lines

from paxml_exps.data.readers.selection import select
from paxml_exps.errors import InputError


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    def choose(files, paths=(".",), validation=()):
        for name in files:
            write_json_lines(tmp_path / name, ["a"])
        found = select(paths, validation, takes_ids=False)
        return [
            [os.path.relpath(source.path) for source in found if source.split == split]
            for split in ("train", "validation")
        ]

    monkeypatch.chdir(tmp_path)
    return choose


def test_a_folder_in_splits_gives_both_and_says_what_it_leaves(chosen, caplog):
    files = ["train.jsonl", "train.parquet", "valid.jsonl.zst", "test.jsonl", "README.md"]
    assert chosen(files) == [["train.jsonl"], ["valid.jsonl.zst"]]
    assert ["test.jsonl" in caplog.text, "train.parquet" in caplog.text] == [True, True]
    assert "README" not in caplog.text


def test_any_other_folder_is_all_training_data(chosen, caplog):
    files = ["a/b/c/d/e/f/emma.txt", "blood-test.txt", "the-great-train-robbery.txt", "x.jsonl"]
    assert chosen([*files, "cover.png", ".hidden.txt"]) == [files, []]
    assert "cover.png" in caplog.text


def test_a_file_named_for_validation_is_never_trained_on(chosen):
    files = ["corpus.jsonl", "validation.jsonl"]
    assert chosen(files) == chosen([], files) == chosen([], ["*"]) == [files[:1], files[1:]]
    assert chosen([], files[1:]) == [files[1:], []]
    files = ["train/0.jsonl", "val/0.jsonl"]
    assert chosen(files, ["train", "val"]) == [files[:1], files[1:]]


def test_patterns_and_names_with_brackets(chosen):
    files = ["é [1].json", "d/a.json", "d/e/b.json"]
    assert chosen(files, ["é [1].json", "d/**/*.json", "d/a.json"]) == [files, []]


def test_the_validation_option_takes_its_files_out_of_training(chosen, caplog):
    files = ["a.jsonl", "b.jsonl", "val.jsonl"]
    assert chosen(files, validation=["b.jsonl"]) == [["a.jsonl"], ["b.jsonl"]]
    assert "val.jsonl" in caplog.text
    assert chosen([], validation=["."]) == [files[:2], files[2:]]
    with pytest.raises(InputError, match="Every training file is also"):
        chosen([], ["a.jsonl"], ["a.jsonl"])


def test_a_link_that_loops_gives_each_file_once(chosen, tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    assert [len(files) for files in chosen(["a.jsonl"])] == [1, 0]


@pytest.mark.parametrize(
    ("files", "path", "said"),
    [
        ([], "absent", "'absent' does not exist"),
        ([], "*.json", "matches no file"),
        ([], ".", "No corpus in .* It is empty"),
        (["a.csv"], ".", "It holds a.csv"),
        (["a/train.json", "b/train.json"], ".", "several corpora"),
    ],
)
def test_nothing_to_read(chosen, files, path, said):
    with pytest.raises(InputError, match=said):
        chosen(files, [path])


@pytest.mark.parametrize("path", [".", "**/*.jsonl"])
def test_splits_are_known_by_any_folder_above(chosen, caplog, path):
    files = [f"{split}/web/0.jsonl" for split in ("train", "validation", "test")]
    assert chosen(files, [path]) == [files[:1], files[1:2]]
    assert "test/web/0.jsonl" in caplog.text


@pytest.mark.parametrize("path", [".", "*"])
def test_two_forms_of_a_file_count_once_and_no_document_passes_for_a_config(chosen, caplog, path):
    files = ["a.json", "config.txt", "features.md", "a.json.gz", "a.jsonl"]
    assert chosen(files, [path]) == [files[:3], []]
    assert "a.json.gz" in caplog.text
