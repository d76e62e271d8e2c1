"""Writes what transformers gives for the tests' chats, in the environment that has it.

PYTHONPATH=tests .venv/transformers/bin/python tests/chats/make_references.py

With OUT and models' folders as arguments, it writes to OUT, and adds the ids of those models.
"""

import contextlib
import datetime
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jinja2
import torch
import transformers
from chat_cases import CASES, REFERENCES, ROWS, chats, write_model, write_tokenizer
from transformers.utils import chat_template_utils


def ids_of(tokenizer, messages, **more):
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = datetime.datetime(2024, 7, 26)
        return tokenizer.apply_chat_template(messages, return_dict=False, **more)


def summed_loss(model, tokenizer, messages):
    """Gives the loss and the count of one chat's answers. This template rewrites no turn."""
    ids = ids_of(tokenizer, messages)
    labels = [-100] * len(ids)
    for at in range(1, len(messages), 2):
        start = len(ids_of(tokenizer, messages[:at], add_generation_prompt=True))
        stop = ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:stop] = ids[start:stop]
    count = sum(label >= 0 for label in labels)
    with torch.no_grad():
        return [
            model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * count,
            count,
        ]


def references(root):
    ids = {}
    for family, name in CASES:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            write_tokenizer(root / family, family)
        )
        found = ids_of(tokenizer, ROWS[name]["messages"], tools=ROWS[name].get("tools"))
        ids[f"{family}: {name}"] = " ".join(map(str, found))
    folder = write_model(root / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses = [summed_loss(model, tokenizer, row["messages"]) for row in chats(12)]
    return {"ids": ids, "losses": losses}


def of_model(folder):
    """Gives the ids of each row that the model's template takes."""
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), {}
    for name, row in ROWS.items():
        with contextlib.suppress(jinja2.TemplateError):
            found[name] = ids_of(tokenizer, row["messages"], tools=row.get("tools"))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        out, *models = sys.argv[1:] or [REFERENCES]
        found = references(Path(scratch)) | {folder: of_model(folder) for folder in models}
        Path(out).write_text(json.dumps(found, indent=0) + "\n")
