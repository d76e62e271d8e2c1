"""The loss of each token in packed rows, with the weights where they lie."""

import logging
import time
from collections.abc import Callable

import jax
import numpy as np
from jax import numpy as jnp
from paxml import partitioning, tasks_lib
from paxml.train_states import TrainState
from praxis import py_utils, pytypes

from paxml_exps.data.scored_rows import UNSCORED, ScoredRows
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training.evaluation import batches

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


def require_scorable(experiment: Experiment, purpose: str) -> None:
    batches.require_causal(experiment, purpose)
    softmax = experiment.task().model.lm_tpl.softmax_tpl
    if getattr(softmax, "label_smoothing_prob", 0) and softmax.label_smoothing_apply_for_eval:
        raise InputError(
            f"Label smoothing would change {purpose}'s losses. Set the softmax's "
            "label_smoothing_apply_for_eval to False."
        )


def _token_scores(
    task: tasks_lib.SingleTask,
    variables: pytypes.NestedJTensor,
    batch: py_utils.NestedMap,
    keys: dict[str, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """Scores each token by itself, whereas Pax's own eval step sums the losses of a row."""
    predictions, _ = task.model.apply(
        variables,
        batch,
        method=task.model.compute_predictions,
        mutable=task.evaluate.apply_mutable_list,
        rngs=keys,
    )
    is_best = predictions.per_example_argmax == batch.labels
    return predictions.per_example_xent.astype(jnp.float32), is_best


class TokenScorer:
    def __init__(
        self, experiment: Experiment, partitioner: partitioning.Partitioner, purpose: str
    ) -> None:
        size, self._purpose = batches.validation_batch(experiment), purpose
        self._step = batches.BatchedStep(partitioner, _token_scores, size)
        self.progress: Callable[[], None] = lambda: None

    def token_scores(self, state: TrainState, rows: ScoredRows) -> tuple[np.ndarray, np.ndarray]:
        """Returns each label's loss, and whether it is the likeliest token."""
        losses, is_best = np.full(rows.ids.shape, np.nan, np.float32), np.zeros_like(rows.ids, bool)
        arrays = {
            "ids": rows.ids,
            "labels": rows.labels,
            "segment_ids": rows.segment_ids,
            "segment_pos": rows.segment_pos,
            "paddings": (rows.segment_ids == 0).astype(np.float32),
            "weights": (rows.choices != UNSCORED).astype(np.float32),
            "eval_sample_weights": np.ones(len(rows), np.float32),
        }
        said_at = time.monotonic()
        for numbers, *found in self._step.over(state, arrays):
            losses[numbers], is_best[numbers] = found
            self.progress()
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                _log.info("%s: %d%% done.", self._purpose, 100 * numbers.max() // len(rows))
        return losses, is_best
