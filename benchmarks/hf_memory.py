"""Measures the host memory that importing and exporting a random 3B model take.

    python benchmarks/hf_memory.py

It has the shape of Llama 3.2 3B, and takes about 20 GB in TMPDIR. Each peak is the largest resident
set of the whole command. It exits 1 if either is over 1.5 times the model's size in bfloat16.
"""

import concurrent.futures
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import ml_dtypes
import numpy as np
import tokenizers

from paxml_exps.exchange.hf import hf_config, tensor_files
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.mapping.pieces import pieces_of

CONFIG = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
MOST = 1.5
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def write_model(folder: Path, layers: int) -> int:
    """Returns its bytes. The tensors repeat a pool of numbers that is too long to be compressed."""
    folder.mkdir()
    config = CONFIG | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    decoder, rng = hf_config.read(config, "it"), np.random.default_rng(0)
    shapes = {piece.tensor: piece.tensor_shape for piece in pieces_of(decoder, FAMILIES["llama"])}
    pool = (0.02 * rng.standard_normal(2**24 + 1, np.float32)).astype(BFLOAT16)

    def tensor(name: str) -> np.ndarray:
        if len(shape := shapes[name]) == 1:
            return 1 + pool[: shape[0]]
        return np.resize(np.roll(pool, rng.integers(len(pool))), shape)

    list(tensor_files.write(folder, shapes, tensor, BFLOAT16, 5 * 10**9))
    return sum(map(math.prod, shapes.values())) * BFLOAT16.itemsize


def measure(*arguments: object) -> tuple[int, float]:
    """The peak bytes and the seconds of a command."""
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "paxml_exps.cli", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return usage.ru_maxrss * 1024, time.monotonic() - began


def require_same(model: Path, out: Path) -> None:
    before, after = (tensor_files.Tensors(folder.glob("*.safetensors")) for folder in (model, out))
    assert before.saved.keys() == after.saved.keys()
    for name in before:
        assert np.array_equal(before[name].view(np.uint16), after[name].view(np.uint16)), name


@click.command(help=__doc__)
@click.option("--layers", default=28, show_default=True)
def main(layers: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, job, out = (Path(scratch, name) for name in ("model", "job", "out"))
        # In another process, since a child's peak starts at the size of its parent.
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            size = pool.submit(write_model, model, layers).result()
        found = {
            "import": measure("hf", "import", model, "--out", job),
            "export": measure("hf", "export", job, "--out", out, "--dtype", "bfloat16"),
        }
        require_same(model, out)
    print(f"The model has {size / 1e9:.2f} GB in bfloat16, and came back bit for bit.")
    for name, (peak, seconds) in found.items():
        print(f"{name}: peak {peak / 1e9:.2f} GB, {peak / size:.2f} times that, in {seconds:.0f} s")
    if any(peak > MOST * size for peak, _ in found.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
