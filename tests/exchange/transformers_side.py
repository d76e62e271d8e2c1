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


def loaded_in(model, dtype):
    """Only eager attention caps Gemma's logits, and only eager experts take such small widths."""
    has_cap = getattr(transformers.AutoConfig.from_pretrained(model), "attn_logit_softcapping", 0)
    return transformers.AutoModelForCausalLM.from_pretrained(
        model,
        dtype=getattr(torch, dtype),
        attn_implementation="eager" if has_cap else None,
        experts_implementation="eager",
    )


@torch.no_grad()
def losses(model, rows):
    ids = torch.tensor(rows)
    return {
        dtype: loaded_in(model, dtype)(ids, labels=ids).loss.item()
        for dtype in ("float32", "bfloat16")
    }


def version():
    return transformers.__version__


def loss(model, ids):
    """Of a float32 model that is loaded with no argument at all, or why its config is refused."""
    try:
        transformers.AutoConfig.from_pretrained(model)
    except (AttributeError, ValueError) as problem:
        return {"refusal": str(problem)}
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        model, output_loading_info=True
    )
    with torch.no_grad():
        scores = loaded(ids := torch.tensor(ids)).logits[:, :-1].flatten(0, 1)
    found = torch.nn.functional.cross_entropy(scores, ids[:, 1:].flatten(), reduction="none")
    return {"losses": found.tolist(), "unused": [str(k) for keys in report.values() for k in keys]}


def chat(model):
    """A turn through the tokenizer's template, and its special tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], tokenize=False)
    return {"text": text, "special": sorted(tokenizer.all_special_tokens)}


def greedy(model, prompts, count, eos):
    """The new ids of each prompt. Only eager attention caps Gemma's logits."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": eos}
    new = (
        loaded.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :]
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    )
    return [ids.tolist() for ids in new]


def adapted_logits(model, adapter, ids, out):
    import peft_side

    found, missed = peft_side.logits(model, adapter, ids)
    np.save(out, found)
    return missed


def lora_options():
    import peft_side

    return peft_side.defaults()


def harness(model, tasks, folder, items):
    import lm_eval.tasks

    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    arguments = {"pretrained": model, "dtype": "float32"}
    return lm_eval.simple_evaluate(
        "hf", arguments, tasks, device="cpu", limit=items, task_manager=manager, bootstrap_iters=0
    )["results"]


def tokenize(model, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer(texts)["input_ids"]
    return {"ids": ids, "texts": tokenizer.batch_decode(ids), "eos": tokenizer.eos_token_id}


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)
