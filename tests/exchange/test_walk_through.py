"""The commands at the top of docs/fine-tuning.md, as they stand there, on the real SmolLM2."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from chatting import examples
from helpers import ONLINE, ROOT

from paxml_exps.formats.stored_chats import ID_BITS, TRAINED

pytestmark = pytest.mark.hf

PAGE = (ROOT / "docs/fine-tuning.md").read_text()
PROGRAMS = {"python": [sys.executable], "paxml-exps": [sys.executable, "-m", "paxml_exps.cli"]}
QUESTIONS = "What is the capital of France?\nWhat is the opposite of hot?\n"


def block(language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", PAGE)[1]


def output_of(words, folder, given):
    began, environment = time.monotonic(), os.environ | ONLINE
    result = subprocess.run(
        words, cwd=folder, env=environment, input=given, capture_output=True, text=True, check=False
    )
    print(f"$ {shlex.join(map(str, words))}\n{result.stdout}{result.stderr}")
    print(f"That took {time.monotonic() - began:.0f} s.")
    assert result.returncode == 0
    return result.stdout


def test_a_model_learns_to_answer_in_a_new_way_and_peft_agrees(tmp_path):
    (tmp_path / "captain.py").write_text(block("python"))
    began, said = time.monotonic(), {}
    for line in block("sh").replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        said[" ".join(words[:2])] = output_of([*PROGRAMS[program], *words], tmp_path, QUESTIONS)
    minutes = (time.monotonic() - began) / 60
    assert "[[Aye, captain!" in said["data inspect"]
    before, after = (
        float(re.search(r"validation loss (\S+)", said[f"eval tuning/{name}"])[1])
        for name in ("base", "run")
    )
    assert after < before / 10
    answers = said["chat tuning/run"].splitlines()
    assert len(answers) == 2 and "Paris" in answers[0]
    assert all(re.fullmatch(r"Aye, captain! [^!]{1,60} Over and out\.", each) for each in answers)

    held_out = [
        ((tokens & ID_BITS).tolist(), (tokens & TRAINED > 0).tolist())
        for tokens in examples(tmp_path / "tuning/store", "validation")
    ]
    side = [os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name("walk_through_side.py")]
    theirs = output_of([*side, "tuning/adapter"], tmp_path, json.dumps(held_out))
    assert float(theirs.split()[-1]) == pytest.approx(after, abs=1.5e-4)  # `eval` prints 4 places
    assert minutes < 15
