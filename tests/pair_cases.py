"""Pairs, and two models that differ, for the tests of DPO. It imports neither Pax nor torch."""

from pathlib import Path

from chat_cases import assistant, chats, write_model, write_tokenizer

TRL_REFERENCE = Path(__file__).with_name("chats") / "trl_reference.json"
BETA = 0.2


def pairs(count, seed=0):
    """Some prompts have earlier turns. Only the chosen answers end with "zz"."""
    return [
        {
            "prompt": one["messages"][:-1],
            "chosen": [assistant(one["messages"][-1]["content"] + "zz")],
            "rejected": other["messages"][-1:],
        }
        for one, other in zip(chats(count, seed), chats(count, seed + 100), strict=True)
    ]


# It writes nothing after an end token. TRL would score that too, though no model ever writes it.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_models(root):
    """Returns the folders of a reference, and of a model whose weights are near to it."""
    import numpy as np
    from safetensors.numpy import load_file, save_file

    folders = [write_model(root / name) for name in ("reference", "policy")]
    for folder in folders:
        write_tokenizer(folder, chat_template=TEMPLATE)
    file, rng = folders[1] / "model.safetensors", np.random.RandomState(1)
    tensors = sorted(load_file(file).items())
    moved = {name: np.float32(w + 0.03 * rng.normal(size=w.shape)) for name, w in tensors}
    save_file(moved, file, {"format": "pt"})
    return folders
