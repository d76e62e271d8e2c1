"""`generate --chat` and `chat`, and what the harness is given of a template."""

import json
import signal
import subprocess
import sys

import pytest
from chat_cases import assistant, source_of, user, write_model
from chatting import prepared
from click.testing import CliRunner
from helpers import invoke, invoke_json

import paxml_exps as px
from paxml_exps.cli.app import app
from paxml_exps.lookup.stored_run import find_run
from paxml_exps.training.evaluation.chatting import Prompter
from paxml_exps.training.evaluation.decoding import Decoding

SYSTEM = {"role": "system", "content": "Shout"}
TAUGHT = [
    [user("a"), assistant("one"), user("b"), assistant("two")],
    [user("b"), assistant("six")],
    [SYSTEM, user("a"), assistant("ONE")],
]


def imported(root, family="smollm2"):
    model = write_model(root / "model", family=family)
    return px.import_hf(model, root / "base", unrolled=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("chatting"))


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """It knows the conversations by heart, in another template than the import's."""
    root = tmp_path_factory.mktemp("tuned")
    (file := root / "other.jinja").write_text(source_of("llama"))
    rows = [{"messages": messages} for messages in TAUGHT]
    store = prepared(write_model(root / "model"), rows, chat_template=file)
    sets = {"NEW_CHAT_TEMPLATE": True, "LEARNING_RATE": 0.05, "MAX_SEQ_LEN": 192}
    sets |= {
        "ICI_MESH_SHAPE": [1, 4, 1],
        "CHECKPOINT_EVERY_N_STEPS": 500,
        "SUMMARY_INTERVAL_STEPS": 500,
    }
    return px.find(base.job_dir, **sets).run(root / "job", data=store, steps=200)


def prompter_of(run):
    found = find_run(run.job_dir, None, None, None, (), ())
    return Prompter(found.for_chats.load(), run.job_dir, found.tokenizer_digest)


def test_a_prompt_is_the_templates_and_can_end_inside_an_answer(base):
    prompter = prompter_of(base)
    text = prompter.text([SYSTEM, user("Hi")])
    assert text.endswith("Hi<|im_end|>\n<|im_start|>assistant\n") and "Shout" in text
    assert prompter.text([SYSTEM, user("Hi"), assistant("It is")], goes_on=True) == f"{text}It is"
    assert prompter.codec.decode(prompter.codec.encode(text)) == text  # with no BOS added
    assert prompter.content_of("Ho", [user("Hi")]) == "Ho"


@pytest.mark.families
def test_channels_do_not_end_an_answer_or_enter_the_history(tmp_path):
    prompter = prompter_of(imported(tmp_path, "gpt_oss"))
    ends = prompter.codec.decode(prompter.codec.eos_ids)
    assert "<|return|>" in ends and "<|end|>" not in ends
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    assert prompter.content_of(f"{thought}<|channel|>final<|message|>Ho", [user("Hi")]) == "Ho"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--chat"], "needs a message"),
        (["--chat", "--ids=1,2"], "cannot be ids"),
        (["--system=Shout", "--prompt=Hi"], "Add --chat"),
    ],
)
def test_what_is_no_chat_is_refused(base, words, said):
    status, text = invoke("generate", base.job_dir, *words)
    assert status == 2 and said in text


@pytest.mark.families
def test_a_model_without_a_template_is_refused(tmp_path):
    (write_model(tmp_path / "model") / "tokenizer_config.json").write_text("{}")
    with pytest.raises(px.InputError, match="has no chat template"):
        px.import_hf(tmp_path / "model", tmp_path / "base").chat()


@pytest.mark.families
def test_an_answer_follows_the_runs_template_and_ends_with_it(tuned):
    greedy = "generate", tuned.job_dir, "--chat", "--temperature=0"
    found = invoke_json(*greedy, "--prompt=a", "--prompt=b")["samples"]
    assert [(each["prompt"], each["text"], each["ended_by"]) for each in found] == [
        ("a", "one", "eos"),
        ("b", "six", "eos"),
    ]
    assert invoke(*greedy, "--prompt=a", "--system=Shout") == (0, "ONE\n")
    cut = tuned.generate(TAUGHT[0][:3], chat=True, temperature=0, max_tokens=2)
    assert cut.text == "tw" and "cut short" in cut.notes[0]


@pytest.mark.families
def test_a_chat_remembers_compiles_once_and_says_when_it_is_full(tuned, monkeypatch):
    traces, decode = [], Decoding.decode
    monkeypatch.setattr(Decoding, "decode", lambda *given: traces.append(1) or decode(*given))
    chat = tuned.chat(temperature=0)
    assert [chat.say(text).text for text in "ab"] == ["one", "two"]
    assert len(traces) == 1 and chat.messages == TAUGHT[0]
    with pytest.raises(px.InputError, match=r"context is full.* MAX_SEQ_LEN is 256"):
        chat.say("a" * 256)  # the import's context, which is longer than the run's rows
    assert chat.messages == TAUGHT[0]


@pytest.mark.families
def test_a_chat_works_on_a_pipe(tuned):
    words = ["chat", tuned.job_dir, "--temperature=0", "--json"]
    result = CliRunner().invoke(app, words, input="a\n\nb")
    assert result.exit_code == 0, result.output
    assert [json.loads(line)["text"] for line in result.stdout.splitlines()] == ["one", "two"]


@pytest.mark.faults
def test_a_chat_answers_at_once_and_ends_quietly_at_ctrl_c(tuned):
    words = [sys.executable, "-m", "paxml_exps.cli", "chat", tuned.job_dir, "--temperature=0"]
    words[:0] = "env", "--default-signal=INT"  # which tests in the background would ignore
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, **pipes) as process:
        print("a", file=process.stdin, flush=True)
        assert process.stdout.readline() == "one\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
