"""Which losses count as spikes, without any training."""

import math
import random
import re

import msgspec
import pytest
from helpers import SPECS

from paxml_exps.errors import InputError
from paxml_exps.formats import spikes
from paxml_exps.formats.spikes import Spike, SpikeKind, WatchState
from paxml_exps.training.spikes.watch import SpikeWatch
from paxml_exps.training.tracking.updates import Updates


class Run:
    """Applies a watch's bounds as the devices do."""

    def __init__(self, tokens=1_000_000, state=None, done=0, in_a_row=0, most=10, **options):
        self.updates, self._tokens, self.done = Updates(0, in_a_row, most), tokens, done
        options = {"last_step": 10**6, "interval": 50, **options}
        self.watch = SpikeWatch(state or WatchState("", 0, 1), self.updates, 6, **options)

    def take(self, losses):
        """Returns the steps that were skipped. It ends at a verdict."""
        skipped = []
        for loss in losses:
            median, margin, of_one = self.watch.bounds(self.done)
            limit, self.done = median + max(margin, of_one / self._tokens**0.5), self.done + 1
            skipped += [each.step for each in self.watch.add(self.done, loss, limit, 1.0, True)[:1]]
            if self.watch.verdict:
                break
        return skipped


def noisy(count, mean=3.0, deviation=0.05, seed=0):
    generator = random.Random(seed)
    return [generator.gauss(mean, deviation) for _ in range(count)]


def test_only_a_loss_beyond_six_deviations_or_one_that_is_not_finite_is_skipped():
    run = Run()
    assert run.take([*noisy(2000), 3.2, 3.4, *noisy(5), math.nan, 3.0]) == [2002, 2008]
    assert run.watch.verdict is None
    assert "loss of 3.4 is above the limit of 3.2" in str(run.watch.events[0])


def test_a_huge_loss_or_a_stretch_of_low_ones_hides_no_later_spike():
    run = Run()
    assert run.take([*noisy(200), 1000, *noisy(3), 3.6]) == [201, 205]
    assert run.take([*noisy(1), *[0.1] * 30, *[4.0] * 99]) == list(range(237, 247))
    assert "too high" in run.watch.verdict and run.watch.began == 237
    # No checkpoint from among the low losses counts as good.
    assert (run.watch.proved, run.watch.regular_step(run.watch.proved)) == (186, 150)


def test_small_batches_and_tiny_rises_raise_no_alarm():
    known_by_heart = noisy(200, 0.01, 0.001)
    assert Run(tokens=100).take([*known_by_heart, 1.5]) == []
    assert Run().take([*known_by_heart, 0.1, 1.5]) == [202]


def test_a_hard_batch_that_keeps_coming_is_let_through_in_the_end():
    losses = [3.6 if step % 10 == 9 and step > 200 else x for step, x in enumerate(noisy(2000))]
    skipped = Run().take(losses)
    assert 0 < len(skipped) < 10 and max(skipped) < 320


def test_the_loss_may_jump_where_a_mixture_changes():
    losses = noisy(200) + noisy(200, mean=5)
    assert Run(changes={200}).take(losses) == []
    assert Run().take(losses) == list(range(201, 211))


def test_a_loss_that_is_high_at_once_after_a_rollback_is_that_of_harder_data():
    run = Run(went_back_to=200)
    assert run.take(noisy(200) + noisy(300, mean=5)) == list(range(201, 212))
    assert run.done == 500 and SpikeKind.HARDER_DATA in {each.kind for each in run.watch.events}
    broken = Run(went_back_to=200)
    broken.take(noisy(200) + [math.nan] * 99)
    assert broken.done == 210 and "not finite" in broken.watch.verdict


@pytest.mark.parametrize(
    ("ending", "is_trouble"), [([3, 9], False), ([9, 9], True), ([3, math.inf], True)]
)
def test_a_run_does_not_end_on_weights_that_may_be_broken(ending, is_trouble):
    run = Run(last_step=102)
    run.take(noisy(100) + ending)
    assert bool(run.watch.verdict) == is_trouble


def test_high_losses_are_not_skipped_for_ever_where_skipped_updates_have_no_limit():
    assert len(Run(most=None).take(noisy(100) + [9] * 99)) == 10


def test_a_watch_goes_on_alike_from_its_state_at_any_step():
    losses = [*noisy(40), 9, *noisy(3), 9, 9, math.nan, *noisy(4, seed=1), *[9] * 10]
    (whole := Run()).take(losses)
    for step in range(28, len(losses)):
        (first := Run()).take(losses[:step])
        saved = msgspec.json.decode(msgspec.json.encode(first.watch.state(step)), type=WatchState)
        second = Run(state=saved, done=step, in_a_row=first.updates.in_a_row)
        second.take(losses[step:])
        assert second.watch.state(second.done) == whole.watch.state(whole.done)
        assert second.watch.verdict == whole.watch.verdict


def test_the_rollbacks_of_another_run_are_ignored_and_a_damaged_file_is_refused(tmp_path):
    events = [Spike(SpikeKind.ROLLBACK, 90, None, 3.5, began=81, to_step=50, batches=130)]
    spikes.write_rollbacks(tmp_path, "ours", events)
    assert spikes.read_rollbacks(tmp_path, "ours") == events
    assert spikes.read_rollbacks(tmp_path, "theirs") == []
    for text in (b"", b"[]", b"\xff", b'{"run_id": "ours", "rollbacks": [{"kind": "rollback"}]}'):
        (tmp_path / spikes.ROLLBACKS_FILE).write_bytes(text)
        with pytest.raises(InputError, match="is damaged"):
            spikes.read_rollbacks(tmp_path, "ours")


def test_it_is_off_only_for_the_experiments_of_pax_and_mlperf():
    off = {name for name, spec in SPECS.items() if not spec.values.SPIKE_RECOVERY}
    as_in_pax = {name for name, spec in SPECS.items() if re.search(r"\.(c4|lm_cloud)\.", spec.path)}
    assert len(as_in_pax := as_in_pax - {"C4SpmdGpt3Tiny"}) == 37
    assert off == as_in_pax | {"C4Llama31_8BMLPerf"}
