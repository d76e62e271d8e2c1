"""Counts the false alarms of healthy runs, and measures the recovery from poisoned batches.

    PYTHONPATH=tests python benchmarks/spikes.py --data STORE --out runs/spikes

docs/measurements.md has the method.
"""

import dataclasses
import json
from pathlib import Path

import click
from helpers import run_record, validations
from jobs import Jobs, history

from paxml_exps.api import training
from paxml_exps.catalog import inputs
from paxml_exps.lookup.entries import Catalog

STEPS = 300
SHARED = {
    "EVAL_AT_START": False,
    "SUMMARY_INTERVAL_STEPS": 20,
    "CHECKPOINT_EVERY_N_STEPS": 50,
    "USE_REPEATED_LAYER": False,
    "OPTIMIZER": "adamw",
    "NORMALIZE_GRADIENTS": False,
    "CLIP_GRADIENT_NORM_TO_VALUE": 1.0,
    "LOSS_CHUNK_TOKENS": None,
    **dict.fromkeys(("NUM_TRAIN_STEPS", "LR_LINEAR_DECAY_END", "EVAL_INTERVAL_STEPS"), STEPS),
}
# Layers, width, batch, sequence, optimizer and rate.
HEALTHY = [
    (1, 32, 1, 64, "adamw", 1e-2),
    (2, 32, 2, 128, "adamw", 3e-2),
    (1, 64, 4, 128, "adamw", 1e-3),
    (2, 64, 8, 32, "adamw", 3e-3),
    (3, 48, 8, 32, "adamw", 1e-2),
    (1, 128, 2, 128, "adamw", 2e-2),
    (1, 96, 1, 256, "adamw", 5e-3),
    (1, 64, 4, 64, "muon", 1e-2),
    (1, 48, 16, 32, "muon", 3e-3),
    (2, 16, 4, 64, "adamw", 5e-2),
]
ON_TWO = {
    "NUM_LAYERS": 1,
    "ICI_MESH_SHAPE": [2, 1, 1],
    "PERCORE_BATCH_SIZE": 4,
    "MAX_SEQ_LEN": 64,
    "PERCORE_EVAL_BATCH_SIZE": 64,
}
POISON = {"GARBLED": [[100, 1], [110, 3]], "REPETITIVE": [[255, 25]]}


def healthy(out: Path, shared: dict[str, object]) -> None:
    for seed, (layers, width, batch, length, optimizer, rate) in enumerate(HEALTHY, start=101):
        own = {"NUM_LAYERS": layers, "MODEL_DIMS": width, "HIDDEN_DIMS": 3 * width}
        own |= {"PERCORE_BATCH_SIZE": batch, "MAX_SEQ_LEN": length, "LEARNING_RATE": rate}
        own |= {
            "EVAL_STEPS": 20,
            "OPTIMIZER": optimizer,
            "RANDOM_SEED": seed,
            "TRAINING_SEED": seed,
        }
        entry = dataclasses.replace(Catalog().find("SmolTiny"), overrides=shared | own)
        training.train(entry, str(job := out / f"healthy-{seed}"))
        score, events = validations(job)[-1]["eval_log_pplx"], run_record(job)["spikes"]
        print(json.dumps(own), f"validation loss {score:.4f}, events {events}", flush=True)


def poisoned(out: Path, shared: dict[str, object]) -> None:
    def flags(**more: object) -> list[str]:
        return [part for name, value in more.items() for part in ("--set", f"{name}={value}")]

    runs = {
        "clean": [],
        "unprotected": flags(**POISON, SPIKE_RECOVERY=False),
        "recovered": flags(**POISON),
        "killed": flags(**POISON),
    }
    with Jobs.of_poisoned(out, **shared | ON_TWO) as jobs:
        jobs.kill_two_in_a_rollback("killed", *runs["killed"])
        for name, more in runs.items():
            is_on_two = name in ("recovered", "killed")
            start = (
                jobs.start_two(name, *more) if is_on_two else [jobs.start(name, *more, devices=2)]
            )
            for host in start:
                host.ends_with(0)
            events = [each["kind"] for each in run_record(out / name)["spikes"]]
            print(name, f"{validations(out / name)[-1]['eval_log_pplx']:.4f}", events, flush=True)
    print("Equal bit for bit:", history(out / "killed") == history(out / "recovered"))


@click.command()
@click.option("--data", required=True, help="A token store.")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder.")
@click.option("--only", type=click.Choice(["healthy", "poisoned"]))
def main(data: str, out: Path, only: str | None) -> None:
    if (stored := inputs.stored_tokenizer(data)) is None:
        raise click.UsageError(f"{data} is no token store. Make one with paxml-exps data prepare.")
    out.mkdir(parents=True)
    shared = SHARED | {"DATA": str(Path(data).resolve()), "VOCAB_SIZE": stored.pieces}
    for part in (poisoned, healthy):
        if only in (None, part.__name__):
            part(out.resolve(), shared)


if __name__ == "__main__":
    main()
