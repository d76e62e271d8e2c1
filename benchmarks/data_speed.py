"""Measures the token store against stock Pax's input and against bare SentencePiece.

    python benchmarks/data_speed.py --data C4_AS_TFDS --tokenizer MODEL --stock-python PYTHON

Every measurement is a process of its own. The two sides of a comparison take turns, and the table
gives medians. docs/measurements.md has the method.
"""

import argparse
import contextlib
import dataclasses
import gzip
import itertools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

SEQUENCE, BATCH = 2048, 8
SEEDS = (1, 2, 3)
SEEK_TO = 100_000
MB = 1_000_000
SHARD_MB = 100


@dataclasses.dataclass(frozen=True)
class Finished:
    answer: Any
    seconds: float
    cpu_seconds: float
    peak_mb: float


def run(*command: object) -> Finished:
    """For a command that prints JSON. Its peak starts at ours, so this process stays small."""
    quiet = {"JAX_PLATFORMS": "cpu", "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen(
            [*map(str, command)], stdout=out, stderr=log, env=os.environ | quiet
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, status
        out.seek(0)
        log.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-3000:]}")
        cpu = usage.ru_utime + usage.ru_stime
        return Finished(json.load(out), seconds, cpu, usage.ru_maxrss * 1024 / MB)


def in_child(function: Callable[..., Any], *arguments: object, python: str = sys.executable) -> Any:
    return run(python, __file__, function.__name__, *arguments).answer


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def timed(work: Callable[[], int]) -> dict[str, float]:
    """`work` returns the tokens that it made."""
    started, cpu = time.perf_counter(), cpu_seconds()
    tokens = work()
    return {"tokens": tokens, "seconds": time.perf_counter() - started, "cpu": cpu_seconds() - cpu}


def feed(source: Any, seconds: float) -> dict[str, float]:
    """Takes batches as Pax's trainer does, once the first has come."""

    def work() -> int:
        batches, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            source.get_next_padded()
            batches += 1
        return batches * BATCH * SEQUENCE

    assert source.get_next_padded().ids.shape == (BATCH, SEQUENCE)
    return timed(work)


def stock_input(tokenizer: str, *shards: str) -> dict[str, float]:
    """Pax's own experiment and preprocessors. Only the files and the tokenizer are local."""
    import seqio
    import tensorflow as tf
    from paxml.tasks.lm.params import c4
    from praxis import base_hyperparams

    class Stock(c4.C4UnsupervisedDataset):
        MAX_SEQ_LEN, PERCORE_BATCH_SIZE, TRAIN_MIXTURE = SEQUENCE, BATCH, "local_c4"

        def task(self) -> None: ...

    own = seqio.get_mixture_or_task(c4.C4UnsupervisedDataset.TRAIN_MIXTURE)
    text = {"text": tf.io.FixedLenFeature([], tf.string)}
    vocabulary = seqio.SentencePieceVocabulary(tokenizer)
    seqio.TaskRegistry.add(
        Stock.TRAIN_MIXTURE,
        source=seqio.TFExampleDataSource({"train2": list(shards)}, text),
        preprocessors=own.preprocessors,
        output_features={"targets": seqio.Feature(vocabulary, add_eos=False)},
        shuffle_buffer_size=own._shuffle_buffer_size,
    )
    return feed(base_hyperparams.instantiate(Stock().datasets()[0]), seconds=10)


def store_input(*stores: str) -> list[dict[str, float]]:
    from praxis import base_hyperparams

    from paxml_exps.params import c4
    from paxml_exps.recipes.variants import variant

    results = []
    for store in stores:
        settings = {"DATA": store, "MAX_SEQ_LEN": SEQUENCE, "PERCORE_BATCH_SIZE": BATCH}
        input_p = variant(c4.C4SpmdGpt3Tiny, settings)().datasets()[0]
        started = time.perf_counter()
        source = base_hyperparams.instantiate(input_p)
        source.seek(SEEK_TO)
        source.get_next_padded()
        results.append({"seek": time.perf_counter() - started, **feed(source, seconds=3)})
    return results


