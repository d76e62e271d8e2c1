"""The kinds of rows and files that hold chats, and where their template comes from."""

import csv
import gzip
import json
import re

import pyarrow
import pytest
from chat_cases import CALL, ROWS, SYSTEM, assistant, source_of, user, write_rows, write_tokenizer
from chatting import passages, prepared, trained
from helpers import invoke
from pyarrow import feather, parquet

import paxml_exps as px
from paxml_exps.data.store import cached
from paxml_exps.data.store_source import StoreSource
from paxml_exps.errors import InputError

ASKED = "<|im_start|>system\nAnswer briefly.<|im_end|>\n<|im_start|>user\nAdd\n\n1 1<|im_end|>\n"
PROMPT = [SYSTEM, user("Add\n\n1 1")]
TOLD = {"system": SYSTEM["content"]}
TURN = [user("Hi"), assistant("Ho")]


def shared(*messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[each["role"]], "value": each["content"]} for each in messages]


def test_every_kind_of_row_gives_the_same_example(model):
    parts = [{"type": "text", "text": "2"}]
    rows = [
        {"messages": [*PROMPT, assistant("2")], "id": 7},
        {"messages": [*PROMPT, assistant(parts, tool_calls=None)], "tools": None},
        {"prompt": PROMPT, "completion": [assistant("2")]},
        {"prompt": "Add\n\n1 1", "completion": "2", **TOLD},
        {"conversations": shared(*PROMPT, assistant("2"))},
        {"instruction": "Add", "input": "1 1", "output": "2", **TOLD},
    ]
    wanted = [f"{ASKED}<|im_start|>assistant\n", "2<|im_end|>", "\n"]
    assert passages(prepared(model, rows)) == [wanted] * len(rows)


def test_the_answers_in_a_prompt_are_not_trained(model):
    rows = [{"prompt": [*TURN, user("And?")], "completion": [assistant("So")]}]
    assert trained(prepared(model, rows)) == [["So<|im_end|>"]]


def test_every_kind_of_pair_keeps_both_sides(model):
    prompt, good, bad = [*TURN, user("And?")], assistant("Good"), assistant("Bad")
    said = "\n\nHuman: Hi\n\nAssistant: Ho\n\nHuman: And?\n\nAssistant: "
    rows = [
        {"prompt": prompt, "chosen": [good], "rejected": [bad]},
        {"prompt": prompt, "chosen": "Good", "rejected": "Bad"},
        {"chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {"prompt": "And?", "chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {"conversations": shared(*prompt), "chosen": shared(good)[0], "rejected": shared(bad)[0]},
        {"chosen": f"{said}Good", "rejected": f"{said}Bad"},
    ]
    first, *others = passages(prepared(model, rows))
    assert (first[1::2], others) == (["Good<|im_end|>", "Bad<|im_end|>"], [first] * len(others))
    assert first[2] == "\n" + first[0]
    texts = [{"chosen": "It is blue.", "rejected": "It is black."}]
    assert passages(prepared(model, texts, chat_template="plain")) == [
        ["<s>It is", " blue.<|im_end|>", "<s>It is", " black.<|im_end|>"]
    ]


def _write_table(file, rows):
    with file.open("w", newline="") as text:
        writer = csv.writer(text, delimiter=";" if file.suffix == ".csv" else "\t")
        writer.writerows([["Tools", "Messages"], *([*map(json.dumps, r.values())] for r in rows)])


def _write_tfrecord(file, rows):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(file)) as writer:
        for row in rows:
            example = tf.train.Example()
            for key, value in row.items():
                example.features.feature[key].bytes_list.value.append(json.dumps(value).encode())
            writer.write(example.SerializeToString())


