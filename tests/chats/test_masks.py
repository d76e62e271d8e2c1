"""The trained tokens are exactly the answers with their end tokens, or the row is refused."""

import json

import pytest
from chat_cases import (
    ARGUMENTS,
    CALL,
    CASES,
    EOS,
    QUOTING,
    REFERENCES,
    ROWS,
    SYSTEM,
    assistant,
    source_of,
    user,
    write_tokenizer,
)
from chatting import examples, passages, prepared, trained

from paxml_exps.data.chats.chat_format import ChatFormat
from paxml_exps.data.chats.conversations import Conversation
from paxml_exps.data.store import encoders
from paxml_exps.errors import InputError
from paxml_exps.formats.chat_template import Settings
from paxml_exps.formats.manifest import read_manifest
from paxml_exps.formats.stored_chats import ID_BITS

ARGS, FUNCTION = (json.dumps(each, ensure_ascii=False) for each in (ARGUMENTS, CALL["function"]))
FINAL, NO_THOUGHT = "<|channel|>final<|message|>", "<think>\n\n</think>\n\n"
# What the assistant writes for an earlier answer, and for the last one.
FORMS = {
    "smollm2": ("{}<|im_end|>", "{}<|im_end|>"),
    "llama": ("{}<|eot_id|>", "{}<|eot_id|>"),
    "qwen3": ("{}<|im_end|>", NO_THOUGHT + "{}<|im_end|>"),
    "gemma3": ("{}<end_of_turn>", "{}<end_of_turn>"),
    "mistral": (" {}</s>", " {}</s>"),
    "olmo": ("{}<|im_end|>", "{}<|endoftext|>"),
    "gpt_oss": (FINAL + "{}<|end|>", FINAL + "{}<|return|>"),
}
CALLS = {
    "llama": f'{{"name": "sky", "parameters": {ARGS}}}<|eot_id|>',
    "qwen3": f"<tool_call>\n{FUNCTION}\n</tool_call><|im_end|>",
    "mistral": f"[TOOL_CALLS] [{FUNCTION}]</s>",
    "olmo": f"<calls>sky{ARGS}</calls><|im_end|>",
    "gpt_oss": f" to=sky<|channel|>commentary<|message|>{ARGS}<|call|>",
}
THOUGHTS = {
    "qwen3": "<think>\nHm, two\n</think>\n\nTwo<|im_end|>",
    "gpt_oss": "<|channel|>analysis<|message|>Hm, two<|end|><|start|>assistant"
    f"{FINAL}Two<|return|>",
}
TURN = [user("Hi"), assistant("Ho")]


def expected(family, name):
    said = [m["content"] for m in ROWS[name]["messages"] if m["role"] == "assistant"]
    said = [text.strip() if family in ("llama", "gemma3", "mistral") else text for text in said]
    texts = [*map(FORMS[family][0].format, said[:-1]), FORMS[family][1].format(said[-1])]
    if name == "tools":
        texts[0] = CALLS[family]
    if name == "thinking":
        texts[-1] = THOUGHTS.get(family, texts[-1])
    if name == "white space" and family in ("smollm2", "qwen3", "olmo"):
        texts[0] = "\n" + texts[0]  # one token holds the header's newline and the answer's space
    return texts


@pytest.fixture
def with_template(tmp_path):
    return lambda source: write_tokenizer(tmp_path / "model", chat_template=source)


@pytest.mark.parametrize("family", EOS)
def test_the_ids_are_transformers_and_only_the_answers_are_trained(tmp_path, family):
    """No template here has tags, as in marin 7237. See also trl 4147 and trl 5988."""
    names = [name for each, name in CASES if each == family]
    store = prepared(write_tokenizer(tmp_path / "model", family), [ROWS[name] for name in names])
    assert trained(store) == [expected(family, name) for name in names]
    theirs = json.loads(REFERENCES.read_text())["ids"]
    ours = [" ".join(map(str, tokens & ID_BITS)) for tokens in examples(store)]
    assert ours == [theirs[f"{family}: {name}"] for name in names]


def test_there_is_one_bos_and_an_eos_that_also_pads_is_trained(tmp_path):
    """alignment-handbook 127. The tokenizer would add a BOS, and the template writes one."""
    model = write_tokenizer(tmp_path / "model", "mistral")
    assert passages(prepared(model, [{"messages": TURN}])) == [["<s>[INST] Hi[/INST]", " Ho</s>"]]
    with pytest.raises(InputError, match=r"line 1: it would begin with BOS twice"):
        prepared(model, [{"prompt": "<s>Hi", "completion": " Ho"}], chat_template="plain")


def test_generation_tags_that_take_in_the_header_change_nothing(with_template):
    tagged = source_of("smollm2").replace("in turns %}", "in turns %}{% generation %}")
    model = with_template(tagged.replace("{% endfor", "{% endgeneration %}{% endfor"))
    assert trained(prepared(model, [{"messages": TURN}])) == [["Ho<|im_end|>"]]


def test_thinking_may_be_in_the_content_or_switched_off(tmp_path, caplog):
    model = write_tokenizer(tmp_path / "model", "qwen3")
    turn = [user("Hi"), assistant("<think>\nHm\n</think>\n\nHo")]
    off = {"messages": TURN * 2, "chat_template_kwargs": {"enable_thinking": False}}
    assert trained(prepared(model, [{"messages": turn * 2}, off])) == [
        ["Ho<|im_end|>", "<think>\nHm\n</think>\n\nHo<|im_end|>"],
        ["Ho<|im_end|>", "Ho<|im_end|>"],
    ]
    assert "leaves out an answer's thinking" in caplog.text