def write_corpus(data: str, folder: str, shards: str) -> list[str]:
    """Repeats the training documents as gzipped JSON lines. Returns the files they are from."""
    from paxml_exps.data.readers import documents, selection

    files = [s.path for s in selection.select([data], (), takes_ids=False) if s.split == "train"]
    if {documents.format_by_name(file) for file in files} != {documents.TFRECORD}:
        sys.exit("--data must hold C4 as TFDS, which is what stock Pax reads.")
    first, size = Path(folder, "000.json.gz"), 0
    with gzip.open(first, "wb", compresslevel=1) as shard:
        texts = (
            text for _ in iter(int, 1) for file in files for text in documents.read_texts(file)
        )
        while size < SHARD_MB * MB:
            size += shard.write(json.dumps({"text": next(texts).decode()}).encode() + b"\n")
    for number in range(1, int(shards)):
        shutil.copy(first, Path(folder, f"{number:03}.json.gz"))
    return files


def bare_sentencepiece(tokenizer: str, shard: str) -> dict[str, float]:
    """Its quickest call, on every core, with the texts in memory and the ids thrown away."""
    import sentencepiece

    processor, cores = sentencepiece.SentencePieceProcessor(tokenizer), len(os.sched_getaffinity(0))
    encode = getattr(processor, "EncodeAsNumpy", processor.EncodeAsIds)
    with gzip.open(shard) as lines:
        texts = [json.loads(line)["text"].encode() for line in lines]
    parts = [texts[start : start + 4096] for start in range(0, len(texts), 4096)]
    return timed(lambda: sum(len(ids) for part in parts for ids in encode(part, num_threads=cores)))


def validation_losses(data: str, tokenizer: str, store: str, steps: str) -> dict[str, list[float]]:
    """Trains C4SpmdGpt3Tiny from the store and from the stream, with each seed of the data."""
    from paxml_exps.params import c4
    from paxml_exps.recipes.variants import variant
    from paxml_exps.training import trainer

    trainer.prepare()
    ends = ("NUM_TRAIN_STEPS", "LR_COS_DECAY_END", "EVAL_INTERVAL_STEPS", "SUMMARY_INTERVAL_STEPS")
    settings = dict.fromkeys((*ends, "CHECKPOINT_EVERY_N_STEPS"), int(steps))
    sources = {"store": {"DATA": store}, "stream": {"DATA": data, "TOKENIZER": tokenizer}}
    losses: dict[str, list[float]] = {name: [] for name in sources}
    for seed, name in itertools.product(SEEDS, sources):
        chosen = {**settings, **sources[name], "TRAINING_SEED": seed, "EVAL_AT_START": False}
        experiment, job = variant(c4.C4SpmdGpt3Tiny, chosen)(), Path(f"{store} {name} {seed}")
        experiment.validate()
        trainer.train(experiment, str(job))
        rows = map(json.loads, (job / "metrics.jsonl").read_text().splitlines())
        losses[name] += [found["eval_log_pplx"] for found in rows if "eval_log_pplx" in found]
    return losses


CHILDREN = (stock_input, store_input, write_corpus, bare_sentencepiece, validation_losses)


def prepare(path: object, out: Path, tokenizer: str) -> Finished:
    options = ("--out", out, "--tokenizer", tokenizer, "--overwrite", "--json")
    return run(sys.executable, "-m", "paxml_exps.cli", "data", "prepare", path, *options)


def rate(rounds: Sequence[dict[str, float]], clock: str = "seconds") -> float:
    """Millions of tokens a second."""
    return statistics.median(found["tokens"] / found[clock] for found in rounds) / 1e6


def row(name: str, ours: float, other: float, target: str = "") -> None:
    print(f"| {name} | {ours:,.2f} | {other:,.2f} | {ours / other:,.2f} | {target} |", flush=True)


