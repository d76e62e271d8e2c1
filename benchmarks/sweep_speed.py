"""Times a six-trial sweep, killed midway and started again, against six separate runs.

    python benchmarks/sweep_speed.py --data STORE

Each side starts with an empty compilation cache. It exits 1 if any loss differs.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

from paxml_exps.formats import job_folder

RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
KILLED = "trial-004"
SETTINGS = {
    "NUM_LAYERS": 1,
    "MODEL_DIMS": 32,
    "HIDDEN_DIMS": 128,
    "MAX_SEQ_LEN": 64,
    "TRAINABLE_PE_MAX_SEQ_LEN": 64,
    "VOCAB_SIZE": 1024,
}


@contextlib.contextmanager
def timed(times: list[float], cache: Path) -> Iterator[None]:
    """Adds the wall and the CPU seconds of the commands within."""

    def clocks() -> tuple[float, float]:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.monotonic(), used.ru_utime + used.ru_stime

    os.environ["PAXML_EXPS_CACHE"] = str(cache)
    before = clocks()
    yield
    times += (now - then for now, then in zip(clocks(), before, strict=True))


def command(verb: str, folder: Path, steps: int, *more: str) -> list[str]:
    settings = SETTINGS | {"LR_COS_DECAY_END": steps, "CHECKPOINT_EVERY_N_STEPS": steps // 2}
    return [
        *(sys.executable, "-m", "paxml_exps.cli", verb, "C4SpmdGpt3Tiny"),
        *(f"--job-dir={folder}", f"--steps={steps}", *more),
        *(f"--set={name}={value}" for name, value in settings.items()),
    ]


def losses(folder: Path | str) -> list[tuple[int, float]]:
    rows = job_folder.read_metrics(folder)
    return [(row["step"], row.get("loss", row.get("eval_log_pplx"))) for row in rows]


def kill_midway(sweep: list[str], trial: Path, step: int) -> None:
    with subprocess.Popen(sweep, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not any(done >= step for done, _ in losses(trial)):
            if process.poll() is not None:
                raise click.ClickException(f"The sweep exited with {process.returncode}.")
            time.sleep(0.05)
        process.kill()


@click.command(help=__doc__)
@click.option("--steps", default=100, show_default=True, help="Of each trial.")
@click.option("--data", required=True, help="A token store of at most 1,024 pieces.")
def main(steps: int, data: str) -> None:
    apart, together = list[float](), list[float]()
    with tempfile.TemporaryDirectory() as name:
        root, given = Path(name), f"--data={data}"
        with timed(apart, root / "cache-runs"):
            for rate in RATES:
                run = command("run", root / str(rate), steps, given, f"--set=LEARNING_RATE={rate}")
                subprocess.run(run, check=True, stdout=subprocess.DEVNULL)
        over = f"--over=LEARNING_RATE={','.join(map(str, RATES))}"
        sweep = command("sweep", root / "sweep", steps, given, over, "--json")
        with timed(together, root / "cache-sweep"):
            kill_midway(sweep, root / "sweep" / KILLED, steps * 3 // 4)
            state = job_folder.read_record(root / "sweep" / KILLED)["state"]
            result = subprocess.run(sweep, check=True, stdout=subprocess.PIPE)
        start = job_folder.read_record(root / "sweep" / KILLED)["starts"][-1]["step"]
        print(f"The kill left {KILLED} {state}, and it went on from step {start}.")
        trials = {t["overrides"]["LEARNING_RATE"]: t for t in json.loads(result.stdout)["runs"]}
        separate = {rate: losses(root / str(rate)) for rate in RATES}
        is_same = list(trials) == sorted(RATES, key=lambda rate: separate[rate][-1][1])
        for rate, trial in trials.items():
            is_same &= losses(trial["job_dir"]) == separate[rate]
            print(f"{rate:<8} sweep {trial['eval_log_pplx']:.6f}  run {separate[rate][-1][1]:.6f}")
    print(f"The ranking and the loss of every step are {'the same' if is_same else 'different'}.")
    for clock, runs, swept in zip(("wall", "CPU"), apart, together, strict=True):
        print(f"{clock}: six runs {runs:.0f} s, the sweep {swept:.0f} s, ratio {swept / runs:.2f}")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
