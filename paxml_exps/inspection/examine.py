"""Building a user's experiment for real, to see what its own code makes of it."""

from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog import checks
from paxml_exps.catalog.checks.finding import error
from paxml_exps.catalog.checks.optimizer import schedule_against_run
from paxml_exps.catalog.examined import Examined
from paxml_exps.inspection import modules
from paxml_exps.inspection.measure import measure
from paxml_exps.recipes.variants import variant
from paxml_exps.training.preflight import undeclared_mesh


def examine(path: str, overrides: Mapping[str, Any]) -> Examined:
    """Its findings are only those that the attributes cannot show."""
    cls = modules.experiment_class(path)
    runnable = variant(cls, overrides)
    spec = modules.spec_of(cls, runnable)
    if checks.errors_in(checks.check_structure(spec)):
        return Examined(spec, None, [])
    try:
        figures = measure(runnable())
    except Exception as problem:
        return Examined(
            spec, None, [error(None, f"Building it failed. {modules.explain(problem)}")]
        )
    findings = list(undeclared_mesh(spec, figures.mesh))
    if figures.schedule:
        findings += schedule_against_run(spec, figures.schedule, figures.steps)
    return Examined(spec, figures, findings)
