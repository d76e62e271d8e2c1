"""Chats against transformers itself, with our templates and with published ones."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from chat_cases import FOLDER, REFERENCES, ROWS, write_tokenizer
from chatting import examples, passages, prepared
from helpers import ONLINE, python

from paxml_exps.formats.stored_chats import ID_BITS

pytestmark = pytest.mark.hf

ON_THE_HUB = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen3": "Qwen/Qwen3-0.6B"}
# The templates that TRL ships, each with our own that has the same special tokens.
IN_TRL = {
    "llama3_1": "llama",
    "llama3_2": "llama",
    "qwen3": "qwen3",
    "gemma3": "gemma3",
    "mistral_7b_v0_3": "mistral",
    "olmo3_instruct": "olmo",
    "gptoss": "gpt_oss",
    "smollm2": "smollm2",
}
WITHOUT_TOOLS = ("SmolLM2", "smollm2", "gemma3")
_DOWNLOAD = """
import sys, huggingface_hub
for name in ("tokenizer.json", "tokenizer_config.json"):
    huggingface_hub.hf_hub_download(sys.argv[1], name, local_dir=sys.argv[2])
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It has a folder for each published template that can be had."""
    root = tmp_path_factory.mktemp("published")
    for name, model in ON_THE_HUB.items():
        python("-c", _DOWNLOAD, model, root / name, cwd=root, **ONLINE)
    environment = Path(os.environ["TRANSFORMERS_PYTHON"]).parents[1]
    for name, family in IN_TRL.items():
        for file in environment.glob(f"lib/*/site-packages/trl/chat_templates/{name}.jinja"):
            write_tokenizer(root / f"trl-{name}", family, chat_template=file.read_text())
    return root


@pytest.fixture(scope="module")
def theirs(root):
    folders = [file.parent for file in root.glob("*/tokenizer_config.json")]
    script = os.environ["TRANSFORMERS_PYTHON"], FOLDER / "make_references.py", root / "found.json"
    environment = os.environ | {"PYTHONPATH": str(FOLDER.parent)}
    subprocess.run([*script, *folders], env=environment, check=True)
    return json.loads((root / "found.json").read_text())


def test_the_stored_references_are_what_transformers_gives(theirs):
    stored = json.loads(REFERENCES.read_text())
    assert theirs["ids"] == stored["ids"]
    np.testing.assert_allclose(theirs["losses"], stored["losses"], rtol=1e-5)


@pytest.mark.parametrize("name", [*ON_THE_HUB, *IN_TRL])
def test_a_published_template_gives_the_same_ids_and_trains_the_answers(root, theirs, name):
    folder = root / (name if name in ON_THE_HUB else f"trl-{name}")
    if str(folder) not in theirs:
        pytest.skip("This template cannot be had here.")
    rows = {key: row for key, row in ROWS.items() if key != "tools" or name not in WITHOUT_TOOLS}
    store = prepared(folder, [*rows.values()])
    ids = [(tokens & ID_BITS).tolist() for tokens in examples(store)]
    assert ids == [theirs[str(folder)][key] for key in rows]
    opening = r"\s*(<think>.*</think>|<\|channel\|>.*final<\|message\|>)?\s*"
    end = r"\s*(<\|\w+\|>|</s>|<end_of_turn>)"
    for row, texts in zip(rows.values(), passages(store), strict=True):
        answers = [each for each in row["messages"] if each["role"] == "assistant"]
        for answer, text in zip(answers, texts[1::2], strict=True):
            said = re.escape(answer["content"].strip()) or ".*sky.*Zürich.*days.*"
            assert re.fullmatch(opening + said + end, text, re.DOTALL)
            assert "Rain" not in text
