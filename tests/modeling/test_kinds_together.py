"""Any mixture of kinds that `check` accepts builds the model that its shape describes."""

import collections
import math
import random

import jax
import numpy as np
import pytest
from helpers import TINY, make
from praxis import base_layer, py_utils

from paxml_exps.catalog import checks
from paxml_exps.catalog.shape import shape_of
from paxml_exps.modeling.stacking.numbering import held_by
from paxml_exps.params import smol
from paxml_exps.training.configs.built_attributes import model_attributes

is_new = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

IDS = np.zeros((2, 16), np.int32)
BATCH = py_utils.NestedMap(ids=IDS, labels=IDS, segment_ids=IDS + 1, segment_pos=IDS)
BATCH.update(weights=np.float32(IDS + 1), paddings=np.float32(IDS))
PLAIN = {**TINY, "ATTENTION": "plain", "USE_REPEATED_LAYER": False}
PLAIN |= dict.fromkeys(("NUM_KV_HEADS", "DIMS_PER_HEAD", "ICI_MESH_SHAPE", "LOSS_CHUNK_TOKENS"))
LATENT = {"KV_RANK": 8, "QUERY_RANK": 12, "ROTARY_DIMS": 4, "VALUE_DIMS": 6}
EXPERTS, LORA = {"NUM_EXPERTS": 4}, {"LORA_RANK": 2, "LORA_TARGETS": "*"}
CHOICES = [
    LATENT,
    LORA,
    {"ATTENTION_SINKS": True},
    {"ROTARY_FRACTION": 0.5},
    {"ROTARY_PATTERN": "RN"},
    {"QK_NORM": True, "QK_NORM_ACROSS_HEADS": True},
    {"USE_BIAS": True, "USE_OUTPUT_BIAS": False},
    {"SLIDING_WINDOW": 4, "WINDOW_PATTERN": "LG"},
    EXPERTS | {"DENSE_LAYERS": 1, "DENSE_HIDDEN_DIMS": 24},
    EXPERTS | {"SHARED_EXPERTS": 2},
    EXPERTS | {"SIGMOID_ROUTER": True},
    EXPERTS | {"EXPERT_BIAS": True, "GATE_LIMIT": 3.0},
    {"COMBINE_QKV": True},
    {"NUM_KV_HEADS": 1},
    {"DIMS_PER_HEAD": 12},
    {"USE_FP8": True},
    {"USE_GATED_ACTIVATION": False},
    {"NORM_POLICY": "post"},
    {"USE_REPEATED_LAYER": True},
    {"ATTENTION": "flash"},
]


def accepted(changes):
    spec = make(smol.SmolTiny, **PLAIN | changes).spec()
    return not checks.errors_in(checks.check_structure(spec))


def assert_built_as_described(changes):
    """Counts are compared layer by layer, since a shape parts some arrays and joins others."""
    task_p = (experiment := make(smol.SmolTiny, **PLAIN | changes)).task()
    with base_layer.JaxContext.new_context():
        variables = base_layer.instantiate(task_p.model).abstract_init_with_metadata(BATCH)
    real, listed = collections.Counter(), collections.Counter()
    for held, weight in zip(held_by(variables), jax.tree.leaves(variables), strict=True):
        real.update(dict.fromkeys(held.layers or [None], math.prod(weight.shape)))
    for weight in shape_of(experiment.spec()).weights:
        listed.update(dict.fromkeys(weight.layers or [None], math.prod(weight.sizes)))
    assert real == listed, changes
    found = model_attributes(task_p)
    assert {name: found.get(name, value) for name, value in changes.items()} == changes


@is_new
@pytest.mark.families
@pytest.mark.filterwarnings("ignore:The function dot_general_with_precision")
@pytest.mark.parametrize("seed", range(10))
def test_as_many_kinds_as_check_accepts_go_together(seed):
    changes = {}
    for choice in random.Random(seed).sample(CHOICES, 14):
        changes |= choice if accepted(changes | choice) else {}
    assert_built_as_described(changes)


@pytest.mark.families
@pytest.mark.parametrize(
    "changes",
    [
        LATENT | {"ROTARY_PATTERN": "RN"},
        LORA | {"ENABLE_DCONV": True, "RELATIVE_BIAS": True, "USE_ROTARY_POSITION_EMB": False},
    ],
)
def test_rare_mixtures(changes):
    assert accepted(changes)
    assert_built_as_described(changes)


def test_kinds_that_a_model_lacks_log_nothing(caplog):
    make(smol.SmolTiny, GRADIENT_ACCUMULATION_STEPS=2).task()
    assert "selection was empty" not in caplog.text
