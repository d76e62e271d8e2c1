"""Runs in the environment that has PyTorch. Answers one JSON request a line, with one line."""

import json
import sys

import numpy as np
import torch
import transformers


def make(folder, config, dtype, is_original=True):
    """Saves a model whose every weight, norms and biases included, is far from its default."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size="30KB", save_original_format=is_original
    )


def logits(model, ids, out, attention=None):
    """As a user loads it: with no argument that an export would need."""
    chosen = {"attn_implementation": attention} if attention else {}
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True, **chosen
    )
    with torch.no_grad():
        np.save(out, loaded(torch.tensor(ids)).logits.numpy())
    return sorted(str(key) for keys in report.values() for key in keys)


def tokenize(model, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer(texts)["input_ids"]
    return {"ids": ids, "texts": tokenizer.batch_decode(ids), "eos": tokenizer.eos_token_id}


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)
