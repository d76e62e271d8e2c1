"""Scoring one checkpoint on the validation sets or HellaSwag, without writing to its job folder."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from jax import numpy as jnp
from paxml import checkpoint_types, partitioning, programs, trainer_lib
from praxis import base_hyperparams

from paxml_exps.errors import InputError
from paxml_exps.training.checkpoints import fit, restoring
from paxml_exps.training.claiming import input_facts
from paxml_exps.training.evaluation import hellaswag
from paxml_exps.training.evaluation.validation import ValidationProgram
from paxml_exps.training.preflight import preflight
from paxml_exps.training.tracking.trackers import HellaSwag, Validation


def _partitioner(experiment: Any, task: Any) -> Any:
    return partitioning.create_experiment_or_default_partitioner(
        experiment_config=experiment,
        jax_task=task,
        running_mode=trainer_lib.RunningMode.EVAL,
        checkpoint_type=checkpoint_types.retrieve_checkpoint_type(False, task),
        input_p=experiment.train_datasets()[0],
        enable_auto_sharding=False,
    )


@dataclasses.dataclass(frozen=True)
class Restored:
    task: Any
    partitioner: Any
    state: Any  # the weights to evaluate: the averaged ones, where the run keeps such
    scratch: epath.Path  # in place of the job folder


@contextlib.contextmanager
def restored(
    experiment: Any, step: int, checkpoint: epath.Path, partitioner_for: Any = _partitioner
) -> Iterator[Restored]:
    """Within the mesh of `partitioner_for(experiment, task)`."""
    fit.require_fit(experiment, checkpoint)
    task_p = experiment.task()
    task_p.model.fprop_dtype = jnp.dtype(task_p.model.fprop_dtype)
    task = base_hyperparams.instantiate(task_p)
    partitioner, use_ema = partitioner_for(experiment, task), task.train.eval_use_ema_states
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    with partitioner.global_mesh or contextlib.nullcontext(), tempfile.TemporaryDirectory() as out:
        key = jax.random.PRNGKey(task.train.random_seed)
        specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
        partitioner.setup(task, key, train_inputs_shape_dtype=specs, job_log_dir=epath.Path(out))
        state = restoring.load(step, checkpoint, partitioner, weights_only=not use_ema)
        state = programs.get_eval_train_state(task, state, use_ema)
        yield Restored(task, partitioner, state, epath.Path(out))


def evaluate(
    experiment: Any, step: int, checkpoint: epath.Path, tokenizer: str | None
) -> list[Validation]:
    """`tokenizer` is the digest of the one that the run was trained with, if that is known."""
    experiment.follow(checkpoint.parent.parent)
    preflight(experiment)
    if tokenizer and input_facts(experiment)["tokenizer"] not in (tokenizer, None):
        raise InputError(
            "The run was trained with another tokenizer than this data has. Pass its own as "
            "--tokenizer, or prepare the token store with it."
        )
    chosen = [p for p in experiment.eval_programs() if isinstance(p, ValidationProgram)]
    if not chosen:
        raise InputError(f"{type(experiment).__name__} has no validation set in datasets().")
    scores = list[Validation]()
    with restored(experiment, step, checkpoint) as run:
        key = run.partitioner.preprocess_prng_key(jax.random.PRNGKey(run.task.train.random_seed))
        for program in chosen:
            program.report = scores.append
            program.setup(run.task, run.partitioner, run.scratch, key)
            program.run(run.state, step)
            program.shutdown()
    return scores


def evaluate_hellaswag(
    experiment: Any,
    step: int,
    checkpoint: epath.Path,
    tokenizer: str | None,
    *,
    file: str | None,
    most_items: int | None = None,
) -> HellaSwag:
    """Needs the run's tokenizer, but none of its data."""
    preflight(experiment, reads_data=False)
    rows = hellaswag.prepare_rows(experiment, file, digest=tokenizer, most_items=most_items)
    with restored(experiment, step, checkpoint) as run:
        return hellaswag.Scorer(experiment, rows, run.partitioner).score(run.state, step)
