"""Sweeps the rate at three widths, with muP and without, and plots the validation losses.

    python benchmarks/rates.py --data STORE --out runs/widths --plot docs/rates.svg

Finished runs in --out are kept, so an interrupted sweep goes on.
docs/measurements.md has the method.
"""

import math
from pathlib import Path

import click
import matplotlib
from matplotlib.figure import Figure
from small_runs import finishes

from paxml_exps.catalog import inputs
from paxml_exps.formats import job_folder

WIDTHS, HEAD_WIDTH, STEPS = (24, 72, 192), 12, 200
FIRST_POWER, MARGIN = -6, 2  # the grid grows until it has this many rates on each side of the best
SHARED = {
    "OPTIMIZER": "adamw",
    "SPIKE_RECOVERY": False,  # which would help the rates that are too high
    "NORMALIZE_GRADIENTS": False,
    "CLIP_GRADIENT_NORM_TO_VALUE": 1.0,
    "PERCORE_BATCH_SIZE": 8,
    "MAX_SEQ_LEN": 64,
    "LOSS_CHUNK_TOKENS": None,
    "EVAL_AT_START": False,
    "EVAL_STEPS": 64,
    "SUMMARY_INTERVAL_STEPS": 100,
    **dict.fromkeys(("NUM_TRAIN_STEPS", "LR_LINEAR_DECAY_END"), STEPS),
    **dict.fromkeys(("CHECKPOINT_EVERY_N_STEPS", "EVAL_INTERVAL_STEPS"), STEPS),
}
MUP = {"PARAMETRIZATION": "mup", "BASE_MODEL_DIMS": WIDTHS[0], "BASE_DIMS_PER_HEAD": HEAD_WIDTH}
TITLES = {"mup": "With muP", "standard": "Without it"}

Losses = dict[int, float]  # by the rate's power of two


def final_loss(job: Path, settings: dict[str, object]) -> float:
    if not finishes(job, settings):
        return math.inf
    rows = job_folder.read_metrics(job)
    return [row["eval_log_pplx"] for row in rows if "eval_log_pplx" in row][-1]


def best_of(losses: Losses) -> int:
    return min(losses, key=losses.__getitem__)


def sweep(kind: str, width: int, data: dict[str, object], out: Path) -> Losses:
    kind = "standard" if width == WIDTHS[0] else kind  # at the base they are the same model
    heads = width // HEAD_WIDTH
    sizes = {"MODEL_DIMS": width, "HIDDEN_DIMS": 2 * width, "NUM_HEADS": heads}
    settings = SHARED | data | sizes | {"NUM_KV_HEADS": heads // 2} | (MUP if kind == "mup" else {})
    losses, best = Losses(), FIRST_POWER
    while untried := {*range(best - MARGIN, best + MARGIN + 1)} - losses.keys():
        power = min(untried, key=lambda each: (abs(each - best), each))
        job = out / f"{kind}-{width}-{-power}"
        losses[power] = final_loss(job, settings | {"LEARNING_RATE": 2.0**power})
        print(f"{kind}, width {width}, rate 2^{power}: {losses[power]:.4f}", flush=True)
        best = best_of(losses)
    return dict(sorted(losses.items()))


def plot(sweeps: dict[tuple[str, int], Losses], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = dict(zip(TITLES, figure.subplots(1, 2, sharex=True, sharey=True), strict=True))
    for (kind, width), losses in sweeps.items():
        axes, best = panels[kind], best_of(losses)
        rates, marker = [2.0**power for power in losses], "os^"[WIDTHS.index(width)]
        axes.plot(rates, [*losses.values()], marker=marker, markersize=4, label=f"width {width}")
        axes.plot(2.0**best, losses[best], "ko", markersize=11, fillstyle="none")
    for kind, axes in panels.items():
        axes.set_xscale("log", base=2)
        axes.set(title=TITLES[kind], xlabel="peak learning rate (a ring marks the best)")
        axes.grid(alpha=0.3)
    panels["mup"].set(ylabel="validation log-perplexity")
    panels["mup"].legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rates"}):
        figure.savefig(path, metadata={"Date": None})


@click.command(help=__doc__)
@click.option("--data", required=True, help="A token store.")
@click.option("--out", required=True, type=Path, help="A folder for the runs.")
@click.option("--plot", "image", required=True, type=Path)
def main(data: str, out: Path, image: Path) -> None:
    if (stored := inputs.stored_tokenizer(data)) is None:
        raise click.UsageError(f"{data} is no token store. Make one with paxml-exps data prepare.")
    source = {"DATA": data, "VOCAB_SIZE": stored.pieces}
    sweeps = {(kind, w): sweep(kind, w, source, out) for kind in TITLES for w in WIDTHS}
    plot(sweeps, image)
    for (kind, width), losses in sweeps.items():
        print(f"{kind}, width {width}: 2^{best_of(losses)} gives {min(losses.values()):.3f}")


if __name__ == "__main__":
    main()
