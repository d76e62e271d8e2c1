"""`paxml-exps plan --search`: ranking layouts, compiling the best, and printing the winner."""

import dataclasses
from typing import Any

from paxml_exps.catalog import checks
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.cli import output, targets
from paxml_exps.compiler.reports import Compiled
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice, emit
from paxml_exps.planning.estimate import basis_of
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.search import CHOICES, Candidate, search
from paxml_exps.planning.workload import Workload, workload_of

_SHOWN = 10


class _PipelinedEntry(Entry):
    """An experiment with Pipelined put first among its bases."""

    def load(self, **methods: Any) -> Any:
        from paxml_exps.lookup import modules
        from paxml_exps.recipes.architectures import Pipelined
        from paxml_exps.recipes.variants import variant

        modules.import_module(self.module)
        cls = modules.experiment_class(self.base.path)
        staged = type(cls)(cls.__name__, (Pipelined, cls), {"__module__": cls.__module__})
        return variant(staged, self.overrides, **methods)()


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
        return cls(
            candidate, _PipelinedEntry(candidate.applied_to(entry.base), entry.module, overrides)
        )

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
            output.note(self.failure)

    def record(self) -> dict[str, Any]:
        estimate, found = self.candidate.estimate, self.compiled
        work, mesh = estimate.work, estimate.work.layout.mesh
        return {
            "ici_mesh": list(mesh.ici),
            "dcn_mesh": list(mesh.dcn),
            "global_batch": work.batch,
            "overrides": dict(self.entry.overrides),
            "adds_pipeline": self.candidate.adds_pipeline,
            **estimate.flat(),
            "fits": self.fits,
            "compiled": found and {"hbm_bytes": found.hbm_bytes, "fits": found.fits},
            "compiler_error": self.failure,
        }

    def row(self) -> list[str]:
        estimate, found = self.candidate.estimate, self.compiled
        layout, pipeline = estimate.work.layout, estimate.work.layout.pipeline
        ici, dcn = ("x".join(map(str, shape)) for shape in (layout.mesh.ici, layout.mesh.dcn))
        said = "failed" if self.failure else ""
        if found:
            said = advice.gib(found.peak_bytes) + ("" if found.fits else ", out of memory")
        return [
            f"{ici} * {dcn} DCN" if estimate.target.slices > 1 else ici,
            f"{pipeline.microbatches} x {pipeline.repeats} repeat(s)" if pipeline else "-",
            str(layout.passes),
            layout.remat,
            "flash" if layout.flash else "plain",
            output.count(layout.loss_chunk),
            advice.gib(estimate.hbm_bytes),
            f"{estimate.step_seconds:.3g} s",
            f"{estimate.mfu:.1%}",
            said,
        ]


def _print_ranking(ranking: list[Ranked], verify: int) -> None:
    header = ["Mesh", "Microbatches", "Passes", "Remat", "Attention", "Loss chunk", "HBM", "Step"]
    header += ["MFU", "Compiler" if verify else ""]
    rows = [each.row() for each in ranking[: max(_SHOWN, verify)]]
    output.print_table(header, rows, right=(2, 5, 6, 7, 8))


def _note_other_checkpoints(examined: CheckedExperiment, best: Ranked) -> None:
    before = workload_of(examined.spec, examined.figures).layout
    shapes = [
        (layout.scanned, layout.pipeline and (layout.pipeline.stages, layout.pipeline.repeats))
        for layout in (before, best.candidate.estimate.work.layout)
    ]
    if shapes[0] != shapes[1]:
        output.note("The best layout stacks its layers anew, so old checkpoints do not load.")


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
        ranking = [Ranked.of(each, entry) for each in search(spec, work, target, fixed)]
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
        output.note(f"The code of {spec.name} decides {names}, so the search does not.")
        fixed |= unfollowed


def run(
    entry: Entry,
    examined: CheckedExperiment,
    target: Target,
    *,
    verify: int,
    emit: bool,
    as_json: bool,
) -> None:
    work = workload_of(examined.spec, examined.figures)
    ranking = _ranking(entry, examined.spec, work, target)
    if verify:
        for each in ranking[:verify]:
            each.verify(target)
        # Those that the compiler accepted come first, and those that it refused last.
        ranking.sort(key=lambda each: (not each.fits, each.compiled is None))
    best, basis = ranking[0], basis_of(work)
    has_winner = best.fits and (not verify or best.compiled is not None)
    source = _source(entry, best, target) if has_winner else None
    if has_winner:
        _note_other_checkpoints(examined, best)
    if as_json:
        records = [each.record() for each in ranking]
        more = {"capacity_bytes": target.chip.usable_bytes, "basis": basis, "subclass": source}
        everything = records[0] | {"fits": has_winner} | more | {"candidates": records}
        output.print_json(targets.identity(entry, target) | everything)
    elif not emit:
        targets.print_heading(entry, target)
        _print_ranking(ranking, verify)
        print(f"\n{basis}")
        if has_winner:
            print(f"\nThe best, as --emit prints it:\n\n{source}")
    elif has_winner:
        print(source)
    if not has_winner:
        raise ExpsError(_no_winner(best, target, verify))


def _source(entry: Entry, best: Ranked, target: Target) -> str:
    adds_pipeline = best.candidate.adds_pipeline
    return emit.subclass(entry.base, target, best.entry.overrides, adds_pipeline=adds_pipeline)
