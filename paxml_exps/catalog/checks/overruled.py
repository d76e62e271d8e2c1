"""Attributes that a class's own code overrules."""

from collections.abc import Iterator

from paxml_exps.catalog.checks import effect
from paxml_exps.catalog.spec import Spec
from paxml_exps.catalog.terms.finding import Finding, warning


def by_code(spec: Spec) -> Iterator[Finding]:
    """Warns only of those that the user set, since such code is meant to replace the others."""
    users = {name: stated.value for name, stated in spec.stated.items() if stated.by_user}
    reasons = {found.attribute: found for found in effect.idle(spec.as_stated())} if users else {}
    for name, value in users.items():
        yield reasons.get(name) or warning(
            name,
            f"{name} is {value}, but the code of {spec.name} builds {spec.settings[name].value}, "
            "which is what trains. Remove the attribute, or make the code follow it.",
        )


def summary(spec: Spec) -> str | None:
    """A sentence that names all the attributes that the code overrules."""
    changes = [f"{n} is {spec.settings[n].value}, not {s.value}" for n, s in spec.stated.items()]
    return (
        f"The code of {spec.name} overrules attributes: {'; '.join(changes)}." if changes else None
    )
