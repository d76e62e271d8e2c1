"""The check for leaks before a launch. Its answer is cached like any other about a user's class."""

import dataclasses
from collections.abc import Iterator

from paxml_exps.catalog import miniature
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.lookup import memo
from paxml_exps.lookup.entries import Entry, quiet_pax


def leak_findings(entry: Entry, examined: CheckedExperiment) -> Iterator[Finding]:
    """Checks an experiment that has no errors. Attributes alone cannot make a leak."""
    if not entry.spec.has_own_code:
        return
    changes = miniature.shrink(examined.spec.as_stated(), with_data=False)
    small = dataclasses.replace(entry, overrides={**entry.overrides, **changes})
    question = ["leaks", small.key]
    if not small.key or (answer := memo.recall(question)) is None:
        with quiet_pax():
            from paxml_exps.inspection import leaks
            from paxml_exps.lookup import modules

            answer = dataclasses.asdict(leaks.check(small.load))
            if small.key and not answer["unchecked"]:  # which may have causes beyond the sources
                memo.remember(question, answer, modules.sources())
    if answer["leak"]:
        yield error(None, answer["leak"])
    elif answer["unchecked"]:
        yield warning(None, answer["unchecked"])
