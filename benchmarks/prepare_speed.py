"""Measures `data prepare` with two workers against bare SentencePiece, on the same two cores.

    python benchmarks/prepare_speed.py --data CORPUS --tokenizer MODEL

The corpus's training documents are repeated as gzipped JSON lines. Ours is the whole command. Bare
SentencePiece is its batch call alone, with the texts in memory. A round takes about a minute.
"""

import argparse
import gzip
import itertools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from data_speed import MB, Finished, bare_sentencepiece, in_child, row, run

from paxml_exps.data.readers import documents, selection

WORKERS, FILES, SMALL = 2, 12, 3


def write_corpora(data: str, megabytes: int, scratch: Path) -> None:
    """The same text as many files and as one, and a quarter of it."""
    files = [s.path for s in selection.select([data], (), takes_ids=False) if s.split == "train"]
    texts = (text for file in itertools.cycle(files) for text in documents.read_texts(file))
    size = 0
    with gzip.open(shard := scratch / "shard.gz", "wb", compresslevel=1) as lines:
        while size < megabytes * MB / FILES:
            size += lines.write(json.dumps({"text": next(texts).decode()}).encode() + b"\n")
    for name, count in (("many", FILES), ("small", SMALL)):
        (scratch / name).mkdir()
        for number in range(count):
            (scratch / name / f"{number:02}.json.gz").write_bytes(shard.read_bytes())
    with (scratch / "one.json.gz").open("wb") as one:
        one.writelines(shard.read_bytes() for _ in range(FILES))


def prepare(path: Path, tokenizer: str) -> Finished:
    options = "--out", path.with_name("store"), "--tokenizer", tokenizer, f"--workers={WORKERS}"
    command = sys.executable, "-m", "paxml_exps.cli", "data", "prepare"
    return run(*command, path, *options, "--overwrite", "--json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", required=True, help="a corpus in any format but TFRecord")
    parser.add_argument("--tokenizer", required=True, help="a SentencePiece model")
    parser.add_argument("--megabytes", type=int, default=120, help="of the larger corpus")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    ours, bare = {name: list[Finished]() for name in ("many", "one.json.gz", "small")}, []
    with tempfile.TemporaryDirectory(prefix="prepare-speed-") as folder:
        write_corpora(options.data, options.megabytes, scratch := Path(folder))
        for _ in range(options.rounds):
            bare.append(in_child(bare_sentencepiece, options.tokenizer, scratch / "one.json.gz"))
            for name, runs in ours.items():
                runs.append(prepare(scratch / name, options.tokenizer))

    def median(name: str, field: str) -> float:
        return statistics.median(getattr(finished, field) for finished in ours[name])

    print("| Measure | Ours | Against | Ratio | Target |\n|---|---|---|---|---|")
    millions = bare[0]["tokens"] / 1e6
    seconds, cpu = (statistics.median(one[clock] for one in bare) for clock in ("seconds", "cpu"))
    for name, said in (("many", f"{FILES} files"), ("one.json.gz", "One file")):
        assert ours[name][0].answer["train"]["tokens"] == bare[0]["tokens"]
        title = f"{said} against bare SentencePiece, M tokens"
        row(f"{title}/s", millions / median(name, "seconds"), millions / seconds, "at least 0.85")
        row(f"{title} a CPU-second", millions / median(name, "cpu_seconds"), millions / cpu)
    sizes = f"{options.megabytes} MB against {options.megabytes * SMALL // FILES} MB"
    peaks = median("many", "peak_mb"), median("small", "peak_mb")
    row(f"{sizes}, peak MB of the largest process", *peaks, "at most 1.3")


if __name__ == "__main__":
    main()
