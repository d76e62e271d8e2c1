"""An experiment with its figures and what is wrong with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog import checks, figures
from paxml_exps.catalog.checks import Finding, Severity
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec


@dataclasses.dataclass(frozen=True)
class Examined:
    spec: Spec
    figures: Figures | None  # None if it cannot be built; the findings say why
    findings: list[Finding]

    @classmethod
    def by_formula(cls, spec: Spec) -> "Examined":
        builds = not checks.errors_in(checks.check_structure(spec))
        return cls(spec, figures.derive(spec) if builds else None, checks.check(spec))

    def require_figures(self) -> Figures:
        if self.figures is None:
            checks.require_no_errors(self.findings)
        assert self.figures
        return self.figures

    def to_json(self) -> dict[str, Any]:
        return {
            "spec": self.spec.to_json(),
            "figures": self.figures and dataclasses.asdict(self.figures),
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Examined":
        return cls(
            Spec.from_json(data["spec"]),
            data["figures"] and Figures.from_json(data["figures"]),
            [Finding(**{**f, "severity": Severity(f["severity"])}) for f in data["findings"]],
        )
