import dataclasses

import pytest
from helpers import ROOT, SPECS

from paxml_exps import params
from paxml_exps.catalog import figures, index
from paxml_exps.catalog.spec import Trait
from paxml_exps.inspection.measure import measure_built
from paxml_exps.lookup import modules
from paxml_exps.training.configs.built_attributes import in_effect
from tools.generate import attribute_reference, current_index

params.register_all()


@pytest.mark.short
def test_the_index_is_fresh():
    is_fresh = index.INDEX_FILE.read_text() == current_index()
    assert is_fresh, "Run `make generated`."
    assert (ROOT / "docs/attributes.md").read_text() == attribute_reference()


ONE_OF_EACH_FAMILY = {spec.traits: name for name, spec in SPECS.items()}.values()


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.families] * (n not in ONE_OF_EACH_FAMILY)) for n in SPECS],
)
def test_indexed_figures_equal_the_real_models(name):
    experiment = modules.experiment_class(SPECS[name].path)()
    measured, built = measure_built(experiment)
    real = vars(measured)
    indexed = vars(figures.derive(SPECS[name]))
    if name.endswith("Mlp"):  # only a transformer's are read off its config
        real["flops_per_token"] = indexed["flops_per_token"]
    else:
        assert (built.unmodelled, built.optimizer_bytes) == (None, None)
    assert indexed == real
    # Nor does any attribute, read back from the config, differ from what the class states.
    custom = dataclasses.replace(SPECS[name], traits=SPECS[name].traits | {Trait.CUSTOM})
    assert in_effect(custom, experiment).stated == {}
