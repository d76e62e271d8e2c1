"""Praxis's pipeline takes only its own class of stack, unless that is inside a scan."""

import pytest
from helpers import TINY, make
from praxis import layers

from paxml_exps.catalog import checks
from paxml_exps.params import smol
from paxml_exps.recipes.architectures import Pipelined


class InStages(Pipelined, smol.SmolTiny):
    NUM_STAGES = 2
    ICI_MESH_SHAPE = [2, 1, 1, 1]
    MICROBATCH_SIZE = 2


@pytest.mark.parametrize("pattern", ["L", "G", "LL", "LG"])
def test_check_refuses_just_the_stages_that_praxis_would(pattern):
    settings = {**TINY, "NUM_LAYERS": 4, "SLIDING_WINDOW": 4, "WINDOW_PATTERN": pattern}
    experiment = make(InStages, **settings)
    stage = experiment.task().model.lm_tpl.stacked_transformer_tpl.pipeline_stage
    refused = [
        each.attribute for each in checks.errors_in(checks.check_structure(experiment.spec()))
    ]
    assert refused == ["USE_REPEATED_LAYER"] * (stage.cls is not layers.StackedTransformer)
