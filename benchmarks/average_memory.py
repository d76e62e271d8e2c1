"""Measures the host memory that `average` takes.

    python benchmarks/average_memory.py

The checkpoints are random weights of Llama 3.2 1B's widths. The peak is the largest resident set
of the whole command, with the pages of its temporary files.
"""

import concurrent.futures
import math
import tempfile
from pathlib import Path

import click
import numpy as np
from hf_memory import measure

from paxml_exps import storage
from paxml_exps.lookup.entries import Catalog

NAME = "Llama32_1B"


def write_checkpoints(folders: list[Path], sets: list[str]) -> int:
    """Returns the bytes of each. They repeat a pool of numbers that is too long to compress."""
    from paxml_exps.exchange.hf.importing import WeightsWriter

    with Catalog().find(NAME, sets).inspected() as experiment:
        writer = WeightsWriter(experiment)
    pool = 0.02 * np.random.default_rng(0).standard_normal(2**22 + 1, np.float32)
    for folder in folders:
        pool *= 1.01
        shapes = [[array.weight.shape] * len(array.names) for array in writer.arrays]
        weights = [(np.resize(pool, shape) for shape in each) for each in shapes]
        writer.write(weights, storage.at(folder))
    return sum(4 * math.prod(array.whole.shape) for array in writer.arrays)


@click.command(help=__doc__)
@click.option("--layers", default=12, show_default=True)
@click.option("--checkpoints", default=3, show_default=True)
def main(layers: int, checkpoints: int) -> None:
    sets = [f"NUM_LAYERS={layers}", "VOCAB_SIZE=32768", "DEFAULT_TOKENIZER=None"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(checkpoints)]
        # In another process, since a child's peak starts at the size of its parent.
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            size = pool.submit(write_checkpoints, folders, sets).result()
        flags = [f"--experiment={NAME}", *(f"--set={each}" for each in sets)]
        peak, seconds = measure("average", *folders, "--out", Path(scratch, "mean"), *flags)
    print(f"{checkpoints} of {size / 1e9:.2f} GB: peak {peak / 1e9:.2f} GB, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
