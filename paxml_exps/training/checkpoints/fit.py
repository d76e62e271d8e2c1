"""Whether a checkpoint fits an experiment's weights."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy.typing as npt
from etils import epath
from jax import numpy as jnp
from paxml import trainer_lib
from praxis import base_hyperparams, base_layer

from paxml_exps import storage
from paxml_exps.data.seqio_tasks import vocabulary_digest
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats.checkpoint_files import saved_weights, step_of
from paxml_exps.formats.record import Input
from paxml_exps.provenance import makeup
from paxml_exps.training.conditions import weights as conditions
from paxml_exps.training.origins import code, pax_dump

_SHOWN = 3


def _described(shape: Sequence[int], dtype: npt.DTypeLike) -> str:
    return f"{jnp.dtype(dtype).name}{list(shape)}"


def _saved(tree: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    if isinstance(tree, Mapping) and "unpadded_shape" in tree:
        yield ".".join(path), _described(tree["unpadded_shape"], tree["dtype"])
    elif isinstance(tree, Mapping | list):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _saved(branch, (*path, str(key)))


def _needed(experiment: Experiment) -> Iterator[tuple[str, str]]:
    task = base_hyperparams.instantiate(experiment.task())
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
    with base_layer.JaxContext.new_context():
        weights = task.model.abstract_init_with_metadata(specs)
    for path, weight in jax.tree_util.tree_flatten_with_path(weights)[0]:
        name = ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path)
        yield name, _described((*(weight.repeat_prefix or ()), *weight.shape), weight.dtype)


def misfits(experiment: Experiment, checkpoint: epath.Path) -> list[str]:
    """Describes the first few weights that differ. It traces the model, which takes seconds."""
    try:
        saved = dict(_saved(saved_weights(checkpoint)))
    except storage.StorageError:
        raise
    except (ValueError, AttributeError):
        raise InputError(f"The metadata of {checkpoint} is damaged. Use another one.") from None
    if not saved:
        return []
    needed = dict(_needed(experiment))
    lines = [
        f"{name}: {saved.get(name, 'absent')} there, {needed.get(name, 'absent')} here"
        for name in sorted({*saved, *needed})
        if saved.get(name) != needed.get(name)
    ]
    return lines[:_SHOWN] + [f"and {len(lines) - _SHOWN} more weights"] * (len(lines) > _SHOWN)


def require_fit(experiment: Experiment, checkpoint: epath.Path) -> None:
    """Refuses weights of other shapes, and those that were trained as another model."""
    conditions.require_fit(
        type(experiment).__name__, checkpoint, lambda it: misfits(experiment, it)
    )
    spec, before = experiment.spec(), makeup.of_weights(step_of(checkpoint.name), checkpoint)
    now = makeup.of_spec(spec, code=code.of(experiment, spec, only_task=True))
    if before and before.input.vocabulary:
        now = now.replaced(
            input=Input(vocabulary=vocabulary_digest(experiment.train_datasets()[0]))
        )
    found = conditions.of_the_model(before, now) or pax_dump.differences(
        experiment, checkpoint, before
    )
    conditions.require_same_model(spec, checkpoint, found)
