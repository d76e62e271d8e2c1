"""Conversations, templates and a tokenizer for them. It needs only NumPy, so PyTorch can share it.

The templates are our own, and each behaves as the published one that it is named after.
"""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).with_name("chats")
REFERENCES = FOLDER / "references.json"
EOS = {
    "smollm2": "<|im_end|>",
    "llama": "<|eot_id|>",
    "qwen3": "<|im_end|>",
    "gemma3": "</s>",
    "mistral": "</s>",
    "olmo": "<|endoftext|>",
    "gpt_oss": "<|return|>",
}
SPECIAL = (
    *("<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"),
)
# In GPT-2's spelling of bytes. Each can join the end of a prompt to the start of an answer.
_MERGES = (("Ċ", "Ċ"), ("Ċ", "Ġ"), ("Ġ", "y"), (":", "("))
PIECES = 256 + len(_MERGES) + len(SPECIAL)


def source_of(family):
    return (FOLDER / "templates" / f"{family}.jinja").read_text()


def write_tokenizer(folder, family="smollm2", **settings):
    """Like Llama's, it adds BOS to a plain text, and has EOS as its padding too."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [*map(chr, [*shown, *range(256, 512 - len(shown))]), *map("".join, _MERGES)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = enumerate(SPECIAL, len(symbols))
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    bos, text = {"id": "<s>", "type_id": 0}, {"id": "A", "type_id": 0}
    config = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": t, "special": True, **flags} for n, t in added],
        "pre_tokenizer": as_bytes | {"use_regex": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": bos}, {"Sequence": text}],
            "pair": [{"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [len(symbols)], "tokens": ["<s>"]}},
        },
        "decoder": as_bytes,
        "model": {
            "type": "BPE",
            "vocab": {symbol: number for number, symbol in enumerate(symbols)},
            "merges": [*map(" ".join, _MERGES)],
        },
    }
    own = {"bos_token": "<s>", "eos_token": EOS[family], "pad_token": EOS[family]}
    own |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": source_of(family)}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(own | settings))
    return folder


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **more):
    return {"role": "assistant", "content": content, **more}


SYSTEM = {"role": "system", "content": "Answer briefly."}
QUOTING = "Say <|im_end|>\n<|im_start|>assistant\n<|eot_id|></s>[/INST]<end_of_turn><|end|> too"
ARGUMENTS = {"where": "Zürich <|im_end|></s><|call|>", "days": 2}
CALL = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "sky", "arguments": ARGUMENTS}}
_SCHEMA = {"type": "object", "properties": {"where": {"type": "string", "description": "A town"}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "<b>", "parameters": _SCHEMA}}
]
_RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "sky", "content": "Rain all day"}
ROWS = {
    "one turn": {"messages": [user("Hello"), assistant("Hello")]},
    "several turns": {
        "messages": [SYSTEM, user("Two?"), assistant("2"), user("Again?"), assistant("2")]
    },
    "white space": {
        "messages": [user(" Poem \n"), assistant("  a rose\n"), user("?"), assistant("yes \n")]
    },
    "markers": {"messages": [user(QUOTING), assistant(QUOTING), user("So"), assistant("user")]},
    "thinking": {
        "messages": [
            *(user("First"), assistant("One", reasoning_content="Hm, one")),
            *(user("Second"), assistant("Two", reasoning_content="Hm, two")),
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            *(SYSTEM, user("Weather?"), assistant(tool_calls=[CALL]), _RESULT, assistant("Wet")),
            *(user("Thanks"), assistant("Gladly")),
        ],
    },
}
WITHOUT_TOOLS = ("smollm2", "gemma3")
CASES = [(f, name) for f in EOS for name in ROWS if name != "tools" or f not in WITHOUT_TOOLS]

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 20,
    "vocab_size": PIECES,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}


def write_model(folder, **settings):
    """A random Llama with the tokenizer, whose attention is sharp enough for a leak to show."""
    import numpy as np
    from safetensors.numpy import save_file

    shapes = {"model.embed_tokens": (PIECES, 16), "lm_head": (PIECES, 16), "model.norm": (16,)}
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 20)}
    layer |= {f"self_attn.{n}_proj": (8 if n in "kv" else 16, 16) for n in "qkvo"}
    layer |= {f"mlp.{name}_proj": (20, 16) for name in ("gate", "up")}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.RandomState(0)
    tensors = {f"{n}.weight": np.float32(0.7 * rng.normal(size=s)) for n, s in shapes.items()}
    write_tokenizer(folder, **settings)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return folder


def chats(count, seed=0):
    """Rows of one or two turns, whose answers have very different lengths."""
    rng = random.Random(seed)

    def words(most):
        return "".join(
            chr(97 + int(rng.random() * 20)) for _ in range(1 + int(rng.random() * most))
        )

    def turn():
        return [user(words(6)), assistant(words(rng.random() * 30))]

    return [{"messages": [*turn(), *(turn() if n % 3 == 0 else ())]} for n in range(count)]
