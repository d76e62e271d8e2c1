"""Running a function of the weights over rows that every host holds, on any mesh and under pmap."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
import numpy.typing as npt
from jax import numpy as jnp
from paxml import partitioning, tasks_lib, trainer_lib
from paxml.train_states import TrainState
from praxis import base_hyperparams, base_layer, layers, py_utils, pytypes, trees

from paxml_exps import pax_adapter
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training import hosts

_NO_ROW = -1
# From the task, the weights, a batch and Flax's random keys, to arrays with a row for each row.
Compute = Callable[
    [tasks_lib.SingleTask, pytypes.NestedJTensor, py_utils.NestedMap, dict[str, jax.Array]],
    tuple[jax.Array, ...],
]


def is_causal(experiment: Experiment) -> bool:
    model_p = experiment.task().model
    is_lm = issubclass(model_p.cls, layers.LanguageModel)
    return is_lm and model_p.model_type == layers.LanguageModelType.CAUSAL


def require_causal(experiment: Experiment, purpose: str) -> None:
    if not is_causal(experiment):
        name = type(experiment).__name__
        raise InputError(f"{purpose} needs a causal language model, and {name} is none.")


def require_same_on_hosts(value: object, what: str) -> None:
    text = json.dumps(value, default=lambda array: zlib.crc32(array.tobytes()))
    mine = zlib.crc32(text.encode())
    if others := hosts.those_where(hosts.from_first(lambda: mine) != mine):
        raise InputError(f"Host {others[0]} has {what} than host 0. Give all hosts the same.")


def context_length(experiment: Experiment) -> int:
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    return provider.get_input_specs().ids.shape[1]


def validation_batch(experiment: Experiment) -> int:
    """Returns a global batch size that the devices are known to hold, and a pipeline to divide."""
    input_p = (experiment.eval_datasets() or experiment.train_datasets())[0]
    return input_p.cls.get_batch_size(input_p) * (input_p.num_infeed_hosts or hosts.count())


def device_count(partitioner: partitioning.Partitioner) -> int:
    return jax.device_count() if (mesh := partitioner.global_mesh) is None else mesh.size


class BatchedStep:
    """Each host hands its devices their part of a batch, and gets all the results back."""

    def __init__(self, partitioner: partitioning.Partitioner, compute: Compute, size: int) -> None:
        self._partitioner, self._compute, self._size = partitioner, compute, size
        self._key = partitioner.preprocess_prng_key(jax.random.PRNGKey(0))
        self._partitioned: (
            tuple[partitioning.PartitionedStepFn, pytypes.NestedPartitionSpec] | None
        ) = None

    def _step(
        self,
        task: tasks_lib.SingleTask,
        state: TrainState,
        key: jax.Array,
        batch: py_utils.NestedMap,
        dtype: npt.DTypeLike,
        weights_p: base_layer.NestedWeightHParams,
        _: object,
    ) -> tuple[None, tuple[jax.Array, ...]]:
        variables = state.mdl_vars
        if dtype == jnp.bfloat16:
            variables, batch = pax_adapter.in_bfloat16(variables, weights_p, batch)
        keys = dict.fromkeys((base_layer.PARAMS, base_layer.RANDOM), key)
        context = base_layer.JaxContext.HParams(do_eval=True, summary_verbosity=0)
        with base_layer.JaxContext.new_context(hparams=context):
            result = batch.row_numbers, *self._compute(task, variables, batch, keys)
        if task.model.ici_mesh_shape is None:
            result = jax.lax.all_gather(result, base_layer.PMAP_PARALLEL_AXIS_NAME, tiled=True)
        return None, result

    def _on_devices(
        self, batch: py_utils.NestedMap, specs: pytypes.NestedPartitionSpec
    ) -> py_utils.NestedMap:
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
            specs,
        )

    def over(self, state: TrainState, rows: Mapping[str, np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Yields, for each batch, the numbers of its rows and then their results.

        A batch is filled up with copies of the last row, whose results are left out.
        """
        total = len(next(iter(rows.values())))
        static = trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=self._size)
        for first in range(0, total, self._size):
            numbers = np.arange(first, min(first + self._size, total), dtype=np.int32)
            spare = self._size + -self._size % device_count(self._partitioner) - len(numbers)
            numbers = np.pad(numbers, (0, spare), constant_values=_NO_ROW)
            batch = py_utils.NestedMap({name: array[numbers] for name, array in rows.items()})
            batch.row_numbers = numbers
            step, specs = self._partitioned = self._partitioned or self._partitioner.partition(
                self._step, trees.get_shape_dtype(batch), is_eval=True
            )
            _, result = step(state, self._key, self._on_devices(batch, specs), static)
            found = [*map(np.asarray, py_utils.maybe_unreplicate_for_fully_replicated(result))]
            yield [array[found[0] != _NO_ROW] for array in found]
