import pytest
from helpers import SPECS, command, invoke_json

GPT3, SIXTEEN = "C4SpmdGpt3AdamOrgHPBS1p5k1536Replicas", "C4Spmd16BAdam32Replicas"
TUNED = {
    "C4SpmdGpt3V5p1024": ("v5p-1024", GPT3, "--set=FPROP_DTYPE=bfloat16"),
    "C4SpmdGpt3V6e256": ("v6e-256", GPT3, "--set=FPROP_DTYPE=bfloat16"),
    "C4Spmd16BV5e256": ("v5e-256", SIXTEEN),
    "C4Spmd16BV6e64": ("v6e-64", SIXTEEN),
}


def test_all_are_listed_here():
    assert [name for name, spec in SPECS.items() if ".tuned." in spec.path] == list(TUNED)


@pytest.mark.parametrize("name", TUNED)
def test_it_is_the_winner_of_the_search_and_passes_the_checks(name):
    target, base, *sets = TUNED[name]
    ranked = invoke_json("plan", base, *sets, "--target", target, "--search")["candidates"]
    if target == "v5e-256":  # there, the profile finds the winners with an mdl axis slower
        ranked = [each for each in ranked if each["mesh_axes"]["mdl"] == 1]
    changes = ranked[0]["overrides"] | {"SPIKE_RECOVERY": True}
    assert SPECS[name].attributes == SPECS[base].attributes | changes
    findings = invoke_json("check", name, "--target", target)["findings"]
    assert "error" not in [finding["severity"] for finding in findings]


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNED)
def test_its_miniature_learns(name, tmp_path):
    result = command("smoke", name, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
