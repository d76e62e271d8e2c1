"""Runs that get past poisoned batches by themselves."""

import json
import shutil

import jax
import pytest
from chat_cases import assistant, user, write_model
from chatting import prepared
from helpers import ON_FOUR, ONE_LAYER, TINY, losses, make, metrics, run_record, train, validations
from jax import numpy as jnp
from jobs import Jobs, history
from mixing import make_store
from paxml import programs
from spiking import Poisoned

import paxml_exps as px
from paxml_exps.errors import ExpsError
from paxml_exps.formats import job_folder, spikes
from paxml_exps.formats.checkpoint_files import CheckpointFiles, note_in
from paxml_exps.formats.spikes import SpikeKind
from paxml_exps.params import lm_cloud

pytestmark = pytest.mark.families

SETTINGS = {
    **ONE_LAYER,
    "PERCORE_BATCH_SIZE": 16,
    "LEARNING_RATE": 0.03,
    "NUM_TRAIN_STEPS": 280,
    "LR_LINEAR_DECAY_END": 280,
    "SUMMARY_INTERVAL_STEPS": 10,
    "EVAL_INTERVAL_STEPS": 40,
    "EVAL_STEPS": 4,
    "CHECKPOINT_EVERY_N_STEPS": 40,
}
POISON = {"GARBLED": [[190, 1]], "REPETITIVE": [[235, 30]]}
EVENTS = [("skip", 191), ("rollback", 200)]


def kinds(job):
    return [(each.kind.value, each.at) for each in job_folder.read_typed(job).spikes]


def checksums(job, step):
    note = note_in(CheckpointFiles(job).steps()[step])
    return note.weights, note.optimizer


