"""The functions of Pax that we replace, where it has no hook.

Before it asks for an executor, Pax builds a checkpointer that deletes every checkpoint in a bucket
that lacks a commit file, and writes to the bucket through TensorFlow. Its other modes, and its
loading rules, read checkpoints without verifying them. Its dumps and its log show every value of a
config, even a secret. It has no way to give the compiler options.

Importing this module changes nothing. `install` makes the replacements.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorflow as tf
from absl import flags
from etils import epath
from jax.experimental import pjit
from paxml import (
    checkpoint_types,
    checkpoints,
    experiment_utils,
    partitioning,
    summary_utils,
    train,
    trainer_lib,
)
from paxml.train_states import TrainState
from praxis import base_hyperparams, pax_fiddle

from paxml_exps import pax_adapter, secrecy, storage
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import checkpoint_files as files
from paxml_exps.modeling import offload
from paxml_exps.training import hosts
from paxml_exps.training.checkpoints import fit, restoring
from paxml_exps.training.steps import failures

reached_preemption = ocp.utils.reached_preemption
stock_restore = checkpoints.restore_checkpoint
_stock_partitioner = partitioning.create_experiment_or_default_partitioner
_local_folders: dict[str, Path] = {}


def given_flag(name: str, otherwise: object) -> object:
    """Returns the value of one of Pax's flags, if the command line has it."""
    return (
        flags.FLAGS[name].value if name in flags.FLAGS and flags.FLAGS[name].present else otherwise
    )


class UnbuiltCheckpointer:
    """Holds the settings of Pax's checkpointer.

    It builds the real one only if an executor other than ours uses it.
    """

    def __init__(
        self,
        task_p: pax_fiddle.Config,
        job_log_dir: epath.Path,
        checkpoint_type: checkpoint_types.CheckpointType,
        trash: str | None,
        **options: Any,
    ) -> None:
        build = pax_adapter.create_checkpointer
        self._build = functools.partial(
            build, task_p, job_log_dir, checkpoint_type, trash, **options
        )
        self.train_p, self.checkpoint_type, self.trash = task_p.train, checkpoint_type, trash
        self.is_pmap: bool = task_p.model.ici_mesh_shape is None
        self.saves: bool = options.get("enable_checkpoint_saving", True)
        self.seconds_for_hosts: int | None = options.get("async_timeout_secs")
        every = pax_adapter.parse_duration(self.train_p.save_keep_interval_duration)
        self.keep_every: float | None = every.total_seconds() if every else None
        if self.train_p.enable_input_checkpointing:
            options["train_input_p"].input_checkpointing_enabled = True
        if checkpoint_type is checkpoint_types.CheckpointType.PERSISTENCE:
            with failures.without_traceback():
                raise InputError(
                    "Pax's release has no persistence checkpoints. Leave out "
                    "--maybe_use_persistence_checkpointing."
                )

    @functools.cached_property
    def _built(self) -> checkpoints.TrainingCheckpointer:
        return self._build()

    def __getattr__(self, name: str) -> object:
        return getattr(self._built, name)

    def external_state(
        self, metadata: trainer_lib.TrainStateMetadata, partitioner: partitioning.Partitioner
    ) -> TrainState | None:
        """Reads the state that the task's `external_checkpoint_path` names, if it names one."""
        if (path := self.train_p.external_checkpoint_path) is None:
            return None
        return pax_adapter.restore_external(
            path,
            self.train_p.external_checkpoint_handler,
            metadata,
            partitioner,
            transformations=self.train_p.restore_transformations,
        )


@contextlib.contextmanager
def writing_locally(job_dir: object, folder: Path) -> Iterator[None]:
    """Within this, the dumps of the configs for that job folder go to `folder`."""
    _local_folders[str(job_dir)] = folder
    try:
        yield
    finally:
        _local_folders.pop(str(job_dir), None)


