"""The package stays easy to find one's way in."""

import graphlib
import importlib
import re

import pytest
from helpers import ROOT

import paxml_exps


@pytest.mark.short
def test_every_module_imports():
    """CI also runs this on the wheel, which must have them all."""
    for file in ROOT.glob("paxml_exps/**/*.py"):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as problem:
            assert problem.name in ("lm_eval", "psgd_jax"), name  # an extra, or not for Python 3.10


def test_no_folder_but_the_commands_has_over_18_modules():
    folders = {file.parent for file in ROOT.glob("paxml_exps/**/__init__.py")}
    crowded = [folder.name for folder in folders if len(list(folder.glob("*.py"))) > 18]
    assert crowded == ["cli"]


def test_no_modules_import_each_other_in_a_circle():
    """Imports under TYPE_CHECKING and inside functions count too."""
    import grimp

    graph = grimp.build_graph("paxml_exps", exclude_type_checking_imports=False, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "paxml_exps.api.runs" in imports["paxml_exps"]  # only under TYPE_CHECKING
    graphlib.TopologicalSorter(imports).prepare()  # whose CycleError names the circle


def test_the_package_seldom_gives_up_on_a_type():
    texts = (file.read_text() for file in ROOT.glob("paxml_exps/**/*.py"))
    assert sum(len(re.findall(r"\bAny\b", text)) for text in texts) <= 400


def test_the_manual_names_all_of_the_api():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in paxml_exps.__all__ if f"px.{name}" not in page] == []
