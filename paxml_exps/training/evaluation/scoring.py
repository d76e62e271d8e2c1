"""Scoring one checkpoint, or generating from it, without writing to its job folder."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from etils import epath
from jax import numpy as jnp
from paxml import checkpoint_types, partitioning, programs, tasks_lib, trainer_lib
from paxml.train_states import TrainState
from praxis import base_hyperparams, pax_fiddle

from paxml_exps.catalog import checks
from paxml_exps.data.protocols import HasOrigin
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import imported, job_folder, kept_tokenizer, metrics_file
from paxml_exps.training import environment, hosts, pax_patches
from paxml_exps.training.checkpoints import fit, restoring
from paxml_exps.training.configs.config_facts import real_mesh
from paxml_exps.training.evaluation import chatting, codec, generation, hellaswag
from paxml_exps.training.evaluation.sampling import Messages, Prompt, Sample, Sampling
from paxml_exps.training.evaluation.validation import ValidationProgram
from paxml_exps.training.origins import data
from paxml_exps.training.preferences.gaps import Pairs
from paxml_exps.training.preferences.reference import ReferenceScores
from paxml_exps.training.starting.preflight import preflight, set_precision
from paxml_exps.training.tracking.trackers import HellaSwag, PairValidation, Validation

_log = logging.getLogger(__name__)

_CHAT_WIDTH = 256  # a conversation is compiled for so many tokens, and again whenever it doubles

_Score = Validation | PairValidation
PartitionerFor = Callable[[Experiment, tasks_lib.SingleTask], partitioning.Partitioner]


def _partitioner(experiment: Experiment, task: tasks_lib.SingleTask) -> partitioning.Partitioner:
    return partitioning.create_experiment_or_default_partitioner(
        experiment_config=experiment,
        jax_task=task,
        running_mode=trainer_lib.RunningMode.EVAL,
        checkpoint_type=checkpoint_types.retrieve_checkpoint_type(False, task),
        input_p=experiment.train_datasets()[0],
        enable_auto_sharding=False,
    )


def on_one_device(experiment: Experiment, task: tasks_lib.SingleTask) -> partitioning.Partitioner:
    """Puts all the declared axes on one device, so that any machine reads a pod's checkpoint."""
    if task.model.ici_mesh_shape is None:
        return partitioning.PmapPartitioner(init_is_eval=False)
    mesh = np.reshape(jax.local_devices()[:1], [1] * len(task.model.ici_mesh_shape))
    partitioner = partitioning.PjitPartitioner(
        init_is_eval=False, reshard_inputs=True, task=task, device_mesh=mesh
    )
    return pax_patches.give_compiler_options(partitioner, experiment)


def uses_ema(task: tasks_lib.SingleTask, checkpoint: epath.Path) -> bool:
    """An import or an average has no optimizer's state, and its weights are those to evaluate."""
    return task.train.eval_use_ema_states and not imported.read(str(checkpoint.parent.parent))


@dataclasses.dataclass(frozen=True)
class Restored:
    task: tasks_lib.SingleTask
    partitioner: partitioning.Partitioner
    state: TrainState  # the weights to evaluate: the averaged ones, where the run keeps such
    scratch: epath.Path  # in place of the job folder


@contextlib.contextmanager
def restored(
    experiment: Experiment,
    step: int,
    checkpoint: epath.Path,
    partitioner_for: PartitionerFor = _partitioner,
    before_reading: Callable[[tasks_lib.SingleTask, partitioning.Partitioner], None] | None = None,
) -> Iterator[Restored]:
    """Reads the weights, and enters the mesh of `partitioner_for(experiment, task)`."""
    fit.require_fit(experiment, checkpoint)
    task_p = experiment.task()
    task_p.model.fprop_dtype = jnp.dtype(task_p.model.fprop_dtype)
    task = base_hyperparams.instantiate(task_p)
    partitioner, use_ema = partitioner_for(experiment, task), uses_ema(task, checkpoint)
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    with partitioner.global_mesh or contextlib.nullcontext(), tempfile.TemporaryDirectory() as out:
        key = jax.random.PRNGKey(task.train.random_seed)
        specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
        partitioner.setup(task, key, train_inputs_shape_dtype=specs, job_log_dir=epath.Path(out))
        if before_reading:
            before_reading(task, partitioner)
        state = restoring.load(step, checkpoint, partitioner, weights_only=not use_ema)
        state = programs.get_eval_train_state(task, state, use_ema)
        yield Restored(task, partitioner, state, epath.Path(out))


def _other_set(input_p: pax_fiddle.Config, job_dir: epath.Path) -> str | None:
    """Returns the set's digest, if the run is known to have been validated on other data."""
    recorded = record.validation if (record := job_folder.read_typed(job_dir)) else {}
    if not (recorded and isinstance(input_p.cls, HasOrigin)):
        return None
    digest = input_p.cls.origin(input_p).data
    known = [recorded[input_p.name]] if input_p.name in recorded else recorded.values()
    return None if digest in known else digest


def _named_apart(score: _Score, digest: str | None, job_dir: epath.Path) -> _Score:
    """A name that the run's metrics use stands for the data that the run was validated on."""
    names = (row.get("dataset") for row in metrics_file.rows_in(job_dir))
    if not (digest and score.dataset in names):
        return score
    name = f"{score.dataset}@{digest[:8]}"
    _log.warning(
        "This is other data than the run's validation set %s, so its score goes by the name %s "
        "and cannot be compared with the run's own.",
        *(score.dataset, name),
    )
    return dataclasses.replace(score, dataset=name)