def flags(**settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


@pytest.fixture(scope="module")
def jobs(corpus, tmp_path_factory):
    with Jobs.of_poisoned(tmp_path_factory.mktemp("jobs"), **SETTINGS, **corpus.on_store()) as jobs:
        yield jobs


def run(jobs, name, **settings):
    jobs.start(name, *flags(**settings)).ends_with(0)
    return jobs.root / name


@pytest.fixture(scope="module")
def clean(jobs):
    return run(jobs, "clean")


@pytest.fixture(scope="module")
def recovered(jobs):
    return run(jobs, "recovered", **POISON)


def test_a_healthy_run_is_the_same_bit_for_bit_without_recovery(jobs, clean):
    without = run(jobs, "without", SPIKE_RECOVERY=False)
    assert history(without) == history(clean) and not kinds(clean)
    assert checksums(without, 280) == checksums(clean, 280)
    assert list(CheckpointFiles(clean).steps()) == list(CheckpointFiles(without).steps())


def test_a_rollback_leaves_nothing_of_the_abandoned_steps(clean, recovered):
    assert kinds(recovered) == EVENTS
    assert [row["step"] for row in metrics(recovered, "loss")] == list(range(10, 281, 10))
    assert [row["step"] for row in validations(recovered)] == list(range(0, 281, 40))
    assert losses(recovered)[:19] == losses(clean)[:19]
    assert metrics(recovered, "loss")[-1]["skipped_updates"] == 1
    last, wanted = (validations(job)[-1]["eval_log_pplx"] for job in (recovered, clean))
    assert last == pytest.approx(wanted, rel=0.02)
    assert [path.name for path in (recovered / "set-aside").iterdir()] == ["checkpoint_00000240-1"]
    assert any("went back to step 200" in n["text"] for n in run_record(recovered)["notices"])


@pytest.mark.faults
def test_a_kill_before_a_rollback_is_written_down_changes_nothing(jobs, recovered):
    jobs.start("early", *flags(**POISON), DIE="before").ends_with(-9)
    assert history(again := run(jobs, "early", **POISON)) == history(recovered)
    assert run_record(again)["spikes"] == run_record(recovered)["spikes"]


@pytest.mark.faults
def test_two_hosts_that_are_killed_during_a_rollback_end_the_same(jobs):
    two = flags(**POISON, ICI_MESH_SHAPE=[2, 1, 1], PERCORE_BATCH_SIZE=8)
    jobs.kill_two_in_a_rollback("killed", *two)
    for name in ("whole", "killed"):
        for host in jobs.start_two(name, *two):
            host.ends_with(0)
    killed, whole = jobs.root / "killed", jobs.root / "whole"
    assert kinds(killed) == kinds(whole) == EVENTS
    assert history(killed) == history(whole) and checksums(killed, 280) == checksums(whole, 280)


def test_a_skipped_update_changes_no_weight_no_routers_bias_and_no_optimizer_state(jobs):
    experts = {"NUM_EXPERTS": 4, "EXPERTS_PER_TOKEN": 2, "SIGMOID_ROUTER": True}
    steps = {"NUM_TRAIN_STEPS": 192, "CHECKPOINT_EVERY_N_STEPS": 190, "EVAL_INTERVAL_STEPS": 0}
    kept = {"CHECKPOINT_MILESTONE_STEPS": 191, "CHECKPOINT_MAX_TO_KEEP": 9}
    job = run(jobs, "experts", **experts, **steps, **kept, **POISON)
    assert kinds(job) == EVENTS[:1]
    assert checksums(job, 190) == checksums(job, 191) != checksums(job, 192)


def test_with_no_other_checkpoint_a_run_goes_back_to_its_first_weights(jobs):
    said = jobs.start("hopeless", *flags(LEARNING_RATE=1e30, MAX_ROLLBACKS=1)).ends_with(1)
    assert "It went back 1 time(s)" in said and "Traceback" not in said
    job = jobs.root / "hopeless"
    assert [each for each in kinds(job) if each[0] != "skip"] == [("rollback", 0), ("stop", 12)]
    assert [row["step"] for row in validations(job)] == [0]


class Breaking(programs.SingleTaskTrainProgram):
    """Ruins the weights after step 26, so many times."""

    def __init__(self, times):
        super().__init__()
        self._times = times

    def train_step(self, *arguments):
        step, state, output = super().train_step(*arguments)
        if step == 26 and self._times:
            self._times -= 1
            state = state.replace(mdl_vars=jax.tree.map(lambda x: x * jnp.nan, state.mdl_vars))
        return step, state, output


def breaking(experiment, times):
    type(experiment).train_programs = lambda _: [Breaking(times)]
    return experiment


SHORT = {
    "NUM_TRAIN_STEPS": 28,
    "CHECKPOINT_EVERY_N_STEPS": 4,
    "SUMMARY_INTERVAL_STEPS": 4,
    "EVAL_INTERVAL_STEPS": 0,
}


def assert_as_a_resume(whole, experiment):
    """A copy of a run that went back to step 4 takes the later steps again, and gets the same."""
    assert kinds(whole) == [("rollback", 4)] and None not in losses(whole)
    resumed = shutil.copytree(whole, whole.with_name("resumed"))
    for step, path in CheckpointFiles(resumed).steps().items():
        if step > 4:
            shutil.rmtree(path)
    assert history(train(experiment, resumed)) == history(whole)
    assert len(losses(whole)) == 7


def test_a_stream_goes_back_to_the_batches_that_a_resume_takes_on_a_bucket(
    corpus, bucket, tmp_path
):
    def stream(times):
        settings = ONE_LAYER | ON_FOUR | SHORT | corpus.settings() | {"RESET_AT_DOCUMENTS": False}
        return breaking(make(Poisoned, **settings, CHECKPOINT_MAX_TO_KEEP=None), times)

    train(stream(1), bucket / "job")
    assert_as_a_resume(bucket.download("job", tmp_path / "whole"), stream(0))


@pytest.mark.slow
def test_a_mixture_goes_back_to_the_batches_that_a_resume_takes(tmp_path):
    stores = [make_store(tmp_path, name, validation=8) for name in ("web", "code")]
    data = {
        "DATA": stores,
        "DATA_WEIGHTS": [3, 1],
        "VOCAB_SIZE": 384,
        "CHECKPOINT_MAX_TO_KEEP": None,
    }

    def mixture(times):
        return breaking(make(Poisoned, **ONE_LAYER | ON_FOUR | SHORT | data), times)

    assert_as_a_resume(train(mixture(1), tmp_path / "whole"), mixture(0))


@pytest.mark.slow
def test_adapters_on_chats_go_back_and_read_their_base_again(tmp_path):
    px.import_hf(write_model(tmp_path / "model"), base := tmp_path / "base")
    rows = [{"messages": [user(word), assistant("ok")]} for word in "abcdefgh"]
    tuning = {"DATA": str(prepared(base, rows, rows)), "LORA_RANK": 4, "MAX_SEQ_LEN": 64}
    tuning |= {"PERCORE_BATCH_SIZE": 1, "CHECKPOINT_MAX_TO_KEEP": None}

    def adapters(times):
        return breaking(px.find(str(base), **ON_FOUR | SHORT | tuning).entry.load(), times)

    assert_as_a_resume(train(adapters(1), tmp_path / "whole"), adapters(0))


def test_under_pmap_a_run_goes_back_so_often_and_then_stops(tmp_path):
    settings = TINY | SHORT | {"NUM_LAYERS": 1, "SPIKE_RECOVERY": True, "MAX_ROLLBACKS": 2}
    experiment = breaking(make(lm_cloud.LmCloudTransformerAdamTest, **settings), 3)
    with pytest.raises(ExpsError, match=r"went back 2 time.* that of step 4\.") as raised:
        train(experiment, tmp_path)
    assert (raised.value.exit_status, run_record(tmp_path)["state"]) == (1, "diverged")
    events = [each for each in kinds(tmp_path) if each[0] != SpikeKind.SKIP]
    assert [kind for kind, _ in events] == ["rollback", "rollback", "stop"]
    assert max(CheckpointFiles(tmp_path).steps()) == 4
    assert len(json.loads((tmp_path / spikes.ROLLBACKS_FILE).read_text())["rollbacks"]) == 2