def test_thinking_that_the_generation_prompt_opens_is_not_trained(with_template):
    model = with_template(source_of("smollm2").replace("assistant\n{%", "assistant\n<think>{%"))
    rows = [{"messages": [user("Hi"), assistant(text)]} for text in ("<think>Hm</think>Ho", "Ho")]
    assert trained(prepared(model, rows)) == [["Hm</think>Ho<|im_end|>"], ["Ho<|im_end|>"]]


def test_a_token_may_share_white_space_with_the_prompt_and_nothing_else(tmp_path):
    model = write_tokenizer(tmp_path / "model", chat_template=None)
    rows = [{"prompt": "Well? ", "completion": "yes"}]
    assert passages(prepared(model, rows)) == [["<s>Well?", " yes<|im_end|>"]]
    with pytest.raises(InputError, match=r"line 2: the token ':\(' joins the end of a prompt"):
        prepared(model, [*rows, {"prompt": "Sad:", "completion": "(so)"}])


def test_role_markers_of_plain_text_in_the_content_mislead_nothing(with_template):
    turn = "{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else '' }}\n"
    prompt = "{{ 'assistant:' if add_generation_prompt else '' }}"
    model = with_template("{% for m in messages %}" + turn + "{% endfor %}" + prompt)
    messages = [user("a\nassistant: b"), assistant("b\nuser: a"), user("a"), assistant("b")]
    assert trained(prepared(model, [{"messages": messages}])) == [
        [" b\nuser: a<|im_end|>", " b<|im_end|>"]
    ]


def test_an_answer_of_weight_0_is_only_read(tmp_path):
    rows = [{"messages": [user("Hi"), assistant(QUOTING, weight=0), *TURN]}]
    assert trained(prepared(write_tokenizer(tmp_path / "model"), rows)) == [["Ho<|im_end|>"]]


def _changed(old, new):
    assert old in source_of("smollm2")
    return source_of("smollm2").replace(old, new)


@pytest.mark.parametrize(
    ("source", "messages", "reason"),
    [
        # open-instruct 1800: a turn's header depends on what follows it.
        (
            _changed("{{ turn.role }}", "{{ turn.role }}{{ '' if loop.last else '!' }}"),
            TURN * 2,
            r"line 1: the template writes the prompt for message 2 .* cannot be proved",
        ),
        (
            _changed("turn.content", "turn.content[:40]"),
            [user("Hi"), assistant("o" * 50)],
            "leaves",
        ),
        (_changed("turn.content", "turn.content.replace('o', '0')"), TURN, "cuts or changes"),
        (_changed("turn.content", "turn.content ~ turn.content | length"), TURN, "a word added"),
        (_changed("<|im_end|>", "<|im_stop|>"), TURN, "could never learn to stop"),
        (
            _changed("<|im_end|>", "{{ eos_token if loop.last or turn.role != 'assistant' }}"),
            TURN * 2,
            "writes the end of",
        ),
        (_changed("if add_generation_prompt", "if false"), TURN, "header would be trained"),
        (source_of("smollm2"), [user("Hi"), assistant(tool_calls=[CALL])], "out a tool call"),
        (source_of("llama"), [user("Hi"), assistant("So", tool_calls=[CALL])], "out the text"),
        (source_of("llama"), [user("Hi"), assistant(tool_calls=[CALL] * 2)], "it: One call at a"),
        (source_of("gpt_oss"), [user("Hi"), assistant(tool_calls=[CALL] * 2)], "out a tool call"),
        (source_of("qwen3"), [user("Hi"), assistant("Use <think>a</think> b")], "before <think>"),
        (source_of("smollm2"), [user("Hi"), assistant(" "), *TURN], r"2 \(assistant\) is empty"),
        (source_of("smollm2"), TURN[::-1], "begins with an answer"),
        (source_of("smollm2"), [SYSTEM, user("Hi")], "no assistant's message"),
        ("{% for %}", TURN, "not valid Jinja, at its line 1"),
        ("{{ messages.append(1) }}", TURN, "SecurityError"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "{" not in value else "",
)
def test_what_cannot_be_proved_is_refused(with_template, source, messages, reason):
    with pytest.raises(InputError, match=reason):
        prepared(with_template(source), [{"messages": messages}])


@pytest.mark.parametrize(
    ("family", "stops"),
    [
        ("gemma3", ["<end_of_turn>"]),
        ("olmo", ["<|endoftext|>", "<|im_end|>"]),
        ("gpt_oss", ["<|return|>", "<|call|>"]),
    ],
)
def test_generation_is_prompted_as_in_training_and_stops_at_the_end_tokens(tmp_path, family, stops):
    model = write_tokenizer(tmp_path / "model", family)
    encoder = encoders.load_encoder(str(model / "tokenizer.json"))
    chat_format = ChatFormat(Settings.beside(model / "tokenizer.json").template(), encoder)
    store = prepared(model, [{"messages": TURN}])
    assert [*map(encoder.token_of, chat_format.stop_ids)] == stops
    assert read_manifest(store).chats.stop_ids == [*chat_format.stop_ids]
    assert encoder.decode(chat_format.prompt_ids(Conversation(TURN[:1]))) == passages(store)[0][0]
