"""Finding an experiment's mistakes, without devices."""

import contextlib
import os
from collections.abc import Iterable

from paxml_exps import notes, storage
from paxml_exps.api import targets
from paxml_exps.catalog import checks
from paxml_exps.catalog.budgets.outcome import Budget
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks import Finding, overruled
from paxml_exps.catalog.checks.data import lacking_a_store
from paxml_exps.catalog.terms.finding import error, warning
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup import fitting, paths
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.memory import state_bytes
from paxml_exps.planning.workload import workload_of

FORMULAS_ONLY = "PAXML_EXPS_NO_COMPILE"


class Findings(list[Finding]):
    """Errors come first. An empty list means that nothing was found."""

    notes: tuple[str, ...] = ()
    budget: Budget | None = None

    @property
    def findings(self) -> list[Finding]:
        return list(self)

    @property
    def errors(self) -> list[Finding]:
        return checks.errors_in(self)


def _is_hopeless(checked: CheckedExperiment, target: Target) -> bool:
    """Tells whether the weights and the optimizer's state alone are certainly too large."""
    try:
        return state_bytes(workload_of(checked.spec, checked.figures)) > target.chip.usable_bytes
    except InputError:
        return False


def _from_the_program(entry: Entry, checked: CheckedExperiment, target: Target) -> list[Finding]:
    from paxml_exps.api.compiling import verdict  # these are slow to import, for a mere look
    from paxml_exps.compiler import child
    from paxml_exps.compiler.reports import KernelError

    try:
        compiled, _ = child.compile_for(entry, target, memory_only=True)
    except KernelError as problem:
        return [error(None, str(problem))]
    found = [error(None, refusal) for refusal in compiled.kernel_refusals]
    if compiled.is_close or not compiled.fits:
        said = f"By the {compiled.basis}: {verdict(checked.spec, target, compiled)}"
        finding = warning if compiled.fits else error
        found.append(finding(advice.DEVICE_MEMORY, said.replace("\n", " ")))
    return found


def on_target(
    entry: Entry, checked: CheckedExperiment, target: Target, *, it_fits: bool = False
) -> list[Finding]:
    """The formulas of `plan` answer at once. Where they leave a doubt, the real program decides.

    With `it_fits`, the user vouches for the memory.
    """
    found = list(advice.findings(checked, target))
    certain = [each for each in found if each.attribute not in (advice.DEVICE_MEMORY, None)]
    if it_fits:
        return [each for each in certain if each.attribute != advice.HOST_MEMORY]
    figures = checked.figures
    is_moot = checks.errors_in([*checked.findings, *certain]) or os.environ.get(FORMULAS_ONLY)
    if certain == found or is_moot or _is_hopeless(checked, target):
        return found
    if figures and figures.mesh and figures.global_batch is None:
        return found
    try:
        return certain + _from_the_program(entry, checked, target)
    except ExpsError as problem:
        return [*found, warning(None, f"Its real program was not checked. {problem}")]


def check(entry: Entry, target: str | None = None, slices: int | None = None) -> Findings:
    if slices and not target:
        raise InputError("--slices needs a --target, such as v5p-128.")
    noted = list[str]()
    with storage.briefly(), notes.listening(noted.append):
        if entry.imported or entry.spec.attributes.get("BRANCH_FROM"):
            from paxml_exps.lookup.stored_run import with_parents_data  # which is slow to import

            with contextlib.suppress(ExpsError):  # a parent that is missing is a finding below
                entry = with_parents_data(entry)
        entry = entry if target is None else targets.spread(entry, target, slices)
        checked = entry.examine()
        found = [*checked.findings]
        found += paths.data_in_effect(entry)
        if raw := lacking_a_store(entry.spec):
            notes.note(
                f"The run will first tokenize {raw.data} into a token store in the cache, with "
                f"the tokenizer {raw.tokenizer}."
            )
        if not checks.errors_in(checked.findings):
            found += paths.path_findings(checked)
            unfit = [*fitting.adapters_findings(checked.spec)]
            found += unfit or fitting.initial_weights_findings(entry, checked)
            found += fitting.frozen_weights_findings(checked.spec)
        for said in entry.consequences() if entry.tuned else ():
            notes.note(said)
        for note in filter(None, (overruled.summary(checked.spec), checked.budget)):
            notes.note(str(note))
        for supply in checked.supplies if checked.spec.is_mixture else ():
            notes.note(str(supply))
    if target is not None:
        found += on_target(entry, checked, targets.chosen(target, slices, checked.figures))
    result = Findings(checks.errors_first(found))
    result.notes, result.budget = tuple(noted), checked.budget
    return result


def report(findings: Iterable[Finding]) -> None:
    """Raises the errors among them, and notes the rest."""
    checks.require_no_errors(findings := list(findings))
    for finding in findings:
        notes.note(finding.message)
