import pytest
from helpers import SPECS

from paxml_exps.catalog import overrides
from paxml_exps.errors import InputError

SPEC = SPECS["C4SpmdPipelineAdam"]


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("NUM_LAYERS = 4", 4),
        ("NUM_TRAIN_STEPS=1e4", 10_000),
        ("LEARNING_RATE=3e-4", 3e-4),
        ("LEARNING_RATE=None", None),
        ("USE_BIAS=true", True),
        ("USE_BIAS=0", False),
        ("ICI_MESH_SHAPE=2,1,4,1", [2, 1, 4, 1]),
        ("FPROP_DTYPE=jnp.bfloat16", "bfloat16"),
        ("CHECKPOINT_POLICY=save_nothing", "SAVE_NOTHING"),
        ("ACTIVATION_CLS=layers.SiLU", "SiLU"),
        ("EMB_W_DATA_DIMS=data", "data"),
        ("DATA=gs://bucket/a=b c", "gs://bucket/a=b c"),
        ("DATA=2024", "2024"),
    ],
)
def test_values_are_typed(assignment, value):
    (parsed,) = overrides.parse([assignment], SPEC).values()
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("assignment", "said"),
    [
        ("NUM_LAYERS", "takes KEY=VALUE"),
        ("num_layers=4", "Did you mean NUM_LAYERS"),
        ("MICROBATCH_SIAZE=8", "Did you mean MICROBATCH_SIZE"),
        ("NUM_LAYERS=2.5", "whole number"),
        ("NUM_LAYERS=True", "whole number"),
        ("NUM_LAYERS=", "not empty"),
        ("LEARNING_RATE=1e999", "a number"),
        ("FPROP_DTYPE=bfloat", "Did you mean bfloat16"),
        ("ICI_MESH_SHAPE=[1,", "a list"),
    ],
)
def test_bad_ones_are_refused(assignment, said):
    with pytest.raises(InputError, match=said):
        overrides.parse([assignment], SPEC)


def test_code_is_never_evaluated(tmp_path):
    for name in ("NUM_LAYERS", "ACTIVATION_CLS"):
        with pytest.raises(InputError):
            overrides.parse([f"{name}=__import__('os').mkdir('{tmp_path}/made')"], SPEC)
    assert not (tmp_path / "made").exists()


def test_a_derived_value_that_stays_is_announced():
    (note,) = overrides.left_behind(SPEC, {"MODEL_DIMS": 64})
    assert note.startswith("HIDDEN_DIMS stays 8192")
    assert overrides.left_behind(SPEC, {"MODEL_DIMS": 64, "HIDDEN_DIMS": 256}) == []
    assert overrides.left_behind(SPEC, {"MODEL_DIMS": 2048}) == []
