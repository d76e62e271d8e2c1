"""The flags and modes of `paxml.main` that Pax would accept, and then pass over."""

import logging
from collections.abc import Iterator
from typing import Any

from absl import flags
from jax.experimental import pjit
from paxml import tuning_lib
from praxis import pax_fiddle

from paxml_exps.catalog import checks
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.data import seqio_tasks
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.training.configs import config_parts
from paxml_exps.training.subclasses import derived

_log = logging.getLogger(__name__)

_DECODING = ("decode", "decode_once")
_MODES_OF = {
    "eval_on_test": ("train",),
    "decode_during_train": ("train",),
    **dict.fromkeys(("checkpoint_todelete_subdir", "async_timeout_secs"), ("train",)),
    "eval_during_decode": _DECODING,
    "decode_output_pickle": ("decode_once",),
    "restore_checkpoint_dir": _DECODING,
    "restore_checkpoint_step": ("decode_once",),
    "enable_summary_writer": ("train", "eval", *_DECODING),
    **{
        f"tf_data_service_{name}": ("tf_data_service_dispatcher", "tf_data_service_worker")
        for name in (
            *("port", "dispatcher_address", "worker_address", "worker_addresses", "work_dir"),
            *("data_transfer_protocol", "data_transfer_address", "fault_tolerant_mode"),
        )
    },
}
_ALWAYS = {
    "jax_fully_async_checkpoint": "checkpoints are always written in the background",
    "exit_after_ondemand_checkpoint": "a preemption notice always ends the run",
}
_OF_FDL_CONFIG = ("fdl_set", "fdl_tags_set", "fiddler")
_OF_HOSTS = ("server_addr", "num_hosts", "host_idx")
_OF_TUNING = (
    *("study", "controller_mode", "tuner_group", "metrics_from", "num_trials", "pythia_port"),
)


def value(name: str) -> Any:
    return flags.FLAGS[name].value if name in flags.FLAGS else None


def is_decoding() -> bool:
    return value("mode") in _DECODING


def _given(*names: str) -> list[str]:
    return [name for name in names if name in flags.FLAGS and flags.FLAGS[name].present]


def _idle(name: str, why: str) -> Finding:
    return warning(None, f"--{name} has no effect: {why}.")


def adopt_overrides(experiment: Experiment) -> None:
    """`--fdl.NAME=VALUE` sets an attribute on the instance, where no check would see it."""
    names = [assignment.partition("=")[0].strip() for assignment in value("fdl_set") or ()]
    if given := {name: vars(experiment).pop(name) for name in names if name in vars(experiment)}:
        experiment.__class__ = derived(type(experiment), (type(experiment),), given, given)


def _choice_of_experiment(experiment: Experiment) -> Iterator[Finding]:
    sources = _given("exp", "fdl_config", "fdl_config_file", "fdl")
    if len(sources) > 1:
        yield error(None, f"Pax takes --{sources[0]}, and ignores --{sources[1]}. Give only one.")
    elif sources in (["exp"], ["fdl"]) and (ignored := _given(*_OF_FDL_CONFIG, "fdl_help")):
        said = "--fdl.NAME=VALUE" if ignored[0] == "fdl_set" else f"--{ignored[0]}"
        yield error(
            None,
            f"With --{sources[0]}, Pax ignores {said}. In place of --{sources[0]}, pass "
            f"--fdl_config={experiment.spec().path}.",
        )


def _others_than_the_mode(mode: str) -> Iterator[Finding]:
    for name in _given(*_MODES_OF):
        if mode not in _MODES_OF[name]:
            found = _idle(name, f"it is for --mode={' or '.join(_MODES_OF[name])}")
            # Another checkpoint would be scored than the one that was asked for.
            yield error(None, found.message) if name.startswith("restore_") else found


def _weights_for(mode: str) -> Iterator[Finding]:
    folder = value("restore_checkpoint_dir") or value("job_log_dir")
    for step in value("restore_checkpoint_step") or [None]:
        try:
            find_checkpoint(str(folder), step)
        except InputError as problem:
            if mode == "decode_once":
                yield error(None, str(problem))
            else:
                yield warning(None, f"{folder} has no checkpoint yet. --mode={mode} waits for one.")


def _beyond_praxis(task_p: pax_fiddle.Config) -> Iterator[Finding]:
    """Finds what Praxis cannot decode in the model as it trains.

    A user's own `decode_datasets()` decodes with that model.
    """
    if config_parts.stack_of(task_p)[0] is not None:
        yield error(None, "Praxis cannot decode with a pipeline. Use `paxml-exps generate`.")
    positions = getattr(getattr(task_p.model, "lm_tpl", None), "position_emb_tpl", None)
    if getattr(positions, "lookup_style", None) == "matmul":
        yield error(
            None,
            "Praxis loses the learned positions when it decodes with a matmul lookup. Use "
            "EMBEDDING_LOOKUP_STYLE='index', which has the same weights.",
        )


