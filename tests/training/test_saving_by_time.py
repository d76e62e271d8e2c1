"""Which checkpoints stay when some are saved by time. test_hosts.py has a run that saves so."""

import dataclasses

import pytest
from helpers import SPECS

from paxml_exps.formats.checkpoint_files import CheckpointRecord
from paxml_exps.provenance.makeup import decides_result
from paxml_exps.training.checkpoints.pruning import RetentionPolicy

NOTE = CheckpointRecord(0, "", "", {})


def kept(policy, steps, every):
    """Saves each step an hour after the last, and prunes after each save."""
    notes = {}
    for step in steps:
        notes[step] = dataclasses.replace(NOTE, time=3600.0 * step, is_timed=step % every != 0)
        for old in policy.surplus(notes):
            del notes[old]
    return list(notes)


@pytest.mark.parametrize(("most", "timed"), [(1, [43]), (3, [42, 43]), (None, [42, 43])])
def test_they_push_out_no_checkpoint_by_steps_and_only_the_newest_stay(most, timed):
    policy = RetentionPolicy(most, None, milestone_steps=20)
    assert kept(policy, range(44), 5) == kept(policy, range(0, 44, 5), 5) + timed


def test_one_is_kept_for_good_every_twelve_hours_where_steps_give_none():
    assert kept(RetentionPolicy(3, 12 * 3600, None), range(31), 1000) == [0, 12, 24, 29, 30]


def test_todays_models_save_by_time_and_a_resume_may_change_that():
    minutes = {name: spec.attributes["CHECKPOINT_EVERY_MINUTES"] for name, spec in SPECS.items()}
    assert {minutes[name] for name in ("Llama31_8B", "DeepSeekV3", "Smol125M")} == {30}
    assert not any(every for name, every in minutes.items() if name.startswith(("C4", "Lm")))
    assert not decides_result("CHECKPOINT_EVERY_MINUTES")
