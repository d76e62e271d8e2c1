"""What a release offered is still there. Each file in releases/ lists that for one of them."""

import importlib
import json

import pytest
from helpers import ROOT, SPECS, python

import paxml_exps
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.cli.app import app

RELEASES = sorted(ROOT.glob("tests/releases/*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def test_every_module_imports_with_every_public_name(release):
    missing = [
        f"{module}.{name}"
        for module, names in release["modules"].items()
        for found in [importlib.import_module(module)]
        for name in names.split()
        if not hasattr(found, name)
    ]
    assert missing == []


def test_every_flag_experiment_and_attribute_is_there(release):
    for path, flags in release["flags"].items():
        command = app
        for name in path.split():
            command = command.get_command(None, name)
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert set(flags.split()) <= known, path
    assert set(release["experiments"]) <= {spec.path for spec in SPECS.values()}
    assert set(release["attributes"].split()) <= set(ATTRIBUTES)


def test_an_old_path_is_the_module_itself_also_in_a_new_process(tmp_path):
    code = """
from paxml_exps.training import trackers
from paxml_exps.catalog.sizes import training_flops_per_token as flops
import paxml_exps.training.tracking.trackers as now
assert trackers is now
assert flops(layers=2, width=8, hidden=32, gated=False, vocab=10, seq_len=4) == 10464
"""
    assert python("-c", code, cwd=tmp_path).stderr == ""


def test_no_folder_but_the_commands_has_over_18_modules():
    folders = {file.parent for file in ROOT.glob("paxml_exps/**/__init__.py")}
    crowded = [folder.name for folder in folders if len(list(folder.glob("*.py"))) > 18]
    assert crowded == ["cli"]


def test_the_manual_names_all_of_the_api():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in paxml_exps.__all__ if f"px.{name}" not in page] == []
