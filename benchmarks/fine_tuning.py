"""Measures LoRA on chats against TRL's SFTTrainer with PEFT: trained tokens a second, and memory.

    python benchmarks/fine_tuning.py --trl-python .venv/transformers/bin/python

Both get the same model, chats, adapters, rows, batch and cores, in float32 with packing. We keep
our other defaults. TRL runs with and without recomputation, and each of our figures is held against
the better of its two. It exits 1 if we are slower or larger.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

import paxml_exps as px

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, RANK, RATE = 400, 16, 1e-4
_WORDS = "the a model run data token step loss rate layer batch store keeps reads and of to in"


def write_chats(file: Path) -> None:
    """Prompts have 10 to 80 words, and answers 20 to 200. Their meaning costs no time."""
    rng = random.Random(0)

    def said(role: str, least: int, most: int) -> list[dict[str, str]]:
        words = rng.choices(_WORDS.split(), k=rng.randint(least, most))
        return [{"role": role, "content": " ".join(words)}]

    rows = (
        {"prompt": said("user", 10, 80), "completion": said("assistant", 20, 200)}
        for _ in range(CHATS)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


class Clock(px.Tracker):
    def __init__(self) -> None:
        self.ends: list[tuple[float, float]] = []

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        self.ends.append((time.time(), time.process_time()))


def our_side(job: dict) -> None:
    """Does what fine_tuning_trl.py does."""
    one = px.find(
        job["base"],
        DATA=job["store"],
        LORA_RANK=job["rank"],
        LEARNING_RATE=job["rate"],
        MAX_SEQ_LEN=job["length"],
        PERCORE_BATCH_SIZE=job["batch"],
    )
    one.run(job["folder"], steps=job["steps"], trackers=[clock := Clock()])
    [supply] = one.corpora
    rows = round(supply.tokens / supply.epochs / job["length"])
    found = {"ends": clock.ends, "rows": rows, "trainable": one.trainable_params}
    Path(job["result"]).write_text(json.dumps(found))


@dataclasses.dataclass(frozen=True)
class Measured:
    start: float  # the seconds up to the end of the first step
    seconds: float  # of a later step, as is `cpu`
    cpu: float
    speed: float  # trained tokens a second
    peak: int
    trainable: int


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0


def measure(program: list[str], job: dict, trained_tokens: int) -> Measured:
    """The peak is that of the process tree, or the kernel's own for the process if that is more."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        job = job | {"folder": f"{scratch}/job", "result": f"{scratch}/result.json"}
        began, peak = time.time(), 0
        process = psutil.Popen([*program, json.dumps(job)], stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, _resident(process))
            time.sleep(0.1)
        if ended[1]:
            raise SystemExit(f"{program[1]} failed:\n{Path(log.name).read_text()[-3000:]}")
        found = json.loads(Path(job["result"]).read_text())
    seconds, cpu = (
        statistics.median(after - before for before, after in itertools.pairwise(clock))
        for clock in zip(*found["ends"], strict=True)
    )
    a_step = trained_tokens / found["rows"] * job["batch"]
    start, peak = found["ends"][0][0] - began, max(peak, ended[2].ru_maxrss * 1024)
    return Measured(start, seconds, cpu, a_step / seconds, peak, found["trainable"])


def _prepare(model: str, folder: Path) -> tuple[dict[str, str], int]:
    """Returns the paths that both sides read, and the trained tokens of an epoch."""
    paths = {name: str(folder / name) for name in ("chats", "base", "store")}
    paths["chats"] += ".jsonl"
    write_chats(Path(paths["chats"]))
    # In another process, since a child's peak starts at the size of its parent.
    importing = [sys.executable, "-m", "paxml_exps.cli", "hf", "import", model]
    subprocess.run([*importing, "--out", paths["base"]], check=True, stdout=subprocess.DEVNULL)
    store = px.prepare_data(paths["chats"], out=paths["store"], tokenizer=paths["base"])
    return paths, px.inspect_data(store.path).train.trained_tokens


@click.command(help=__doc__)
@click.option("--trl-python", required=True, help="A Python that has TRL and PEFT.")
@click.option("--model", default=MODEL, show_default=True, help="A hub name or a folder.")
@click.option("--steps", default=5, show_default=True, help="The first is not timed.")
@click.option("--batch", default=2, show_default=True)
@click.option("--length", default=512, show_default=True)
def main(trl_python: str, model: str, steps: int, batch: int, length: int) -> None:
    cores = len(os.sched_getaffinity(0))
    theirs = [trl_python, str(Path(__file__).with_name("fine_tuning_trl.py"))]
    sides = {
        "paxml-exps": ([sys.executable, __file__, "--our-side"], {}),
        "TRL": (theirs, {"recomputes": False}),
        "TRL, recomputing": (theirs, {"recomputes": True}),
    }
    print(f"{model}, LoRA of rank {RANK}, {batch} rows of {length} tokens, {cores} core(s)")
    print("| Trainer | Trained tokens/s | Step | Its CPU time | Peak memory | Start-up |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PAXML_EXPS_CACHE"] = f"{scratch}/cache"  # so that compilation is counted
        paths, trained_tokens = _prepare(model, Path(scratch))
        job = {"model": model, "steps": steps, "batch": batch, "length": length, "cores": cores}
        job |= {"rank": RANK, "rate": RATE, **paths}
        results = []
        for name, (program, own) in sides.items():
            results.append(found := measure(program, job | own, trained_tokens))
            print(
                f"| {name} | {found.speed:.0f} | {found.seconds:.2f} s | {found.cpu:.2f} s "
                f"| {found.peak / 1e9:.2f} GB | {found.start:.0f} s |",
                flush=True,
            )
    ours, *others = results
    if len({each.trainable for each in results}) > 1:
        raise SystemExit("The sides train different numbers of weights, so they do not compare.")
    speed = ours.speed / max(each.speed for each in others)
    memory = ours.peak / min(each.peak for each in others)
    print(f"We have {speed:.2f} times TRL's best speed, in {memory:.2f} times its least memory.")
    if speed < 1 or memory > 1:
        raise SystemExit(1)


if __name__ == "__main__":
    our_side(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--our-side"] else main()
