"""Everything that can be refused before Pax compiles anything."""

import logging
import math
import os
from typing import Protocol, runtime_checkable

import jax
import seqio
from paxml import seqio_input
from praxis import pax_fiddle

from paxml_exps.catalog import checks, figures, inputs
from paxml_exps.catalog.budgets.outcome import budget_of
from paxml_exps.catalog.checks import devices, mixture, repeats
from paxml_exps.catalog.describe import describe
from paxml_exps.catalog.mesh import Mesh
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.protocols import HasOrigin
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training import environment
from paxml_exps.training.conditions import tokenizer
from paxml_exps.training.configs.built_attributes import in_effect
from paxml_exps.training.configs.config_facts import config_findings, real_mesh, real_vocab_size
from paxml_exps.training.starting import pax_flags
from paxml_exps.training.tracking import hardware_facts

_log = logging.getLogger(__name__)


def _check_mesh(spec: Spec, mesh: Mesh | None) -> None:
    if mesh is None:
        return
    checks.require_no_errors(
        devices.attached(spec, mesh, jax.device_count(), jax.default_backend())
    )
    slices = hardware_facts.slices(jax.devices())
    if jax.default_backend() == "tpu" and slices != math.prod(mesh.dcn):
        raise InputError(
            f"DCN_MESH_SHAPE {list(mesh.dcn)} needs {math.prod(mesh.dcn)} slice(s), but JAX finds "
            f"{slices}. Move that factor between ICI_MESH_SHAPE and DCN_MESH_SHAPE."
        )


def _check_dataset(input_p: pax_fiddle.Config, vocab_size: int | None) -> None:
    if issubclass(input_p.cls, C4Input):
        name = C4Input.register_task(input_p)
    elif isinstance(input_p.cls, HasOrigin):
        input_p.cls.origin(input_p)
        return
    elif issubclass(input_p.cls, seqio_input.SeqIOInput):
        name = input_p.mixture_name
    else:
        return
    try:
        task = input_p.mixture_or_task or seqio.get_mixture_or_task(name)
    except ValueError:
        raise InputError(
            f"SeqIO has no task or mixture {name!r}. Import the module that registers it."
        ) from None
    for feature in task.output_features.values():
        if vocab_size and (pieces := feature.vocabulary.vocab_size) > vocab_size:
            raise InputError(inputs.too_small(vocab_size, pieces, f"of the task {task.name}"))


@runtime_checkable
class _HasCorpora(Protocol):
    def corpora(self) -> object: ...


def _with_stores(spec: Spec, experiment: Experiment) -> Spec:
    """Puts the token stores into DATA, which raw files too have by now."""
    if isinstance(experiment, _HasCorpora):
        return spec.overridden({"DATA": experiment.corpora()})
    return spec


def _mixture_findings(spec: Spec, experiment: Experiment) -> list[checks.Finding]:
    """Checks the stores of a mixture, and logs which of them the run's target is held against."""
    if not getattr(experiment.train_datasets()[0], "mixture", None):
        return []
    stored = _with_stores(spec, experiment)
    first = next(iter(experiment.eval_datasets()), None)
    if spec.attributes.get("TARGET_LOG_PPLX") is not None and (
        name := getattr(first, "corpus_name", None)
    ):
        _log.info("TARGET_LOG_PPLX is held against the validation loss of %s.", name)
    return list(mixture.stores(stored))


def _repeats(spec: Spec, experiment: Experiment) -> list[checks.Finding]:
    is_ours = not spec.has(Trait.UPSTREAM) and spec.traits & {Trait.MLP, Trait.TRANSFORMER}
    if not (is_ours and spec.reads_data):
        return []
    return list(repeats.heavy(_with_stores(spec, experiment), figures.derive(spec)))


def set_precision(allow_tf32: bool) -> None:
    """Leaves a precision that the user chose through JAX's own variable."""
    if not allow_tf32 or "JAX_DEFAULT_MATMUL_PRECISION" not in os.environ:
        jax.config.update("jax_default_matmul_precision", None if allow_tf32 else "float32")


def preflight(experiment: Experiment, *, reads_data: bool = True) -> None:
    """Raises InputError for a mistake in the attributes, the devices or the data."""
    spec = describe(experiment)
    environment.allow_credentials_for(*spec.attributes.values())
    findings = checks.check(spec := in_effect(spec, experiment))
    checks.require_no_errors(findings)
    if reads_data:
        tokenizer.require_usable(spec)
        experiment.prepare_data()
    task_p, datasets = experiment.task(), experiment.datasets()
    findings = list(dict.fromkeys([*findings, *config_findings(spec, task_p, datasets)]))
    checks.require_no_errors(findings)
    pax_flags.require_effect(experiment)
    _check_mesh(spec, real_mesh(task_p.model))
    for input_p in datasets if reads_data else ():
        if input_p.is_training or task_p.train.eval_interval_steps:
            _check_dataset(input_p, real_vocab_size(task_p))
    set_precision(experiment.ALLOW_TF32)
    if reads_data:
        findings += _mixture_findings(spec, experiment) + _repeats(spec, experiment)
    if budget := budget_of(spec):
        _log.info("%s", budget)
    for finding in filter(pax_flags.applies, dict.fromkeys(findings)):
        _log.warning("%s", finding.message)
