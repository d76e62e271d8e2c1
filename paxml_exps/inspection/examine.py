"""Building a user's experiment for real, to see what its own code makes of it."""

from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog import checks
from paxml_exps.catalog.checks.finding import error
from paxml_exps.catalog.examined import Examined
from paxml_exps.inspection import modules
from paxml_exps.inspection.measure import measure
from paxml_exps.recipes.variants import variant
from paxml_exps.training.config_facts import config_findings


def examine(path: str, overrides: Mapping[str, Any]) -> Examined:
    """Its findings are only those that the attributes cannot show."""
    cls = modules.experiment_class(path)
    runnable = variant(cls, overrides)
    spec = modules.spec_of(cls, runnable)
    if checks.errors_in(checks.check_structure(spec)):
        return Examined(spec, None, [])
    try:
        experiment = runnable()
        figures = measure(experiment)
        findings = list(config_findings(spec, experiment.task(), experiment.datasets()))
    except Exception as problem:
        return Examined(
            spec, None, [error(None, f"Building it failed. {modules.explain(problem)}")]
        )
    return Examined(spec, figures, findings)
