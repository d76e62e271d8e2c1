import numpy as np
import pytest

from paxml_exps.data.synthetic import SUCCESSORS, SYMBOLS, SyntheticInput


def test_each_token_is_followed_by_one_of_a_few():
    batch = SyntheticInput(batch_size=8, seq_len=64, is_training=True).get_next()
    assert (batch.ids[:, 1:] == batch.labels[:, :-1]).all()
    assert set(((batch.labels - batch.ids) % SYMBOLS).flat) == set(range(1, SUCCESSORS + 1))


def test_batches_are_the_same_for_any_number_of_hosts():
    def two_batches(**fields):
        pipeline = SyntheticInput(seq_len=8, is_training=True, **fields)
        return np.stack([pipeline.get_next().ids for _ in range(2)])

    hosts = [two_batches(batch_size=3, num_infeed_hosts=2, infeed_host_index=i) for i in (0, 1)]
    assert (np.concatenate(hosts, axis=1) == two_batches(batch_size=6)).all()


@pytest.mark.parametrize("batch", [3, 16, 40])
def test_validation_is_finite_and_the_same_for_any_batch(batch):
    pipeline = SyntheticInput(batch_size=batch, seq_len=8)
    for _ in range(2):
        assert sum(pipeline.get_next().weights.sum() for _ in range(-(-16 // batch))) == 16 * 8
        with pytest.raises(StopIteration):
            pipeline.get_next()
        pipeline.reset()
