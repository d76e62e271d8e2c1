"""Tunes each optimizer's rate alike on SmolTiny, and plots the validation loss of the winners.

    python benchmarks/optimizers.py --data STORE --out runs/optimizers --plot docs/optimizers.png

Finished runs in --out are kept, so an interrupted sweep goes on.
docs/measurements.md has the method.
"""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from small_runs import finishes

from paxml_exps.catalog import inputs
from paxml_exps.catalog.optimizers import OPTIMIZERS
from paxml_exps.formats import job_folder

FIRST_RATE = 0.01
STEPS, BATCH, SEQUENCE, SUMMARY = 300, 8, 128, 10
SECOND_SEED = {"RANDOM_SEED": 11, "TRAINING_SEED": 11, "EVAL_INTERVAL_STEPS": STEPS // 10}


@dataclasses.dataclass(frozen=True)
class Curve:
    steps: list[int]
    seconds: list[float]  # of training, without compilation, validation and checkpoints
    losses: list[float]


def run(job: Path, data: str, **settings: Any) -> Curve:
    stored = inputs.stored_tokenizer(data)
    if stored is None:
        raise click.UsageError(f"{data} is no token store. Make one with paxml-exps data prepare.")
    shared = {
        "DATA": data,
        "VOCAB_SIZE": stored.pieces,
        "PERCORE_BATCH_SIZE": BATCH,
        "MAX_SEQ_LEN": SEQUENCE,
        "EVAL_AT_START": False,
        "SUMMARY_INTERVAL_STEPS": SUMMARY,
        **dict.fromkeys(("NUM_TRAIN_STEPS", "LR_LINEAR_DECAY_END"), STEPS),
        **dict.fromkeys(("CHECKPOINT_EVERY_N_STEPS", "EVAL_INTERVAL_STEPS"), STEPS),
    }
    if not finishes(job, shared | settings):
        return Curve([STEPS], [math.nan], [math.inf])
    rows = job_folder.read_metrics(job)
    speeds = {row["step"]: row["tokens_per_second"] for row in rows if "loss" in row}
    times = (SUMMARY * BATCH * SEQUENCE / speed for speed in speeds.values())
    clock = dict(zip(speeds, itertools.accumulate(times), strict=True))
    scores = {row["step"]: row["eval_log_pplx"] for row in rows if "eval_log_pplx" in row}
    return Curve(list(scores), [clock[step] for step in scores], list(scores.values()))


def tune(optimizer: str, data: str, out: Path) -> dict[float, float]:
    """The final loss at each rate tried. It doubles and halves until both neighbours are worse."""
    losses: dict[float, float] = {}
    best = FIRST_RATE
    while untried := [rate for rate in (best, best / 2, best * 2) if rate not in losses]:
        for rate in untried:
            job = out / f"{optimizer}-{rate:g}"
            losses[rate] = run(job, data, OPTIMIZER=optimizer, LEARNING_RATE=rate).losses[-1]
        best = min(losses, key=losses.__getitem__)
    return dict(sorted(losses.items()))


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (label, curve), marker in zip(curves.items(), itertools.cycle("os^vD"), strict=False):
        by_step.plot(curve.steps, curve.losses, marker=marker, markersize=4, label=label)
        by_time.plot(curve.seconds, curve.losses, marker=marker, markersize=4)
    by_step.set(xlabel="step", ylabel="validation log-perplexity", xlim=(0, None))
    by_time.set(xlabel="seconds of training on the CPU", xlim=(0, None))
    by_step.legend()
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


@click.command(help=__doc__)
@click.option("--data", required=True, help="A token store.")
@click.option("--out", required=True, type=Path, help="A folder for the runs.")
@click.option("--plot", "image", required=True, type=Path)
def main(data: str, out: Path, image: Path) -> None:
    sweeps = {optimizer: tune(optimizer, data, out) for optimizer in OPTIMIZERS}
    curves, lines = {}, []
    for optimizer, losses in sweeps.items():
        rate, name = min(losses, key=losses.__getitem__), OPTIMIZERS[optimizer].label
        job = out / f"{optimizer}-{rate:g}-again"
        curve = run(job, data, OPTIMIZER=optimizer, LEARNING_RATE=rate, **SECOND_SEED)
        curves[f"{name}, rate {rate:g}"] = curve
        tried = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items())
        lines.append(f"| {name} | {tried} | {curve.losses[-1]:.3f} | {curve.seconds[-1]:.0f} s |")
    plot(curves, image)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
