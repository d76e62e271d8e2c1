"""The rules that an experiment is held to, before anything is built.

An error is something that Pax would fail on, or that would make a number silently wrong.
Whatever Pax runs correctly is at most a warning, though some warnings stop a launcher.
"""

from collections.abc import Callable, Iterable

from paxml_exps.catalog.budgets import outcome
from paxml_exps.catalog.checks import (
    benchmark,
    chats,
    data,
    effect,
    layout,
    learning,
    mixture,
    model,
    optimizer,
    overruled,
    precision,
    preconditioner,
    run,
    settings,
    weights,
)
from paxml_exps.catalog.spec import Spec
from paxml_exps.catalog.terms.finding import (
    Finding,
    Severity,
    at_launch,
    errors_first,
    errors_in,
    require_no_errors,
)

__all__ = [
    "Finding",
    "Severity",
    "at_launch",
    "check",
    "check_structure",
    "errors_first",
    "errors_in",
    "require_no_errors",
]

Rule = Callable[[Spec], Iterable[Finding]]

# A round runs only if those before it found no error, since it computes with what they check.
_ROUNDS: tuple[tuple[Rule, ...], ...] = (
    (settings.types,),
    (layout.mesh_rank, layout.mesh_size, model.heads, model.positions, model.mlp_widths),
    (outcome.structure,),
    (layout.batch, layout.stages, model.key_heads, optimizer.weight_type, mixture.structure),
    (
        layout.microbatches,
        layout.padding,
        layout.sequence_axis,
        model.kinds,
        model.stages_alike,
        optimizer.schedule_order,
    ),
)
_ON_A_SOUND_ONE: tuple[Rule, ...] = (
    *(data.tokenizer, optimizer.run_length, optimizer.rates, optimizer.mlperf_rules, effect.idle),
    *(
        weights.of_kinds,
        weights.base,
        preconditioner.coverage,
        learning.degenerate,
        precision.activations,
        run.controls,
        run.start,
        data.store_tokenizer,
        mixture.stores,
        chats.stores,
        benchmark.llama_rules,
        mixture.late_weights,
        mixture.boundaries,
    ),
)


def _found_by(rules: Iterable[Rule], spec: Spec) -> list[Finding]:
    return [outcome.explained(finding, spec) for rule in rules for finding in rule(spec)]


def check_structure(spec: Spec) -> list[Finding]:
    """Without an error here, the experiment's configs can be built and its figures derived."""
    findings: list[Finding] = []
    for rules in _ROUNDS:
        findings += _found_by(rules, spec)
        if errors_in(findings):
            break
    return findings


def check(spec: Spec, structure: list[Finding] | None = None) -> list[Finding]:
    """Everything that the attributes show, errors first. It can reuse `check_structure`'s."""
    findings = check_structure(spec) if structure is None else [*structure]
    if not errors_in(findings):
        findings += [*_found_by(_ON_A_SOUND_ONE, spec), *outcome.rivals(spec)]
    findings += overruled.by_code(spec)
    unknown = list(settings.unknown(spec))
    named = {finding.attribute for finding in unknown}
    return errors_first([*unknown, *(f for f in findings if f.attribute not in named)])
