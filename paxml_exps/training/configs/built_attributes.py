"""Reading attributes back from real configs, which are the truth where a class has its own code."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, cast

import fiddle as fdl
import jax
from jax import numpy as jnp
from praxis import layers, pax_fiddle

from paxml_exps.catalog import checks
from paxml_exps.catalog.attributes import ATTRIBUTES, Attributes, rows_in
from paxml_exps.catalog.checks import settings
from paxml_exps.catalog.describe import describe, plain
from paxml_exps.catalog.figures import schedule_of
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.mesh import (
    Mesh,
    accumulation_steps,
    batch_on,
    declared_mesh,
    global_batch,
    mesh_attribute,
)
from paxml_exps.catalog.schedule import PREFIXES
from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.store_input import StoreInput
from paxml_exps.data.synthetic import SyntheticInput
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.modeling import kinds, offload
from paxml_exps.modeling.attention import FlashAttention
from paxml_exps.modeling.stacking.mixed import MixedStack
from paxml_exps.training.configs import config_parts
from paxml_exps.training.configs.config_facts import real_mesh, real_schedule
from paxml_exps.training.configs.config_parts import is_a, stack_of

_OF_SCHEDULE = {
    "WARMUP": "warmup_steps",
    "DECAY_START": "decay_start",
    "DECAY_END": "decay_end",
    "MIN_RATIO": "min_ratio",
    "MAX": "max",
}
_OF_THE_MODEL = ("lm", "pipeline", "stack", "softmax", "embedding", "layer", "attention", "block")
_CAPS = ("ATTEN_LOGIT_CAP", "SOFTMAX_CAP_LOGITS")


def _layer_attributes(attention: pax_fiddle.Config, block: pax_fiddle.Config) -> dict[str, object]:
    found = {
        "ATTENTION": "flash" if is_a(attention, FlashAttention) else "plain",
        "RELATIVE_BIAS": getattr(attention, "relative_bias_tpl", None) is not None,
        "USE_ROTARY_POSITION_EMB": bool(
            getattr(attention, "use_rotary_position_emb", False)
            or getattr(attention, "rope_min_max_timescales", None)
        ),
        **dict.fromkeys(("NUM_KV_HEADS", "ATTEN_LOGIT_CAP")),
        **dict.fromkeys(("COMBINE_QKV", "ENABLE_DCONV", "USE_GATED_ACTIVATION"), False),
    }
    if (activation := getattr(block, "activation_tpl", None)) is not None:
        found["ACTIVATION_CLS"] = fdl.get_callable(activation)
    return found


def _of_kinds(parts: kinds.Parts) -> dict[str, object]:
    """The attributes of the kinds of layer that no field of the template shows."""
    each_layer = (kind for kind in table.KINDS.values() if kind.PER_LAYER)
    found = {name: row.default for kind in each_layer for name, row in kind.rows().items()}
    if is_a(parts["stack"], MixedStack):
        found |= parts["stack"].settings or {}
    for _, read_back in kinds.having("read_back"):
        found |= read_back(parts)
    return found


def model_attributes(task_p: pax_fiddle.Config) -> dict[str, Any]:
    """The attributes that would build this language model, or none for any other model."""
    pipeline, scan, stack = stack_of(task_p)
    if stack is None:
        return {}
    model, lm, parts = task_p.model, task_p.model.lm_tpl, config_parts.parts_of(task_p)
    copies = 1 if pipeline is None else pipeline.num_pipeline_stages * pipeline.circular_repeat
    remats = (pipeline, stack if stack.remat else None, scan)
    policy = offload.Policy.of(
        next((p.checkpoint_policy for p in remats if p is not None), "save_everything")
    )
    names_input = is_a(stack.transformer_layer_params_tpl, offload.NamedInputTransformer)
    learns_positions = is_a(lm.position_emb_tpl, layers.TrainablePositionalEmbedding)
    found = {
        "NUM_LAYERS": stack.num_layers * copies * (1 if scan is None else scan.x_times),
        "DIMS_PER_HEAD": stack.dim_per_head or None,
        "SEPARATE_EMBEDDING": lm.separate_embedding_tpl is not None,
        "TRAINABLE_POSITION_EMB": learns_positions,
        "FPROP_DTYPE": jnp.dtype(lm.fprop_dtype or model.fprop_dtype or model.dtype).name,
        "PARAM_DTYPE": jnp.dtype(model.dtype).name,
        "USE_REPEATED_LAYER": scan is not None,
        "CHECKPOINT_POLICY": policy.kept,
        "OFFLOAD_ACTIVATIONS": [n for n in policy.offloaded if n != "input" or names_input] or None,
        # Unless the fields of its rows say otherwise:
        "EMBEDDING_LOOKUP_STYLE": "matmul",
        "SCALE_EMBEDDING": False,
        **dict.fromkeys(("SOFTMAX_CAP_LOGITS", "LOSS_CHUNK_TOKENS")),
    }
    if learns_positions:
        found["TRAINABLE_PE_MAX_SEQ_LEN"] = lm.position_emb_tpl.max_seq_length
    if "layer" in parts:
        found |= _layer_attributes(parts["attention"], parts["block"])
    rows = rows_in(*_OF_THE_MODEL)
    found |= {name: row.default for name, row in rows.items() if row.is_optional}
    return plain(found | config_parts.read(parts, rows) | _of_kinds(parts))


def real_seq_len(input_p: pax_fiddle.Config) -> int | None:
    lengths = getattr(input_p, "task_feature_lengths", None)
    return sum(lengths.values()) if lengths else getattr(input_p, "seq_len", None)


def real_batch(experiment: Experiment, mesh: Mesh | None) -> int | None:
    """The sequences of one update on `mesh`. None where only the run's own hosts can tell."""
    if mesh is None:
        return None
    input_p, a = experiment.train_datasets()[0], cast(Attributes, experiment)
    size = getattr(input_p, "batch_size", None)  # of one host, and perhaps of this one's devices
    if is_ours := issubclass(input_p.cls, C4Input | StoreInput | SyntheticInput):
        size = input_p.batch_size * (input_p.num_infeed_hosts or 1)
        if declared_mesh(a):
            return size
    if each := getattr(experiment, "PERCORE_BATCH_SIZE", None):
        passes = accumulation_steps(a) if is_ours else 1
        declared = batch_on(mesh.devices, each) * passes
        if size in (None, declared, batch_on(jax.device_count(), each) * passes):
            return declared
    return size if is_ours or mesh.devices == 1 else None


