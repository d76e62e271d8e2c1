"""Updates that Pax skips without a word."""

import jax
import pytest
from helpers import ON_FOUR, TINY_GPT, make, metrics, run_record, train
from jax import numpy as jnp
from paxml import sgf
from praxis import pax_fiddle

from paxml_exps.errors import ExpsError
from paxml_exps.params import c4
from paxml_exps.training.tracking.updates import Updates

SETTINGS = {
    **TINY_GPT,
    **ON_FOUR,
    "LR_COS_WARMUP": 100,
    "EVAL_INTERVAL_STEPS": 0,
    "CHECKPOINT_EVERY_N_STEPS": 3,
    "SPIKE_RECOVERY": False,
}


class Overflowing(sgf.StandardGradient):
    """The loss stays finite, as it does when only the backward pass overflows."""

    def grad_fn(self, loss_fn, mdl_vars, inputs, prng_key):
        result, gradients = super().grad_fn(loss_fn, mdl_vars, inputs, prng_key)
        factor = jnp.where(jax.random.bernoulli(prng_key), jnp.inf, 1)
        return result, jax.tree.map(lambda gradient: gradient * factor, gradients)


class Unlucky(c4.C4SpmdGpt3Tiny):
    def task(self):
        task_p = super().task()
        task_p.train.learner.stochastic_gradient = pax_fiddle.Config(Overflowing)
        return task_p


def test_skipped_updates_are_counted_across_a_resume_and_a_streak_ends_the_run(corpus, tmp_path):
    settings = {**SETTINGS, **corpus.on_store()}
    train(make(Unlucky, **settings, NUM_TRAIN_STEPS=12), tmp_path)
    with pytest.raises(ExpsError, match=r"5 update\(s\) in a row were skipped") as raised:
        train(make(Unlucky, **settings, NUM_TRAIN_STEPS=99, MAX_SKIPPED_UPDATES=5), tmp_path)
    assert (raised.value.exit_status, run_record(tmp_path)["state"]) == (1, "diverged")
    rows, skipped = metrics(tmp_path, "loss"), 0
    for row in rows:
        # The warm-up follows the updates that were applied.
        assert row["learning_rate"] == pytest.approx(
            0.003 * (row["step"] - 1 - skipped) / 100, rel=1e-4
        )
        skipped += row["grad_norm"] is None
        assert row["skipped_updates"] == skipped and row["loss"] is not None
    assert 0 < rows[11]["skipped_updates"] < 12
    assert [row["grad_norm"] for row in rows[-5:]] == [None] * 5
    assert "was skipped, since its gradient norm" in run_record(tmp_path)["notices"][0]["text"]
    assert not (tmp_path / "set-aside").exists()


def test_what_cannot_be_seen_or_learnt_is_said(caplog):
    updates = Updates()
    for step in range(1, 11):
        updates.add(step, 0.0, None)
    assert "cannot be counted" in caplog.text and "has been zero for the 10 steps" in caplog.text
    assert (updates.can_be_seen, updates.verdict) == (False, None)
