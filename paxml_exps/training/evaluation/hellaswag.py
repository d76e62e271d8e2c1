"""Scoring HellaSwag with the weights where they lie, on any mesh and under pmap."""

import logging
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from paxml import trainer_lib
from praxis import base_hyperparams, base_layer, layers, py_utils, trees

from paxml_exps import pax_adapter
from paxml_exps.data import hellaswag_file, hellaswag_rows, input_tokenizer
from paxml_exps.data.hellaswag_rows import UNSCORED, Rows
from paxml_exps.errors import InputError
from paxml_exps.training import hosts
from paxml_exps.training.evaluation.hooks import Evaluation
from paxml_exps.training.tracking.recorder import DivergedError
from paxml_exps.training.tracking.trackers import HellaSwag

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60
_NO_ROW = -1


def _require_scorable(name: str, model_p: Any) -> None:
    is_lm = issubclass(model_p.cls, layers.LanguageModel)
    if not is_lm or model_p.model_type != layers.LanguageModelType.CAUSAL:
        raise InputError(f"HellaSwag needs a causal language model, and {name} is none.")
    softmax = model_p.lm_tpl.softmax_tpl
    if getattr(softmax, "label_smoothing_prob", 0) and softmax.label_smoothing_apply_for_eval:
        raise InputError(
            "Label smoothing would change HellaSwag's losses. Set the softmax's "
            "label_smoothing_apply_for_eval to False."
        )


def prepare_rows(
    experiment: Any, file: str | None, *, digest: str | None = None, most_items: int | None = None
) -> Rows:
    """Raises InputError for anything that would stop the scoring. Every host calls it."""
    name, model_p = type(experiment).__name__, experiment.task().model
    _require_scorable(name, model_p)
    encode = input_tokenizer.encode_function(experiment, model_p.lm_tpl.vocab_size, digest)
    if encode is None:
        raise InputError(
            f"HellaSwag needs a tokenizer, and the input of {name} has none. Use an experiment on "
            "text, or name the file in TOKENIZER."
        )
    items = hellaswag_file.read_items(file)[:most_items]
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    length = provider.get_input_specs().ids.shape[1]
    rows = hellaswag_rows.lay_out(
        items, encode, max_length=length, may_pack=model_p.lm_tpl.packed_input
    )
    mine = zlib.crc32(rows.labels.tobytes() + rows.answers.tobytes())
    if others := hosts.those_where(hosts.from_first(lambda: mine) != mine):
        raise InputError(f"Host {others[0]} has another HellaSwag file than host 0. Copy it again.")
    if rows.shortened:
        _log.warning(
            "%s of %s HellaSwag items are longer than MAX_SEQ_LEN (%d). Their whole endings are "
            "scored, but with only the text that fits before each token.",
            *(f"{rows.shortened:,}", f"{len(items):,}", length),
        )
    return rows


def _token_losses(
    task: Any, state: Any, key: Any, batch: Any, dtype: Any, weights_p: Any, _: Any
) -> tuple[None, Any]:
    """A step function for Pax's partitioner. Its own eval step sums the losses of a row."""
    model, variables, numbers = task.model, state.mdl_vars, batch.row_numbers
    if dtype == jnp.bfloat16:
        variables, batch = pax_adapter.in_bfloat16(variables, weights_p, batch)
    context = base_layer.JaxContext.HParams(do_eval=True, summary_verbosity=0)
    with base_layer.JaxContext.new_context(hparams=context):
        predictions, _ = model.apply(
            variables,
            batch,
            method=model.compute_predictions,
            mutable=task.evaluate.apply_mutable_list,
            rngs=dict.fromkeys((base_layer.PARAMS, base_layer.RANDOM), key),
        )
    result = numbers, predictions.per_example_xent.astype(jnp.float32)
    if model.ici_mesh_shape is None:
        result = jax.lax.all_gather(result, base_layer.PMAP_PARALLEL_AXIS_NAME, tiled=True)
    return None, result