def _work_of(mode: str, experiment: Experiment) -> Iterator[Finding]:
    name, task_p = type(experiment).__name__, experiment.task()
    decodes, scores = bool(experiment.decode_datasets()), bool(experiment.eval_datasets())
    nothing = f"{name} has nothing to decode, since its decode_datasets() is empty"
    is_wanted = mode in _DECODING or (mode == "train" and value("decode_during_train"))
    if decodes and is_wanted and not experiment.writes_samples():
        yield from _beyond_praxis(task_p)
    if mode == "train":
        validates = scores and task_p.train.eval_interval_steps
        if _given("eval_on_test") and value("eval_on_test") and not validates:
            yield _idle("eval_on_test", "it needs a validation set, and EVAL_INTERVAL_STEPS")
        if _given("eval_on_test") and not value("eval_on_test") and validates:
            yield _idle("noeval_on_test", "EVAL_INTERVAL_STEPS=0 turns validation off")
        if value("decode_during_train") and not (decodes and task_p.train.decode_interval_steps):
            why = "task() sets no train.decode_interval_steps" if decodes else nothing
            yield _idle("decode_during_train", why)
        return
    if mode == "eval" and not scores:
        yield error(None, f"--mode=eval: {name} has no validation set in datasets(). Add one.")
    elif mode in _DECODING and not decodes and value("eval_during_decode") and scores:
        yield warning(None, f"--mode={mode} only validates: {nothing}.")
    elif mode != "eval" and not decodes:
        yield error(None, f"--mode={mode}: {nothing}. Define that, or use --mode=eval.")
    elif mode == "infer" and (task_p.model.ici_mesh_shape or task_p.infer_writer is None):
        yield error(None, "--mode=infer needs a pmap model whose task() sets infer_writer.")


def _without_their_use(experiment: Experiment) -> Iterator[Finding]:
    if (given := _given(*_OF_HOSTS)) and not (
        value("multiprocess_gpu") or value("jax_fully_async_checkpoint")
    ):
        yield error(
            None, f"Without --multiprocess_gpu, Pax ignores --{given[0]} and each host runs alone."
        )
    for name, why in _ALWAYS.items():
        if _given(name) and not value(name):
            yield _idle(f"no{name}", why)
    given = _given(*_OF_TUNING)
    if given and tuning_lib.get_search_space(experiment).dna_spec.is_constant:
        yield from (_idle(name, "the experiment has no search space") for name in given)
    if value("enable_auto_sharding") and not hasattr(pjit, "AUTO"):
        yield error(None, "This JAX has no automatic sharding. Leave out --enable_auto_sharding.")
    elif value("enable_auto_sharding") and experiment.task().model.ici_mesh_shape is None:
        yield _idle("enable_auto_sharding", "the experiment has no mesh")
    if _given("pmap_use_tensorstore") and experiment.task().model.ici_mesh_shape is not None:
        yield _idle("pmap_use_tensorstore", "the experiment has a mesh, and does not use pmap")
    given = _given("tfds_data_dir", "tf_data_service_address")
    if given and not any(map(_is_users_own, experiment.datasets())):
        yield from (_idle(name, "it is for an input or a SeqIO task of your own") for name in given)
    own, folder = experiment.JOB_DIR, value("job_log_dir")
    if own and _given("job_log_dir") and not str(folder).endswith(own.rstrip("/")):
        yield warning(None, f"JOB_DIR ({own}) has no effect: --job_log_dir is {folder}.")


def _is_users_own(input_p: pax_fiddle.Config) -> bool:
    return seqio_tasks.has_own_task(input_p) or not input_p.cls.__module__.startswith("paxml_exps.")


def require_effect(experiment: Experiment) -> None:
    """Refuses a flag without which the result would mislead, and warns of the others."""
    if not _given("job_log_dir"):  # which `paxml.main` demands
        return
    mode = value("mode")
    findings = [*_choice_of_experiment(experiment), *_others_than_the_mode(mode)]
    findings += [*_work_of(mode, experiment), *_without_their_use(experiment)]
    if mode in ("eval", *_DECODING) and not checks.errors_in(findings):
        findings += _weights_for(mode)
    checks.require_no_errors(findings)
    for finding in findings:
        _log.warning("%s", finding.message)


def applies(finding: Finding) -> bool:
    """A decoding mode reads the settings of samples even without their interval."""
    row = ATTRIBUTES.get(finding.attribute or "")
    return not (is_decoding() and row and row.needs == ("SAMPLE_INTERVAL_STEPS",))
