"""What a budget became, and what is wrong with one."""

import dataclasses
from collections.abc import Iterator

from paxml_exps.catalog.attributes.budget import BATCH_TOKENS, BUDGETS, TRAIN_TOKENS, tokens_in
from paxml_exps.catalog.budgets.batch import OF_THE_BATCH, PASSES
from paxml_exps.catalog.budgets.following import EPOCHS, POINTS
from paxml_exps.catalog.mesh import accumulation_steps, global_batch
from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, warning


def _against(tokens: int, asked: int | None, name: str) -> str:
    if asked in (None, tokens):
        return ""
    share = abs(tokens - asked) / asked
    size = f"{share:.2%}" if share >= 1e-4 else "under 0.01%"
    return f" That is {size} {'more' if tokens > asked else 'less'} than {name} ({asked:,})."


@dataclasses.dataclass(frozen=True)
class Budget:
    """What was asked, and what will be trained. It is `budget` in JSON."""

    asked_tokens: int | None
    asked_batch_tokens: int | None
    tokens: int | None  # None while epochs that are not counted yet decide it
    batch_tokens: int
    steps: int | None
    global_batch: int
    passes: int
    is_exact: bool

    def __str__(self) -> str:
        said = f"A step has {self.batch_tokens:,} tokens, in {self.global_batch:,} sequence(s)."
        said += _against(self.batch_tokens, self.asked_batch_tokens, BATCH_TOKENS)
        if self.tokens is None:
            return said
        said += f" The run has {self.tokens:,} tokens, in {self.steps:,} step(s)."
        return said + _against(self.tokens, self.asked_tokens, TRAIN_TOKENS)


def budget_of(
    spec: Spec, counted_steps: int | None = None, *, asked_by: Spec | None = None
) -> Budget | None:
    """Returns None for an experiment without a budget.

    `counted_steps` are those of its epochs. `asked_by` has the user's budget, if that was replaced.
    """
    asked, asked_batch = (tokens_in((asked_by or spec).attributes.get(name)) for name in BUDGETS)
    if not (asked or asked_batch) or spec.derivation.problem:
        return None
    a, batch = spec.values, global_batch(spec.values) or 0
    steps, a_step = counted_steps if spec.epochs else int(a.NUM_TRAIN_STEPS), batch * a.MAX_SEQ_LEN
    tokens = steps and steps * a_step
    is_exact = asked in (None, tokens) and asked_batch in (None, a_step)
    return Budget(asked, asked_batch, tokens, a_step, steps, batch, accumulation_steps(a), is_exact)


def structure(spec: Spec) -> Iterator[Finding]:
    if spec.has(Trait.UPSTREAM) and (name := next(filter(spec.attributes.get, BUDGETS), None)):
        yield error(name, f"Pax's own classes cannot follow {name}. Build on paxml_exps.params.")
    elif problem := spec.derivation.problem:
        yield error(problem.split()[0], problem)


def _moves_schedule(spec: Spec) -> bool:
    return not POINTS.isdisjoint(spec.derivation.values)


def idle(spec: Spec) -> dict[str, str]:
    """Says why, for each attribute that a budget overrules, and for a budget that is overruled."""
    derived, found = spec.derivation, dict[str, str]()
    if passes := derived.values.get(PASSES):
        found[PASSES] = (
            f"{BATCH_TOKENS} takes {passes}. Remove it. For smaller passes, lower "
            "PERCORE_BATCH_SIZE."
        )
    if derived.steps and STEPS not in derived.values and not _moves_schedule(spec):
        found[TRAIN_TOKENS] = _ended_otherwise(spec)
    return found


def _ended_otherwise(spec: Spec) -> str:
    name = EPOCHS if spec.epochs else STEPS
    return (
        f"it takes {spec.derivation.steps:,} steps, but {name} ({spec.attributes.get(name)}) ends "
        f"the run. To train on all of it, leave out {name}{' and --steps' * (name == STEPS)}."
    )


def rivals(spec: Spec) -> Iterator[Finding]:
    """Warns where a budget and a value that was stated with it, or after it, disagree."""
    if not (stated := spec.statements):
        return
    derived, get = stated.derivation, spec.attributes.get
    if (
        derived.steps
        and STEPS not in derived.values
        and (spec.epochs or get(STEPS) != derived.steps)
    ):
        effect = "sets only the schedule" if _moves_schedule(spec) else "has no effect"
        said = f"{TRAIN_TOKENS} ({get(TRAIN_TOKENS)}) {effect}: {_ended_otherwise(spec)}"
        yield warning(TRAIN_TOKENS, said)
    is_later = stated.level(PASSES) >= stated.level(BATCH_TOKENS)
    if is_later and (passes := derived.values.get(PASSES)) and passes != stated.values[PASSES]:
        said = f"{PASSES} ({stated.values[PASSES]}) has no effect: {idle(spec)[PASSES]}"
        yield warning(PASSES, said)


def explained(finding: Finding, spec: Spec) -> Finding:
    """Adds the cause to a finding about a part of the batch that the user did not choose."""
    name = finding.attribute
    if name not in OF_THE_BATCH or name not in spec.derivation.values:
        return finding
    said = f" Here {BATCH_TOKENS} decides {name}, so change {BATCH_TOKENS} instead."
    return dataclasses.replace(finding, message=finding.message + said)