def _locally(write: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(write)
    def diverted(what: object, job_log_dir: epath.Path, *more: object, **named: object) -> None:
        write(what, epath.Path(_local_folders.get(str(job_log_dir), job_log_dir)), *more, **named)

    return diverted


def _without_secrets(
    dump: Callable[..., str | tuple[str, ...]],
) -> Callable[..., str | tuple[str, ...]]:
    @functools.wraps(dump)
    def scrubbed(*arguments: object, **named: object) -> str | tuple[str, ...]:
        text = dump(*arguments, **named)
        if isinstance(text, tuple):  # with the types
            return secrecy.scrubbed_dump(text[0]), *text[1:]
        return secrecy.scrubbed_dump(text)

    return scrubbed


def _restore(
    state_global_shapes: TrainState,
    checkpoint_dir: epath.Path,
    global_mesh: jax.sharding.Mesh | None = None,
    checkpoint_type: checkpoint_types.CheckpointType = checkpoint_types.CheckpointType.FLAX,
    state_specs: TrainState | None = None,
    step: int | None = None,
    **options: object,
) -> TrainState:
    wanted, mesh = state_global_shapes, global_mesh if state_specs is not None else None
    if options.get("restore_transformations") is not None:
        given = wanted, checkpoint_dir, global_mesh, checkpoint_type, state_specs, step
        return stock_restore(*given, **options)
    with failures.without_traceback():
        _, checkpoint = files.find_checkpoint(str(checkpoint_dir), step)
        try:
            return restoring.read_state(
                restoring.StoredCheckpoint(checkpoint), wanted, mesh, state_specs
            )
        except restoring.UnreadableError as problem:
            raise InputError(f"Cannot read {checkpoint}: {problem}. Use another one.") from None


def require_readable(experiment: Experiment, folder: storage.Address) -> None:
    """Refuses a checkpoint that Pax's reading modes would misread or overlook.

    A folder without one passes, since those modes wait for it.
    """
    place = storage.at(folder)
    if not (
        found := files.checkpoints_in(place / files.CHECKPOINTS) or files.checkpoints_in(place)
    ):
        return
    fit.require_fit(experiment, newest := found[max(found)])
    if place.is_remote and not (storage.at(newest) / files.COMMIT_FILE).stat():
        raise InputError(
            f"Pax would overlook {newest}, which has no {files.COMMIT_FILE}. Add an empty file of "
            "that name, or score it with `paxml-exps eval`."
        )


def verify_every_restore() -> None:
    """Makes Pax restore through our reader, which verifies what it reads.

    Pax's own also cannot take the weights alone out of an OCDBT checkpoint.
    """
    checkpoints.restore_checkpoint = _restore


@contextlib.contextmanager
def _summary_writer(
    summary_dir: epath.Path, enable_summary_writer: bool = True
) -> Iterator[tf.summary.SummaryWriter]:
    """The garbage collector may close a failed run's writer while a later run traces its input.

    Pax's would then become a part of that input's graph, and break it.
    """
    writes = enable_summary_writer and hosts.is_first()
    make = tf.summary.create_file_writer
    writer = make(str(summary_dir)) if writes else tf.summary.create_noop_writer()
    try:
        yield writer
    finally:
        with tf.init_scope():
            writer.close()


@contextlib.contextmanager
def _jitting_with(options: Mapping[str, str]) -> Iterator[None]:
    """Only Pax's own two modules see the change, since JAX refuses options on a nested jit."""
    with_options = functools.partial(pjit.pjit, compiler_options=dict(options))
    before = partitioning.pjit, trainer_lib.pjit
    changed = types.SimpleNamespace(**vars(pjit) | {"pjit": with_options})
    partitioning.pjit = trainer_lib.pjit = changed
    try:
        yield
    finally:
        partitioning.pjit, trainer_lib.pjit = before


def give_compiler_options(
    partitioner: partitioning.Partitioner, experiment: object
) -> partitioning.Partitioner:
    """Makes the partitioner compile steps and initial weights with the experiment's options."""
    options: Mapping[str, str] = getattr(experiment, "tpu_compiler_options", dict)()
    if options:
        for name in ("partition", "initialize_prng_key_and_train_state"):
            setattr(partitioner, name, _jitting_with(options)(getattr(partitioner, name)))
    return partitioner


def _partitioner(*, experiment_config: object, **more: object) -> partitioning.Partitioner:
    """This also reaches a class that has a `partitioner()` of its own."""
    made = _stock_partitioner(experiment_config=experiment_config, **more)
    return give_compiler_options(made, experiment_config)


@functools.cache
def install() -> None:
    """Makes the replacements, once in a process. Making one of our experiments calls this."""
    dump, summary = base_hyperparams.nested_struct_to_text, experiment_utils.get_cls_vars_summary
    base_hyperparams.nested_struct_to_text = _without_secrets(dump)
    experiment_utils.get_cls_vars_summary = _without_secrets(summary)
    # The rest change nothing for an experiment that is not ours.
    offload.install()
    pax_adapter.speed_up_configs()
    pax_adapter.replace_checkpointer(UnbuiltCheckpointer)
    partitioning.create_experiment_or_default_partitioner = _partitioner
    train.write_hparams_file = _locally(train.write_hparams_file)
    train.write_experiment_class_vars_file = _locally(train.write_experiment_class_vars_file)
    summary_utils.get_summary_writer = _summary_writer