def compare_preparing(options: argparse.Namespace, scratch: Path) -> list[Finished]:
    shard, runs, bare = scratch / "corpus/000.json.gz", [], []
    for _ in range(options.rounds):
        runs.append(prepare(shard, scratch / "100 MB", options.tokenizer))
        bare.append(in_child(bare_sentencepiece, options.tokenizer, shard))
        assert runs[-1].answer["train"]["tokens"] == bare[-1]["tokens"]
    ours = [{"tokens": bare[0]["tokens"], "seconds": r.seconds, "cpu": r.cpu_seconds} for r in runs]
    name = "`data prepare` against bare SentencePiece, M tokens"
    row(f"{name}/s", rate(ours), rate(bare), "at least 0.8")
    row(f"{name} a CPU-second", rate(ours, "cpu"), rate(bare, "cpu"))
    return runs


def compare_sizes(options: argparse.Namespace, scratch: Path, small: Sequence[Finished]) -> None:
    large = prepare(scratch / "corpus", scratch / "1 GB", options.tokenizer)
    for field, unit, target in (
        ("seconds", "seconds", "at most 11"),
        ("cpu_seconds", "CPU-seconds", ""),
        ("peak_mb", "peak MB", "at most 1.3"),
    ):
        usual = statistics.median(getattr(finished, field) for finished in small)
        row(f"`data prepare`, 1 GB against 100 MB, {unit}", getattr(large, field), usual, target)


def compare_inputs(options: argparse.Namespace, scratch: Path, shards: Sequence[str]) -> None:
    prepare(options.data, scratch / "as given", options.tokenizer)
    stock, ours = [], []
    for _ in range(options.rounds):
        stock.append(in_child(stock_input, options.tokenizer, *shards, python=options.stock_python))
        ours.append(in_child(store_input, scratch / "as given", scratch / "100 MB"))
    given, larger = zip(*ours, strict=True)
    name = "Input from a store against stock Pax, M tokens"
    row(f"{name}/s", rate(given), rate(stock), "at least 50")
    row(f"{name} a CPU-second", rate(given, "cpu"), rate(stock, "cpu"))
    row("The same from the store of 100 MB, M tokens/s", rate(larger), rate(stock))
    seek = statistics.median(found["seek"] for found in given)
    print(f"| Open, seek to step {SEEK_TO:,} and read, seconds | {seek:.3f} | | | under 1 |")


def compare_losses(options: argparse.Namespace, scratch: Path) -> None:
    prepare(options.data, store := scratch / "store", options.tokenizer)
    found = in_child(validation_losses, options.data, options.tokenizer, store, options.losses)
    print(f"| Data | {' | '.join(f'Seed {seed}' for seed in SEEDS)} | Mean | Spread |")
    print("|---" * (len(SEEDS) + 3) + "|")
    for name, losses in found.items():
        cells = (*losses, statistics.mean(losses), max(losses) - min(losses))
        print(f"| {name} | {' | '.join(f'{cell:.4f}' for cell in cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", required=True, help="a folder that holds C4 as TFDS")
    parser.add_argument("--tokenizer", required=True, help="a SentencePiece model")
    parser.add_argument("--stock-python", help="Python 3.10 with Pax 1.4.0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-1gb", action="store_true", help="leave out the rows of 1 GB")
    parser.add_argument("--losses", type=int, metavar="STEPS", help="compare only the losses")
    options = parser.parse_args()
    if not (options.losses or options.stock_python):
        parser.error("give --stock-python, or --losses")
    with tempfile.TemporaryDirectory(prefix="data-speed-") as folder:
        if options.losses:
            compare_losses(options, Path(folder))
            return
        print("| Measure | Ours | Against | Ratio | Target |\n|---|---|---|---|---|", flush=True)
        (corpus := Path(folder, "corpus")).mkdir()
        shards = in_child(write_corpus, options.data, corpus, 1 if options.no_1gb else 10)
        small = compare_preparing(options, Path(folder))
        if not options.no_1gb:
            compare_sizes(options, Path(folder), small)
        compare_inputs(options, Path(folder), shards)


if __name__ == "__main__":
    if child := next((f for f in CHILDREN if [f.__name__] == sys.argv[1:2]), None):
        with contextlib.redirect_stdout(sys.stderr):
            answer = child(*sys.argv[2:])
        print(json.dumps(answer))
    else:
        main()
