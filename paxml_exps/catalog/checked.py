"""An experiment with its figures and what is wrong with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog import checks, figures
from paxml_exps.catalog.budgets.outcome import Budget, budget_of
from paxml_exps.catalog.checks import Finding, Severity, overruled, repeats
from paxml_exps.catalog.checks.optimizer import schedule_against_epochs
from paxml_exps.catalog.corpora import epochs, supply
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import warning

_UNCOUNTED = warning(
    "NUM_TRAIN_EPOCHS",
    "The steps of NUM_TRAIN_EPOCHS depend on data that is not counted yet, so the schedule is "
    "checked only when the run starts, and steps, tokens and days here are NUM_TRAIN_STEPS's. "
    "With a mesh, and a token store as DATA, they are counted at once.",
)


@dataclasses.dataclass(frozen=True)
class CheckedExperiment:
    spec: Spec
    figures: Figures | None  # None if it cannot be built; the findings say why
    findings: list[Finding]

    @classmethod
    def by_formula(cls, spec: Spec) -> "CheckedExperiment":
        builds = not checks.errors_in(structure := checks.check_structure(spec))
        return cls(spec, figures.derive(spec) if builds else None, checks.check(spec, structure))

    def with_epochs_counted(self) -> "CheckedExperiment":
        """Counts the steps that NUM_TRAIN_EPOCHS takes, and holds the schedule against them."""
        if not (self.spec.epochs and self.figures) or self.spec.has(Trait.SYNTHETIC):
            return self
        if (steps := epochs.steps_on_store(self.spec, self.figures)) is None:
            return dataclasses.replace(self, findings=[*self.findings, _UNCOUNTED])
        schedule = self.figures.schedule
        more = schedule_against_epochs(self.spec, schedule, steps) if schedule else ()
        counted = dataclasses.replace(self.figures, steps=steps)
        return CheckedExperiment(self.spec, counted, [*self.findings, *more])

    @property
    def supplies(self) -> list[supply.Supply]:
        return supply.supplies(self.spec, self.figures) if self.figures else []

    def with_repeats_counted(self) -> "CheckedExperiment":
        more = repeats.heavy(self.spec, self.figures) if self.figures else ()
        return dataclasses.replace(self, findings=[*self.findings, *more])

    @property
    def budget(self) -> Budget | None:
        """What TRAIN_TOKENS and BATCH_TOKENS became, if it has either."""
        if not self.figures:
            return None
        return budget_of(self.spec, None if _UNCOUNTED in self.findings else self.figures.steps)

    @property
    def notes(self) -> list[str]:
        """What a reader of its figures should know."""
        uncounted = _UNCOUNTED.message if _UNCOUNTED in self.findings else None
        return [
            str(each) for each in (overruled.summary(self.spec), uncounted, self.budget) if each
        ]

    def require_figures(self) -> Figures:
        if self.figures is None:
            checks.require_no_errors(self.findings)
        assert self.figures
        return self.figures

    def to_json(self) -> dict[str, object]:
        return {
            "spec": self.spec.to_json(),
            "figures": self.figures and dataclasses.asdict(self.figures),
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "CheckedExperiment":
        return cls(
            Spec.from_json(data["spec"]),
            data["figures"] and Figures.from_json(data["figures"]),
            [Finding(**{**f, "severity": Severity(f["severity"])}) for f in data["findings"]],
        )