def evaluate(
    experiment: Experiment, step: int, checkpoint: epath.Path, tokenizer: str | None
) -> list[_Score]:
    """`tokenizer` is the digest of the one that the run was trained with, if that is known."""
    experiment.follow(job_dir := checkpoint.parent.parent)
    preflight(experiment)
    if tokenizer and data.of_training(experiment).tokenizer not in (tokenizer, None):
        kept = kept_tokenizer.find(job_dir)
        raise InputError(
            "The run was trained with another tokenizer than this data has. Pass its own as "
            f"--tokenizer, or prepare the token store with it{f': {kept.file}' if kept else '.'}"
        )
    chosen = [p for p in experiment.eval_programs() if isinstance(p, ValidationProgram)]
    if not chosen:
        raise InputError(f"{type(experiment).__name__} has no validation set in datasets().")
    scores = list[_Score]()

    def cover_pairs(task: tasks_lib.SingleTask, partitioner: partitioning.Partitioner) -> None:
        """The reference's weights, if they are needed, leave the devices before the run's come."""
        for program in (each for each in chosen if Pairs.read_by(each.input_p)):
            program.reference = ReferenceScores.of(checkpoint)
            program.cover_pairs(task, partitioner)

    with restored(experiment, step, checkpoint, before_reading=cover_pairs) as run:
        key = run.partitioner.preprocess_prng_key(jax.random.PRNGKey(run.task.train.random_seed))
        for program in chosen:
            found, digest = list[_Score](), _other_set(program.input_p, job_dir)
            program.report = found.append
            program.setup(run.task, run.partitioner, run.scratch, key)
            program.run(run.state, step)
            program.shutdown()
            scores += (_named_apart(score, digest, job_dir) for score in found)
    return scores


def evaluate_hellaswag(
    experiment: Experiment,
    step: int,
    checkpoint: epath.Path,
    tokenizer: str | None,
    *,
    file: str | None,
    most_items: int | None = None,
) -> HellaSwag:
    """This needs the run's tokenizer, but none of its data."""
    preflight(experiment, reads_data=False)
    rows = hellaswag.prepare_rows(experiment, file, digest=tokenizer, most_items=most_items)
    with restored(experiment, step, checkpoint) as run:
        return hellaswag.Scorer(experiment, rows, run.partitioner).score(run.state, step)


def _for_generating(experiment: Experiment) -> PartitionerFor:
    """Chooses the declared mesh where these devices make it up, and otherwise one device."""
    mesh = real_mesh(experiment.task().model)
    if mesh is None or mesh.devices == jax.device_count() or hosts.several():
        preflight(experiment, reads_data=False)
        return _partitioner
    checks.require_no_errors(checks.check_structure(spec := experiment.spec()))
    environment.allow_credentials_for(*spec.attributes.values())
    set_precision(experiment.ALLOW_TF32)
    if mesh.devices > 1:
        _log.info(
            "The run's mesh has %d devices and this machine has %d, so one holds the whole model.",
            *(mesh.devices, jax.device_count()),
        )
    return on_one_device


def _warn_of_cuts(samples: Sequence[Sample], context: int) -> None:
    if cut := sum(sample.ended_by == "context" for sample in samples):
        _log.warning(
            "%d of %d texts end early, because with their prompt they fill MAX_SEQ_LEN (%d).",
            *(cut, len(samples), context),
        )


def generate(
    experiment: Experiment,
    step: int,
    checkpoint: epath.Path,
    tokenizer: str | None,
    prompts: Sequence[Prompt | Messages],
    sampling: Sampling,
) -> list[Sample]:
    """This needs the run's tokenizer, but none of its data."""
    partitioner_for = _for_generating(experiment)
    record = job_folder.read_typed(checkpoint.parent.parent)
    generator = generation.Generator(experiment, codec.of(experiment, record, tokenizer))
    encoded = generator.encode(prompts)
    with restored(experiment, step, checkpoint, partitioner_for) as run:
        samples = generator.generate(run.partitioner, run.state, encoded, sampling)
    _warn_of_cuts(samples, generator.context)
    return samples


class Answerer:
    """Answers conversations. It keeps the weights and its compiled programs between calls."""

    def __init__(
        self, experiment: Experiment, step: int, checkpoint: epath.Path, tokenizer: str | None
    ) -> None:
        partitioner_for = _for_generating(experiment)
        self.prompter = chatting.Prompter(experiment, checkpoint.parent.parent, tokenizer)
        self.generator = generation.Generator(experiment, self.prompter.codec, _CHAT_WIDTH)
        with restored(experiment, step, checkpoint, partitioner_for) as run:
            self._partitioner, self._state = run.partitioner, run.state

    def answers(self, prompts: list[generation.Encoded], sampling: Sampling) -> list[Sample]:
        prompts = self.generator.fitting(prompts)
        with self._partitioner.global_mesh or contextlib.nullcontext():
            samples = self.generator.generate(self._partitioner, self._state, prompts, sampling)
        _warn_of_cuts(samples, self.generator.context)
        if cut := sum(sample.ended_by == "max_tokens" for sample in samples):
            _log.warning(
                "%d of %d answers are cut short at %d tokens. --max-tokens allows more.",
                *(cut, len(samples), sampling.max_tokens),
            )
        return samples