def _validation_batch(experiment: Any) -> int:
    """What the devices are known to hold, and a pipeline to divide."""
    input_p = (experiment.eval_datasets() or experiment.train_datasets())[0]
    return input_p.cls.get_batch_size(input_p) * (input_p.num_infeed_hosts or hosts.count())


class Scorer:
    """Every host holds all rows, hands its devices their part, and gets all losses back."""

    def __init__(self, experiment: Any, rows: Rows, partitioner: Any) -> None:
        self._rows, self._partitioner = rows, partitioner
        self._size = _validation_batch(experiment)
        self._padded_size = self._size + -self._size % jax.device_count()
        self._key = partitioner.preprocess_prng_key(jax.random.PRNGKey(0))
        self._step, self._specs = partitioner.partition(
            _token_losses, trees.get_shape_dtype(self._batch(0)), is_eval=True
        )
        self.progress: Callable[[], None] = lambda: None

    def _batch(self, first: int) -> py_utils.NestedMap:
        """Filled up with copies of a row, whose losses are left out."""
        rows, numbers = self._rows, np.full(self._padded_size, _NO_ROW, np.int32)
        count = min(self._size, len(rows) - first)
        numbers[:count] = first + np.arange(count)
        return py_utils.NestedMap(
            ids=rows.ids[numbers],
            labels=rows.labels[numbers],
            segment_ids=rows.segment_ids[numbers],
            segment_pos=rows.segment_pos[numbers],
            paddings=(rows.segment_ids[numbers] == 0).astype(np.float32),
            weights=(rows.choices[numbers] != UNSCORED).astype(np.float32),
            eval_sample_weights=np.ones(self._padded_size, np.float32),
            row_numbers=numbers,
        )

    def _on_devices(self, batch: py_utils.NestedMap) -> py_utils.NestedMap:
        if (mesh := self._partitioner.global_mesh) is None:
            shape = hosts.count(), jax.local_device_count(), -1
            return jax.tree.map(
                lambda x: x.reshape(*shape, *x.shape[1:])[jax.process_index()], batch
            )
        return jax.tree.map(
            lambda x, spec: jax.make_array_from_callback(
                x.shape, jax.sharding.NamedSharding(mesh, spec), x.__getitem__
            ),
            batch,
            self._specs,
        )

    def losses(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        """The summed and the mean loss of each ending. `state` is one for evaluation."""
        rows, said_at = self._rows, time.monotonic()
        losses = np.full(rows.ids.shape, np.nan, np.float32)
        static = trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=self._size)
        for first in range(0, len(rows), self._size):
            _, result = self._step(state, self._key, self._on_devices(self._batch(first)), static)
            numbers, found = map(
                np.asarray, py_utils.maybe_unreplicate_for_fully_replicated(result)
            )
            losses[numbers[numbers != _NO_ROW]] = found[numbers != _NO_ROW]
            self.progress()
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                _log.info("HellaSwag: %d%% done.", 100 * first // len(rows))
        return rows.losses(losses)

    def score(self, state: Any, step: int) -> HellaSwag:
        rows, (sums, means) = self._rows, self.losses(state)
        if not np.isfinite(sums).all():  # argmin would choose the NaN
            raise DivergedError(f"The HellaSwag losses at step {step} are not finite.")
        acc, acc_norm = (float(np.mean(x.argmin(1) == rows.answers)) for x in (sums, means))
        return HellaSwag(step, len(sums), acc, acc_norm, rows.shortened)


class HellaSwagEvaluation(Evaluation):
    def __init__(self, every: int, experiment: Any, rows: Rows) -> None:
        super().__init__(every)
        self._experiment, self._rows = experiment, rows

    def setup(self, task: Any, partitioner: Any, progress: Callable[[], None]) -> None:
        self._scorer = Scorer(self._experiment, self._rows, partitioner)
        self._scorer.progress = progress

    def run(self, state: Any, step: int) -> HellaSwag:
        return self._scorer.score(state, step)
