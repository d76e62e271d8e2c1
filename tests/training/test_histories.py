"""Random histories of a run. Each start is refused, records its change, or changes no loss."""

import contextlib
import os
import random
import shutil
import signal

import pytest
from helpers import losses, metrics
from mixing import make_store
from researching import OTHER_LOSS, contents, own_class, remake, run

import paxml_exps as px
from paxml_exps.formats import job_folder

STEPS = 24
CHANGES = {"LEARNING_RATE": 0.007, "TRAINING_SEED": 5, "TRAINING_NUM_BATCHES_TO_SKIP": 2}
FREE = {"ICI_MESH_SHAPE": [1, 4, 1], "CHECKPOINT_EVERY_N_STEPS": 1, "HOST_TIMEOUT_SECONDS": 99}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    root = tmp_path_factory.mktemp("uninterrupted")
    return losses(run(own_class(root), root / "job", STEPS, DATA=make_store(root, "web")).job_dir)


class Preempting(px.Tracker):
    def start(self, step, total):
        self._first = step + 1

    def step(self, step, loss, tokens_per_second):
        if step == self._first:
            os.kill(os.getpid(), signal.SIGTERM)


class History:
    """`changed` is how the researcher's files and flags differ from the first ones."""

    def __init__(self, root, seed, uninterrupted):
        self.root, self.random, self.uninterrupted = root, random.Random(seed), uninterrupted
        self.place, self.job, self.own = root, root / "job", own_class(root)
        make_store(root, "web")
        self.changed, self.free, self.done = set(), {}, []
        self.recorded, self.by_step, self.swept = frozenset(), {}, None
        self.resume()

    @property
    def settings(self):
        changes = {name: value for name, value in CHANGES.items() if name in self.changed}
        return {"DATA": str(self.place / "web"), **self.free, **changes}

    @property
    def step(self):
        return job_folder.read_record(self.job).get("step", 0)

    def _start(self, job, *, is_refused, **how):
        before, first = contents(self.job), self.step
        accept = is_refused and self.random.random() < 0.5
        if is_refused and not accept:
            with pytest.raises(px.InputError, match="--accept-changes"):
                run(self.own, job, first + 2, **how, **self.settings)
            assert contents(self.job) == before
            return
        with contextlib.suppress(px.StoppedError):
            run(self.own, job, first + 2, accept=accept, **how, **self.settings)
        self.job, self.recorded = job, frozenset(self.changed)
        self.by_step |= dict.fromkeys(range(first + 1, self.step + 1), self.recorded)

    def resume(self, **how):
        self._start(self.job, is_refused=self.changed != self.recorded, **how)

    def stop(self):
        self.resume(trackers=[Preempting()])

    def branch(self):
        unmeant = (self.changed ^ self.recorded) - (self.changed & set(CHANGES))
        if "data" in unmeant and job_folder.read_record(self.job)["attributes"]["DATA"] != str(
            self.place / "web"
        ):
            unmeant.remove("data")  # other data by another name
        job = self.root / f"branch{len(self.done)}"
        self._start(job, is_refused=bool(unmeant), branch_from=self.job)

    def widen(self):
        rates = [0.5 / 2**n for n in range(len(self.swept[1]) + 1 if self.swept else 1)]
        now = frozenset(self.changed - {"LEARNING_RATE"})
        shared = {name: value for name, value in self.settings.items() if name != "LEARNING_RATE"}
        found = px.find(self.own, **shared, EVAL_INTERVAL_STEPS=1, EVAL_STEPS=1)
        if self.swept and self.swept[0] != now:
            with pytest.raises(px.InputError, match="holds a different sweep"):
                found.sweep(self.root / "sweep", over={"LEARNING_RATE": rates}, steps=1)
        else:
            found.sweep(self.root / "sweep", over={"LEARNING_RATE": rates}, steps=1)
            self.swept = now, rates

    def change_a_setting(self):
        self.changed ^= {self.random.choice(sorted(CHANGES))}

    def change_the_code(self):
        self.changed ^= {"code"}
        self.add_a_comment()

    def add_a_comment(self):
        line = OTHER_LOSS["code" in self.changed]
        self.own = own_class(self.root, OTHER_LOSS[0], f"{line}  # {len(self.done)}")

    def change_what_is_free(self):
        self.free = dict(self.random.sample(sorted(FREE.items()), 2))

    def remake_the_data(self):
        self.changed ^= self.random.choice([set(), {"data"}])
        remake(self.place, "web", documents=150 if "data" in self.changed else 200)

    def move(self):
        (place := self.root / f"place{len(self.done)}").mkdir()
        shutil.move(self.place / "web", place)
        self.place, self.job = place, self.job.rename(place / "job")

    def go(self, rounds):
        edits = [self.change_a_setting, self.change_the_code, self.remake_the_data]
        edits += [self.add_a_comment, self.change_what_is_free, self.move]
        starts = [self.resume, self.stop, self.branch, self.widen]
        for _ in range(rounds):
            for action in (*self.random.sample(edits, 2), self.random.choice(starts)):
                self.done.append(action.__name__)
                action()
            self.check()

    def check(self):
        record = job_folder.read_typed(self.job)
        for row in metrics(self.job, "loss"):
            if not any(changed for step, changed in self.by_step.items() if step <= row["step"]):
                assert row["loss"] == pytest.approx(self.uninterrupted[row["step"] - 1], abs=1e-5)
        first = record.at(1)
        for step, changed in self.by_step.items():
            then = record.at(step)
            told = {name for name, value in CHANGES.items() if then.attributes[name] == value}
            told |= {"code"} if then.code["task"] else set()
            told |= {"data"} if then.input.data != first.input.data else set()
            assert told == changed, (step, self.done)


@pytest.mark.faults
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
def test_a_history_is_refused_recorded_or_uninterrupted(seed, uninterrupted, tmp_path):
    History(tmp_path, seed, uninterrupted).go(rounds=5)
