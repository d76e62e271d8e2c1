"""The checks of the kinds that OLMo 3, SmolLM3, Phi-3 and Qwen2 need."""

import pytest
from helpers import SPECS, invoke

from paxml_exps.catalog.layers.kind import Rung
from paxml_exps.catalog.layers.kinds.rotary import PartialRotary

KINDS = {
    "USE_OUTPUT_BIAS": False,
    "QK_NORM_ACROSS_HEADS": True,
    "ROTARY_FRACTION": 0.5,
    "ROTARY_PATTERN": "RN",
}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("ROTARY_FRACTION=0.3", None),
        ("ROTARY_FRACTION=0.29", "37 of a head's 128 dimensions"),
        ("ROTARY_FRACTION=0.001", "Use ROTARY_FRACTION=0.015625"),
        ("ROTARY_FRACTION=2", "at most 1"),
        ("ROTARY_PATTERN=LG", "the letters R"),
        ("ROTARY_PATTERN=RR", "all 32 layers have rotary"),
        ("QK_NORM_ACROSS_HEADS=True", "QK_NORM is False"),
        ("USE_OUTPUT_BIAS=False", "USE_BIAS is False"),
    ],
)
def test_check(setting, said):
    status, answer = invoke("check", "Llama31_8B", "--set", setting)
    assert said in answer if said else status == 0


def test_every_rung_of_a_ladder_turns_whole_pairs():
    kind = PartialRotary(SPECS["Llama31_8B"].overridden({"ROTARY_FRACTION": 0.75}).values)
    for width in range(2, 128, 2):
        turned = int(width * kind.scaled(Rung(0.5, width))["ROTARY_FRACTION"])
        assert turned % 2 == 0 and abs(turned - 0.75 * width) <= 1


@pytest.mark.parametrize("name", KINDS)
def test_the_export_for_megatron_refuses_each_by_name(name):
    status, said = invoke("export", "megatron", "SmolTiny", f"--set={name}={KINDS[name]}")
    assert status == 2 and f"cannot express {name}" in said