def _mesh_attributes(spec: Spec, mesh: Mesh | None) -> dict[str, object]:
    """A mesh of another size than the declared one stays an error: the batch would not follow."""
    declared = declared_mesh(spec.values)
    if mesh is None or mesh == declared:
        return {}
    if declared and (declared.devices, declared.axes) != (mesh.devices, mesh.axes):
        return {}
    has_slices = mesh.dcn != (declared.dcn if declared else (1,) * len(mesh.dcn))
    shapes = {mesh_attribute(spec.values): mesh.ici, "DCN_MESH_SHAPE": has_slices and mesh.dcn}
    return {name: mesh.written(shape) for name, shape in shapes.items() if shape}


def _input_attributes(
    spec: Spec, experiment: Experiment, task_p: pax_fiddle.Config
) -> dict[str, object]:
    passes = getattr(getattr(task_p.train.learner, "stochastic_gradient", None), "passes", 1)
    found: dict[str, object] = {"GRADIENT_ACCUMULATION_STEPS": passes}
    if length := real_seq_len(experiment.train_datasets()[0]):
        found["MAX_SEQ_LEN"] = length
    a, mesh = spec.values, declared_mesh(spec.values)
    batch = getattr(a, "PERCORE_BATCH_SIZE", None) and real_batch(experiment, mesh)
    if mesh and batch and (batch, passes) != (global_batch(a), accumulation_steps(a)):
        each = batch / passes / mesh.devices
        found["PERCORE_BATCH_SIZE"] = each if each % 1 else int(each)
    return found


def _schedule_attributes(
    spec: Spec, task_p: pax_fiddle.Config, optimizer_p: pax_fiddle.Config
) -> dict[str, object]:
    if not spec.has(Trait.CHOSEN_SCHEDULE) or optimizer_p is None:
        return {}
    if (real := real_schedule(task_p)) is None:
        return {"LR_SCHEDULE": fdl.get_callable(optimizer_p.lr_schedule).__name__}
    try:
        stated = schedule_of(spec)
    except InputError:
        stated = None
    is_other = stated is None or stated.kind != real.kind
    return ({"LR_SCHEDULE": real.kind} if is_other else {}) | {
        f"{PREFIXES[real.kind]}_{part}": getattr(real, field)
        for part, field in _OF_SCHEDULE.items()
        if is_other or getattr(real, field) != getattr(stated, field)
    }


def _training_attributes(
    spec: Spec, experiment: Experiment, task_p: pax_fiddle.Config
) -> dict[str, object]:
    parts = config_parts.parts_of(task_p)
    found = config_parts.read(parts, rows_in("optimizer", "adam"))
    # None leaves each of those to a default or to MLPerf's rule.
    found = {name: value for name, value in found.items() if spec.attributes.get(name) is not None}
    found |= config_parts.read(parts, rows_in("train", "rule"))
    found |= _schedule_attributes(spec, task_p, parts.get("optimizer"))
    if found[STEPS] == getattr(experiment, "_epoch_steps", None):
        del found[STEPS]
    elif found[STEPS] != spec.attributes.get(STEPS):
        found["NUM_TRAIN_EPOCHS"] = None
    return found


def _differing(spec: Spec, built: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Leaves out what is only said in another way, such as None for a number that follows."""
    implied: dict[str, object] = {}
    if "NUM_HEADS" in built:
        width, heads, each = (built[n] for n in ("MODEL_DIMS", "NUM_HEADS", "DIMS_PER_HEAD"))
        implied = {"NUM_HEADS": each and width / each, "NUM_KV_HEADS": heads}
    for name, value in built.items():
        if not (name in spec.settings and spec.settings[name].declared):
            continue
        stated = spec.settings[name].value
        row = ATTRIBUTES.get(name)
        if row and row.is_optional and row.needs and not any(map(built.get, row.needs)):
            continue  # it is idle, which `check` says
        if name in _CAPS:
            is_same = max(stated or 0, 0) == max(value or 0, 0)
        else:
            is_same = value == stated or (stated is None and value == implied.get(name))
        if not is_same:
            yield name, value


def in_effect(spec: Spec, experiment: Experiment) -> Spec:
    """`spec`, with the values that the experiment's own code builds.

    It stays as it is where its attributes have errors that keep it from being built.
    """
    if not spec.has(Trait.CUSTOM) or checks.errors_in(settings.types(spec)):
        return spec
    try:
        task_p = experiment.task()
        spec = dataclasses.replace(describe(experiment), traits=spec.traits)  # it may write to self
        built = model_attributes(task_p) | _mesh_attributes(spec, real_mesh(task_p.model))
        spec = spec.overruled(dict(_differing(spec, built)))
        for read in (_input_attributes, _training_attributes):
            spec = spec.overruled(dict(_differing(spec, plain(read(spec, experiment, task_p)))))
    except Exception:
        if not checks.errors_in(checks.check_structure(spec)):
            raise
    return spec
