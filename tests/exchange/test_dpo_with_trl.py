"""The figures that tests/chats/test_dpo.py holds our DPO against are those of TRL itself."""

import json
import os
import subprocess

import pytest
from pair_cases import TRL_REFERENCE


@pytest.mark.hf
def test_the_stored_figures_are_what_trl_gives(tmp_path):
    script, out = TRL_REFERENCE.with_name("make_trl_reference.py"), tmp_path / "found.json"
    environment = os.environ | {"PYTHONPATH": str(script.parents[1])}
    subprocess.run([os.environ["TRANSFORMERS_PYTHON"], script, out], env=environment, check=True)
    stored = json.loads(TRL_REFERENCE.read_text())
    assert json.loads(out.read_text()) == pytest.approx(stored, abs=1e-5)