WRITERS = {
    "array.json": lambda file, rows: file.write_text(json.dumps(rows, indent=1), "utf-16"),
    "rows.jsonl.txt": write_rows,
    "rows.jsonl.gz": lambda f, rows: f.write_bytes(gzip.compress(write_rows(f, rows).read_bytes())),
    "rows.parquet": lambda file, rows: parquet.write_table(pyarrow.Table.from_pylist(rows), file),
    "rows.arrow": lambda file, rows: feather.write_feather(pyarrow.Table.from_pylist(rows), file),
    "rows.csv": _write_table,
    "rows.tsv": _write_table,
    "rows.tfrecord": _write_tfrecord,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_examples(tmp_path, name):
    """Arrow gives each call the arguments of both, with null for those that it lacks."""
    other = {**CALL, "function": {"name": "sky", "arguments": {"hour": 9}}}
    rows = [ROWS["tools"], {"tools": None, "messages": [user("Hi"), assistant(tool_calls=[other])]}]
    model = write_tokenizer(tmp_path / "model", "olmo")
    WRITERS[name](tmp_path / name, rows)
    found, wanted = (trained(prepared(model, each)) for each in (tmp_path / name, rows))
    assert found == wanted


def test_rows_with_the_text_field_are_text_unless_they_are_asked_for_as_chats(model, caplog):
    rows = [{"instruction": "Hi", "output": "Ho", "text": "Hi Ho"}]
    as_text = prepared(model, rows)
    assert "add --chats" in caplog.text
    assert "chats" not in json.loads((as_text / "manifest.json").read_text())
    assert trained(prepared(model, rows, chats=True)) == [["Ho<|im_end|>"]]


def test_an_end_token_that_a_message_spells_out_is_reported(model, caplog):
    prepared(model, [{"messages": TURN}, {"prompt": "Hi", "completion": "Ho<|im_end|>"}])
    assert re.search(r"<\|im_end\|> within a message become that end token.* line 2", caplog.text)


def test_control_characters_in_a_row_do_not_reach_the_terminal(model):
    store = prepared(model, [{"prompt": "Hi\x1b]0;title\x07", "completion": "No\rHo"}])
    said = invoke("data", "inspect", store)[1]
    assert r"Hi\x1b]0;title\x07" in said and r"[[No\rHo" in said


def test_the_template_comes_from_the_model_or_the_flag(tmp_path):
    def ends(model, rows=({"messages": TURN},), **options):
        return [texts[-1] for texts in trained(prepared(model, [*rows], **options))]

    names = {"default": "olmo", "tool_use": "qwen3"}
    listed = [{"name": name, "template": source_of(family)} for name, family in names.items()]
    model = write_tokenizer(tmp_path / "model", chat_template=listed)
    both = [{"messages": TURN}, {"messages": TURN, "tools": ROWS["tools"]["tools"]}]
    plain, thinking = "Ho<|im_end|>", "<think>\n\n</think>\n\nHo<|im_end|>"
    assert ends(model, both) == [plain, thinking]
    assert ends(model, chat_template="tool_use") == [thinking]
    base = write_tokenizer(tmp_path / "base", chat_template=None)
    with pytest.raises(InputError, match=r"has no chat template.*--chat-template"):
        ends(base)
    assert ends(base, chat_template=model) == [plain]
    (file := model / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbf" + source_of("gemma3").replace("\n", "\r\n").encode()
    )
    assert ends(model) == ends(base, chat_template=file) == ["Ho<end_of_turn>"]
    with pytest.raises(InputError, match=r"nowhere\.jinja does not exist"):
        ends(model, chat_template="nowhere.jinja")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"question": "Hi"}, r'it has the fields \["question"\], and a chat needs'),
        ({"messages": "[{'role': 'user'}]"}, '"messages" is a text that is not JSON'),
        ({"messages": ["Hi"]}, "each message must be an object"),
        ({"messages": [{"role": "helper", "content": "Ho"}]}, "the role 'helper'"),
        ({"messages": [user("Hi"), {"role": "assistant", "text": "Ho"}]}, 'has no "content"'),
        ({"messages": [user([{"type": "image"}]), TURN[1]]}, "must be text"),
        ({"messages": [user("Hi"), assistant("Ho", weight=0.5)]}, 'the "weight" 0.5'),
        (
            {"messages": [user("Hi"), assistant("Ho", function_call={"name": "f"})]},
            "templates drop",
        ),
        ({"prompt": "Hi", "completion": "No", "label": False}, "as a bad one"),
        ({"messages": [*TURN, user("And?")], "completion": "So"}, "would be lost"),
        ({"prompt": "Hi", "completion": 4}, "must be a text or a list of messages"),
        ({"prompt": "Hi", "chosen": "A", "rejected": "B"}, "some rows are pairs"),
        ({"chosen": TURN, "rejected": [user("Other"), TURN[1]]}, "must answer the same prompt"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_or_counted(model, row, reason):
    rows = [{"messages": TURN}, row]
    with pytest.raises(InputError, match=rf"\.jsonl, line 2: .*{reason}"):
        prepared(model, rows)
    train = px.inspect_data(prepared(model, rows, skip_refused=True)).train
    assert (train.documents, train.empty_texts) == (1, 1)


def test_what_would_lose_the_mask_or_change_the_ids_is_refused(model, tmp_path, corpus):
    file = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("<new>"), TURN[1]]}])
    with pytest.raises(InputError, match="SeqIO would lose"):
        StoreSource(prepared(model, file))
    with pytest.raises(InputError, match="takes only as a store"):
        cached.store_for(str(file), str(model / "tokenizer.json"))
    assert "takes only as a store" in " ".join(
        invoke("check", "SmolTiny", "--data", file)[1].split()
    )
    with pytest.raises(InputError, match="Leave out --bos"):
        prepared(model, file, bos=True)
    with pytest.raises(InputError, match=r"need the model's tokenizer\.json"):
        px.prepare_data(file, out=tmp_path / "out", tokenizer=corpus.tokenizer)
    write_tokenizer(model, added_tokens_decoder={"999": {"content": "<new>"}})
    with pytest.raises(InputError, match="it has <new>, which the model's settings declare"):
        prepared(model, file)
