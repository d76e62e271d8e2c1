"""What the looking commands make of LoRA and of frozen weights."""

import pytest
from helpers import SPECS, invoke, invoke_json

from paxml_exps.catalog import checks, miniature
from paxml_exps.catalog.layers import patterns

LORA = {"LORA_RANK": 16, "INITIAL_WEIGHTS": "gs://bucket/base"}


def test_show_counts_the_weights_that_train_only_where_some_do_not():
    assert "trainable_params" not in (plain := invoke_json("show", "Llama31_8B"))
    tuned = invoke_json("show", "Llama31_8B", "--set", "LORA_RANK=16")
    sides = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert tuned["trainable_params"] == tuned["params"] - plain["params"] == 32 * 16 * sides
    said = invoke("show", "Llama31_8B", "--set", "TRAINED_WEIGHTS=final_ln")[1]
    assert "4,096), and the others are frozen" in said


def test_a_plan_has_no_gradients_or_state_for_frozen_weights():
    def parts(*sets):
        flags = (f"--set={each}" for each in sets)
        return invoke_json("plan", "Llama31_8B", "--target", "v6e-16", *flags)["hbm_parts"]

    whole, tuned, half = parts(), parts("LORA_RANK=16"), parts("FROZEN_WEIGHTS=ff_layer")
    # Of each pair of factors, the data axis splits the one that has the model's width.
    narrow, wide = 32 * 16 * 7 * 4096, 32 * 16 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert tuned["optimizer"] == 8 * (narrow // 16 + wide)
    assert tuned.get("gradients", 0) < whole["gradients"] / 10
    blocks = 32 * 3 * 4096 * 14336
    assert whole["optimizer"] - half["optimizer"] == pytest.approx(8 * blocks / 16, rel=0.01)


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("Llama31_8B", {"LORA_RANK": 8}, "here they would be random. Set INITIAL_WEIGHTS"),
        ("Llama31_8B", {"LORA_ALPHA": 8}, "has no effect: LORA_RANK is None"),
        (
            "Llama31_8B",
            LORA | {"LORA_TARGETS": "querry"},
            "no matrix of a layer. Did you mean query",
        ),
        (
            "Llama31_8B",
            LORA | {"LORA_TARGETS": ["post", "softmax"]},
            "has softmax, which matches no",
        ),
        ("Llama31_8B", LORA | {"LORA_TARGETS": "3.query"}, "it takes no numbers"),
        ("Llama31_8B", LORA | {"USE_FP8": True}, "which frozen layers do not have"),
        ("Llama31_8B", LORA | {"NEW_WEIGHTS": "final_ln.scale"}, "it would stay random"),
        ("Llama31_8B", {"FROZEN_WEIGHTS": "q_proj"}, "The parts of their names are emb_var,"),
        ("Llama31_8B", {"FROZEN_WEIGHTS": "*"}, "Every weight is frozen"),
        ("Llama31_8B", {"FROZEN_WEIGHTS": "0-3"}, "Use USE_REPEATED_LAYER=False"),
        ("Llama31_8B", {"FROZEN_WEIGHTS": "40", "USE_REPEATED_LAYER": False}, "matches no weight"),
        ("Llama31_8B", {"FROZEN_WEIGHTS": "params/lm/.*"}, "must be a part of a weight's name"),
        ("C4SpmdGpt3Tiny", LORA | {"LORA_TARGETS": ["query", "value"]}, "Under COMBINE_QKV"),
        ("C4SpmdGpt3Tiny", {"FROZEN_WEIGHTS": "key"}, "Under COMBINE_QKV"),
    ],
)
def test_mistakes_are_named(name, changes, said):
    before = checks.check(SPECS[name])
    (found,) = (
        each for each in checks.check(SPECS[name].overridden(changes)) if each not in before
    )
    assert said in found.message


@pytest.mark.parametrize("value", ["", ".", "a.", ".a", "3.", "3-", "3x", "a b", "é", [], [3], 3])
def test_a_pattern_is_made_of_whole_parts(value):
    assert not patterns.PATTERNS.accepts(value)


def test_a_miniature_keeps_the_adapters_scale_and_a_frozen_layer():
    changes = {"LORA_RANK": 64, "LORA_ALPHA": 128, "FROZEN_WEIGHTS": "4-9.ff_layer"}
    spec = SPECS["Llama31_8B"].overridden(changes | {"USE_REPEATED_LAYER": False})
    small = miniature.shrink(spec, with_data=False)
    assert [small[name] for name in changes] == [8, 16, ["0.ff_layer"]]
