"""Building a user's experiment for real, to see what its own code makes of it."""

import dataclasses
import os
from collections.abc import Mapping

from paxml_exps.catalog import checks, inputs
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.terms.finding import error
from paxml_exps.formats import manifest
from paxml_exps.inspection.measure import measure_built
from paxml_exps.lookup import modules
from paxml_exps.recipes.variants import variant
from paxml_exps.training.configs.built_attributes import in_effect
from paxml_exps.training.configs.config_facts import config_findings
from paxml_exps.training.origins import code


def _note_files_of(input_p: object) -> None:
    """The findings follow from the tokenizer, which follows from whether the data is a store."""
    data, tokenizer = (getattr(input_p, name, None) for name in ("data", "tokenizer"))
    if isinstance(data, str):
        modules.depends_on(os.path.join(data, manifest.MANIFEST))
    if isinstance(tokenizer, str) and tokenizer not in inputs.PIECES:
        modules.depends_on(tokenizer)


def examine(named: str | type, overrides: Mapping[str, object]) -> CheckedExperiment:
    """Its findings are only those that the attributes cannot show."""
    cls = modules.experiment_class(named) if isinstance(named, str) else named
    runnable = variant(cls, overrides)
    spec = modules.spec_of(cls, runnable)
    try:
        spec = in_effect(spec, experiment := runnable())
        if checks.errors_in(checks.check_structure(spec)):
            return CheckedExperiment(spec, None, [])
        _note_files_of(experiment.train_datasets()[0])
        figures, built = measure_built(experiment)
        findings = list(config_findings(spec, experiment.task(), experiment.datasets()))
        own = code.of(experiment, experiment.spec(), only_task=True)
    except Exception as problem:
        return CheckedExperiment(
            spec, None, [error(None, f"Building it failed. {modules.explain(problem)}")]
        )
    return CheckedExperiment(dataclasses.replace(spec, built=built, code=own), figures, findings)
