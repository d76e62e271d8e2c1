"""Scoring HellaSwag with the weights where they lie, on any mesh and under pmap."""

import logging
from collections.abc import Callable

import numpy as np
from paxml import partitioning, tasks_lib
from paxml.train_states import TrainState

from paxml_exps.data import hellaswag_file, hellaswag_rows, input_tokenizer
from paxml_exps.data.hellaswag_rows import Rows
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training.evaluation import batches, likelihood, own_layers
from paxml_exps.training.evaluation.hooks import Evaluation
from paxml_exps.training.tracking.recorder import DivergedError
from paxml_exps.training.tracking.trackers import HellaSwag

_log = logging.getLogger(__name__)

_NAME = "HellaSwag"


def prepare_rows(
    experiment: Experiment,
    file: str | None,
    *,
    digest: str | None = None,
    most_items: int | None = None,
) -> Rows:
    """Raises InputError for anything that would stop the scoring. Every host calls it."""
    name, model_p = type(experiment).__name__, experiment.task().model
    likelihood.require_scorable(experiment, _NAME)
    encode = input_tokenizer.encode_function(experiment, model_p.lm_tpl.vocab_size, digest)
    if encode is None:
        raise InputError(
            f"HellaSwag needs a tokenizer, and the input of {name} has none. Use an experiment on "
            "text, or name the file in TOKENIZER."
        )
    items = hellaswag_file.read_items(file)[:most_items]
    length = batches.context_length(experiment)
    rows = hellaswag_rows.lay_out(
        items, encode, max_length=length, may_pack=own_layers.may_pack(model_p)
    )
    batches.require_same_on_hosts([rows.labels, rows.answers], "another HellaSwag file")
    if rows.shortened:
        _log.warning(
            "%s of %s HellaSwag items are longer than MAX_SEQ_LEN (%d). Their whole endings are "
            "scored, but with only the text that fits before each token.",
            *(f"{rows.shortened:,}", f"{len(items):,}", length),
        )
    return rows


class Scorer(likelihood.TokenScorer):
    def __init__(
        self, experiment: Experiment, rows: Rows, partitioner: partitioning.Partitioner
    ) -> None:
        super().__init__(experiment, partitioner, _NAME)
        self._rows = rows

    def losses(self, state: TrainState) -> tuple[np.ndarray, np.ndarray]:
        """Returns the summed and the mean loss of each ending."""
        return self._rows.losses(self.token_scores(state, self._rows)[0])

    def score(self, state: TrainState, step: int) -> HellaSwag:
        rows, (sums, means) = self._rows, self.losses(state)
        if not np.isfinite(sums).all():  # argmin would choose the NaN
            raise DivergedError(f"The HellaSwag losses at step {step} are not finite.")
        acc, acc_norm = (float(np.mean(x.argmin(1) == rows.answers)) for x in (sums, means))
        return HellaSwag(step, len(sums), acc, acc_norm, rows.shortened)


class HellaSwagEvaluation(Evaluation):
    def __init__(self, every: int, experiment: Experiment, rows: Rows) -> None:
        super().__init__(every)
        self._experiment, self._rows = experiment, rows

    def setup(
        self,
        task: tasks_lib.SingleTask,
        partitioner: partitioning.Partitioner,
        progress: Callable[[], None],
    ) -> None:
        self._scorer = Scorer(self._experiment, self._rows, partitioner)
        self._scorer.progress = progress

    def run(self, state: TrainState, step: int) -> HellaSwag:
        return self._scorer.score(state, step)
