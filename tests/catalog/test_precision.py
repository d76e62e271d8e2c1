import pytest
from helpers import invoke, invoke_json


@pytest.mark.parametrize("scanned", [True, False])
def test_float16_activations_are_refused_with_the_reason(scanned):
    sets = ("--set", "FPROP_DTYPE=float16", "--set", f"USE_REPEATED_LAYER={scanned}")
    status, said = invoke("check", "C4SpmdGpt3Tiny", *sets)
    assert status == 1
    assert "needs a scaled loss" in said
    assert "Use FPROP_DTYPE=bfloat16 or float32" in said


@pytest.mark.parametrize("name", ["PARAM_DTYPE", "KRON_DTYPE"])
def test_nothing_is_stored_in_float16(name):
    status, said = invoke("check", "SmolTiny", "--set", f"{name}=float16")
    assert status == 2
    assert f"{name} must be one of float32, bfloat16" in said


def test_megatron_still_takes_float16():
    exported = invoke_json("export", "megatron", "Smol125M", "--set", "FPROP_DTYPE=float16")
    assert "--fp16" in str(exported)
