"""What real configs say, and the checks that need them because code, not attributes, made them."""

import dataclasses
from collections.abc import Iterator, Sequence

import fiddle as fdl
from fiddle import daglish
from praxis import pax_fiddle, schedules

from paxml_exps.catalog.attributes import COSINE, EXPONENTIAL, FLAT, LINEAR, SOURCES_OF_WEIGHTS
from paxml_exps.catalog.checks import model, optimizer, precision
from paxml_exps.catalog.describe import plain
from paxml_exps.catalog.inputs import Inputs
from paxml_exps.catalog.mesh import Mesh, declared_mesh, mesh_attribute
from paxml_exps.catalog.optimizers import optimizer_of
from paxml_exps.catalog.schedule import Schedule, is_schedule_free
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.data.c4_input import C4Input
from paxml_exps.modeling.optimizers.layerwise import Layerwise
from paxml_exps.modeling.schedules import LinearRampupFlat, LinearRampupLinearDecay

SCHEDULES = {
    EXPONENTIAL: schedules.LinearRampupExponentialDecay,
    COSINE: schedules.LinearRampupCosineDecay,
    LINEAR: LinearRampupLinearDecay,
    FLAT: LinearRampupFlat,
}


def real_mesh(model_p: pax_fiddle.Config) -> Mesh | None:
    """The mesh that Pax will build for a model config."""
    if (ici := model_p.ici_mesh_shape) is None:
        return None
    dcn = model_p.dcn_mesh_shape or [1] * len(ici)
    return Mesh(tuple(model_p.mesh_axis_names), tuple(ici), tuple(dcn))


def real_schedule(task_p: pax_fiddle.Config) -> Schedule | None:
    """The task's schedule, or None if it is of a kind other than ours."""
    optimizer_p: pax_fiddle.Config = getattr(task_p.train.learner, "optimizer", None)
    schedule_p = optimizer_p and optimizer_p.lr_schedule
    for kind, cls in SCHEDULES.items():
        if schedule_p is not None and fdl.get_callable(schedule_p) is cls:
            shape = (getattr(schedule_p, field.name) for field in dataclasses.fields(Schedule)[2:])
            return Schedule(kind, optimizer_p.learning_rate, *shape)
    return None


def real_vocab_size(task_p: pax_fiddle.Config) -> int | None:
    return getattr(getattr(task_p.model, "lm_tpl", None), "vocab_size", None)


def _float16(spec: Spec, model_p: pax_fiddle.Config) -> Iterator[Finding]:
    """Refuses float16 in Praxis's layers. A model of the user's own may scale its loss."""
    is_ours = fdl.get_callable(model_p).__module__.startswith(("praxis.", "paxml_exps."))
    if not is_ours or list(precision.activations(spec)):
        return
    for value, path in daglish.iterate(model_p, memoized=False):
        field = daglish.path_str(path)
        if field.endswith((".dtype", ".fprop_dtype")) and plain(value) == precision.FLOAT16:
            said = f"task() sets model{field} to"
            yield error(None, precision.no_float16(said, "bfloat16 or float32"))
            return


def config_findings(
    spec: Spec, task_p: pax_fiddle.Config, datasets: Sequence[pax_fiddle.Config]
) -> Iterator[Finding]:
    if not spec.has(Trait.CUSTOM):
        return
    yield from _float16(spec, task_p.model)
    mesh, declared = real_mesh(task_p.model), declared_mesh(spec.values)
    if mesh and declared and declared.devices != mesh.devices:
        name = mesh_attribute(spec.values)
        yield error(
            name,
            f"task() builds a mesh of {mesh.devices} devices, but the batch follows from {name}, "
            f"which has {declared.devices}. Set {name}={list(mesh.ici)} instead.",
        )
    own_source = task_p.train.init_from_checkpoint_rules or task_p.train.external_checkpoint_path
    for name in SOURCES_OF_WEIGHTS:
        if own_source and spec.attributes.get(name):
            yield error(name, f"task() loads initial weights too. Remove that, or {name}.")
    if (chosen := optimizer_of(spec.values)) and not issubclass(
        real := fdl.get_callable(task_p.train.learner.optimizer), Layerwise
    ):
        yield error(
            "OPTIMIZER",
            f"The attributes choose {chosen}, but the class's code builds {real.__name__}. "
            "Use OPTIMIZER=None and SCHEDULE_FREE=False, or leave the optimizer to them.",
        )
    if spec.attributes.get("PARAMETRIZATION") and not (
        hasattr(task_p.model.lm_tpl, "multipliers")
        and getattr(task_p.train.learner.optimizer, "epsilon_factor", None)
    ):
        yield error(
            "PARAMETRIZATION",
            "task() replaces the language model or the optimizer that PARAMETRIZATION has scaled. "
            "Edit their configs instead, or use PARAMETRIZATION=None.",
        )
    averages = getattr(getattr(task_p.train.learner, "optimizer", None), "ema_decay", 0)
    if averages and spec.attributes.get("INITIAL_WEIGHTS") and not is_schedule_free(spec.values):
        yield error(
            "INITIAL_WEIGHTS",
            "With INITIAL_WEIGHTS, the optimizer's moving average (ema_decay) would start from "
            "random weights. Use INITIAL_CHECKPOINT.",
        )
    if schedule := real_schedule(task_p):
        yield from optimizer.schedule_against_run(spec, schedule, int(task_p.train.num_train_steps))
    for input_p in () if spec.reads_data else datasets:  # else the attributes show it
        if input_p.is_training and issubclass(input_p.cls, C4Input):
            yield from model.tokenizer_fit(Inputs(None, input_p.tokenizer, real_vocab_size(task_p)))
    target = getattr(task_p.early_stopping_fn, "target_log_pplx", None)
    if target is not None and all(input_p.is_training for input_p in datasets):
        yield warning(
            "TARGET_LOG_PPLX",
            f"TARGET_LOG_PPLX ({target}) is never tested, since datasets() has no validation set. "
            "Add one, or use TARGET_LOG_PPLX=None.",
        )
    else:
        yield from optimizer.untested_target(target, task_p.train.eval_interval_steps)
