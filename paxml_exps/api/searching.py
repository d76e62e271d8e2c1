"""Ranking the layouts of an experiment, and compiling the best of them."""

import dataclasses
from typing import Any

from paxml_exps import notes, secrecy
from paxml_exps.api import targets
from paxml_exps.api.planning import (
    Estimated,
    cost_of,
    cost_range_of,
    for_estimates,
    require_price,
)
from paxml_exps.api.results import BESIDE_JSON, with_notes
from paxml_exps.catalog import checks
from paxml_exps.catalog.attributes.budget import BATCH_TOKENS, tokens_in
from paxml_exps.catalog.budgets.batch import batches_near
from paxml_exps.catalog.budgets.outcome import Budget, budget_of
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.compiler.reports import Compiled
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice, emit
from paxml_exps.planning import search as layouts
from paxml_exps.planning.estimate import Estimate, basis_of, range_of
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.search import CHOICES, SHORTLIST, Candidate
from paxml_exps.planning.workload import Workload, workload_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankedLayout(Estimated):
    ici_mesh: list[int]
    dcn_mesh: list[int]
    mesh_axes: dict[str, int]
    global_batch: int
    overrides: dict[str, object]
    adds_pipeline: bool
    compiled: dict[str, int | bool] | None  # `hbm_bytes` and `fits`, as the compiler found them
    compiler_error: str | None
    estimate: Estimate = dataclasses.field(repr=False, metadata=BESIDE_JSON)
    report: Compiled | None = dataclasses.field(repr=False, metadata=BESIDE_JSON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(RankedLayout, targets.OnTarget):
    """Its own fields are the best layout's. Unless that `fits`, `problem` says why."""

    capacity_bytes: int
    basis: str
    cost: float | None
    cost_range: list[float] | None
    days_range: list[float]
    budget: Budget | None  # in the best layout
    subclass: str | None  # the source of a class with the best layout
    candidates: list[RankedLayout] = dataclasses.field(repr=False)
    problem: str | None = dataclasses.field(metadata=BESIDE_JSON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PipelinedEntry(Entry):
    """An experiment with Pipelined put first among its bases."""

    plain: Entry

    @property
    def key(self) -> list[object] | None:
        return self.plain.key and [*self.plain.key, "pipelined", dict(self.overrides)]

    def real_class(self) -> type:
        from paxml_exps.recipes.architectures import Pipelined

        cls = self.plain.real_class()
        return type(cls)(cls.__name__, (Pipelined, cls), {"__module__": cls.__module__})


@dataclasses.dataclass
class Ranked:
    candidate: Candidate
    entry: Entry
    compiled: Compiled | None = None
    failure: str | None = None  # of the compiler, for a reason other than HBM

    @classmethod
    def of(cls, candidate: Candidate, entry: Entry) -> "Ranked":
        overrides = {**entry.overrides, **candidate.changes}
        if not candidate.adds_pipeline:
            return cls(candidate, dataclasses.replace(entry, overrides=overrides))
        staged = candidate.applied_to(entry.base)
        return cls(candidate, _PipelinedEntry(staged, entry.module, overrides, plain=entry))

    @property
    def fits(self) -> bool:
        return not self.failure and (self.compiled or self.candidate.estimate).fits

    def verify(self, target: Target) -> None:
        from paxml_exps.compiler.child import compile_for

        try:
            self.compiled, _ = compile_for(self.entry, target)
        except InputError:
            raise
        except ExpsError as problem:
            self.failure = str(problem)
            notes.note(self.failure)

    def record(self) -> dict[str, Any]:
        """Returns the fields of a RankedLayout."""
        estimate, found = self.candidate.estimate, self.compiled
        work, mesh = estimate.work, estimate.work.layout.mesh
        return {
            "ici_mesh": list(mesh.ici),
            "dcn_mesh": list(mesh.dcn),
            "mesh_axes": mesh.sizes,
            "global_batch": work.batch,
            "overrides": secrecy.withheld(self.entry.overrides),
            "adds_pipeline": self.candidate.adds_pipeline,
            **estimate.flat(),
            "fits": self.fits,
            "compiled": found and {"hbm_bytes": found.hbm_bytes, "fits": found.fits},
            "compiler_error": self.failure,
            "estimate": estimate,
            "report": found,
        }


def _note_other_checkpoints(examined: CheckedExperiment, best: Ranked) -> None:
    before = workload_of(examined.spec, examined.figures).layout
    shapes = [
        (layout.scanned, layout.pipeline and (layout.pipeline.stages, layout.pipeline.repeats))
        for layout in (before, best.candidate.estimate.work.layout)
    ]
    if shapes[0] != shapes[1]:
        notes.note("The best layout stacks its layers anew, so old checkpoints do not load.")


def _no_winner(best: Ranked, target: Target, verify: int) -> str:
    if verify and best.candidate.estimate.fits:
        return f"The compiler accepted none of the best {verify}. Raise --verify."
    return (
        f"No layout fits {target}: the smallest needs about "
        f"{advice.gib(best.candidate.estimate.hbm_bytes)} a device, of "
        f"{advice.gib(target.chip.usable_bytes)}. Use a larger slice, or more --slices."
    )


def _ranking(entry: Entry, spec: Spec, work: Workload, target: Target) -> list[Ranked]:
    """A class with code of its own is built as the winner, to see that it follows the layout."""
    fixed: set[str] = set()
    while True:
        ranking = [Ranked.of(each, entry) for each in layouts.search(spec, work, target, fixed)]
        if not spec.has(Trait.CUSTOM):
            return ranking
        best, winner = ranking[0].candidate, ranking[0].entry.examine()
        if errors := checks.errors_in(winner.findings):
            raise InputError(f"{spec.name} does not build in the best layout. {errors[0].message}")
        planned, built = best.applied_to(spec).attributes, winner.spec.attributes
        unfollowed = {n for n in (*CHOICES, *best.changes) if built.get(n) != planned.get(n)}
        if not unfollowed:
            return ranking
        names = ", ".join(sorted(unfollowed))
        if unfollowed & fixed or unfollowed - CHOICES:
            raise InputError(
                f"--search has to vary {names}, which the code of {spec.name} overrules. "
                "Make the code follow its attributes."
            )
        notes.note(f"The code of {spec.name} decides {names}, so the search does not.")
        fixed |= unfollowed


def _with_batch_for(entry: Entry, target: Target) -> Entry:
    """Rounds BATCH_TOKENS for the slice that is searched, and not for the class's own mesh."""
    asked = tokens_in(entry.spec.attributes.get(BATCH_TOKENS))
    if not (asked and (figures := entry.examine().figures) and (length := figures.seq_len)):
        return entry
    tokens = next(batches_near(asked / length, target.devices), 0) * length
    if tokens in (0, asked):
        return entry
    notes.note(f"{BATCH_TOKENS} ({asked:,}) becomes {tokens:,}, which {target} shares better.")
    return entry.with_values({BATCH_TOKENS: tokens})


@with_notes
def search(
    entry: Entry,
    target: str,
    slices: int | None = None,
    verify: int = 0,
    price: float | None = None,
) -> Search:
    require_price(price)
    if not 0 <= verify <= SHORTLIST:
        raise InputError(f"A search verifies up to {SHORTLIST} layouts, not {verify}.")
    entry = targets.spread(entry, target, slices)
    where = targets.chosen(target, slices, None)  # the declared slices are up for change too
    asked = entry.spec
    checked = for_estimates(entry := _with_batch_for(entry, where))
    work = workload_of(checked.spec, checked.figures)
    ranking = _ranking(entry, checked.spec, work, where)
    if verify:
        for each in ranking[:verify]:
            each.verify(where)
        # Those that the compiler accepted come first, and those that it refused last.
        ranking.sort(key=lambda each: (not each.fits, each.compiled is None))
    best, source = ranking[0], None
    if has_winner := best.fits and (not verify or best.compiled is not None):
        adds_pipeline = best.candidate.adds_pipeline
        stated = {k: v for k, v in best.entry.overrides.items() if not secrecy.is_secret(k, v)}
        source = emit.subclass(entry.base, where, stated, adds_pipeline=adds_pipeline)
        _note_other_checkpoints(checked, best)
    fields = best.record()
    fields["fits"] = has_winner
    return Search(
        **targets.identity(entry, where),
        **fields,
        capacity_bytes=where.chip.usable_bytes,
        basis=basis_of(best.candidate.estimate.work),
        cost=cost_of(best.candidate.estimate.chip_hours, price),
        cost_range=cost_range_of(best.candidate.estimate.chip_hours, price),
        days_range=range_of(best.candidate.estimate.days),
        budget=budget_of(best.candidate.applied_to(checked.spec), work.steps, asked_by=asked),
        subclass=source,
        candidates=[RankedLayout(**each.record()) for each in ranking],
        problem=None if has_winner else _no_winner(best, where, verify),
    )
