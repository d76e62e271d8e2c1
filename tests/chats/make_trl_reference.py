"""Writes what TRL's DPOTrainer gives for the tests' pairs, in the environment that has it.

PYTHONPATH=tests .venv/transformers/bin/python tests/chats/make_trl_reference.py [OUT]
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
import trl
from pair_cases import BETA, TRL_REFERENCE, pairs, write_models


def figures(root):
    folders = write_models(root)
    reference, policy = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for folder in folders
    )
    rows = datasets.Dataset.from_list(pairs(12))
    settings = {"beta": BETA, "per_device_eval_batch_size": len(rows), "report_to": "none"}
    trainer = trl.DPOTrainer(
        policy,
        reference,
        args=trl.DPOConfig(str(root / "out"), use_cpu=True, bf16=False, **settings),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained(folders[0]),
    )
    found = trainer.evaluate()
    names = {"loss": "loss", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
    return {ours: found[f"eval_{theirs}"] for ours, theirs in names.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(*sys.argv[1:]) if sys.argv[1:] else TRL_REFERENCE
        out.write_text(json.dumps(figures(Path(scratch)), indent=0) + "\n")
