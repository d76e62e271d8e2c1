"""Finding experiments, and all that can be done with one."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from paxml_exps import notes, secrecy, storage
from paxml_exps.api.arguments import several
from paxml_exps.catalog import names
from paxml_exps.catalog.budgets.outcome import Budget
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks.data import from_environment
from paxml_exps.catalog.corpora.supply import Supply
from paxml_exps.catalog.figures import Figures, FlatFigures
from paxml_exps.catalog.inputs import VARIABLES
from paxml_exps.catalog.overrides import Data, Path, Tokens, as_accepted, as_budget, as_sets
from paxml_exps.catalog.spec import Setting, Spec
from paxml_exps.lookup.entries import Catalog, ClassEntry, Entry

if TYPE_CHECKING:
    from paxml_exps.api.checking import Findings
    from paxml_exps.api.compiling import Compilation
    from paxml_exps.api.launching.launcher import Launched, Launcher
    from paxml_exps.api.megatron import MegatronExport
    from paxml_exps.api.planning import Plan
    from paxml_exps.api.reviewing.coordinates import Coordinates
    from paxml_exps.api.reviewing.differences import Diff
    from paxml_exps.api.runs import Run
    from paxml_exps.api.searching import Search
    from paxml_exps.api.smoking import Smoke
    from paxml_exps.api.sweeping.results import Ladder, Sweep
    from paxml_exps.api.training import Peers
    from paxml_exps.inspection.measure import Weight
    from paxml_exps.sweeps.space import Over
    from paxml_exps.training.tracking.trackers import Tracker


class FoundExperiment(FlatFigures):
    """An experiment with its overrides. Reading a figure raises InputError if it has errors."""

    def __init__(
        self, entry: Entry, noted: Sequence[str] = (), modules: Sequence[str] = ()
    ) -> None:
        self.entry, self._noted, self._modules = entry, tuple(noted), several(modules)
        self.name, self.path, self.summary = entry.name, entry.base.path, entry.base.summary

    def __repr__(self) -> str:
        shown = secrecy.withheld(self.entry.overrides)
        overrides = "".join(f", {key}={value!r}" for key, value in shown.items())
        return f"find({self.name!r}{overrides})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name not in FlatFigures.__annotations__:
                raise AttributeError(f"An experiment has no {name!r}.")
            whole = dict.fromkeys(("active_params", "trainable_params"), self.figures.params)
            return (whole | self.figures.flat())[name]

    @functools.cached_property
    def checked(self) -> CheckedExperiment:
        with storage.briefly():
            return self.entry.examine()

    @property
    def figures(self) -> Figures:
        return self.checked.require_figures()

    @property
    def spec(self) -> Spec:
        """Adds the values that variables choose, and tells an import's values from the user's."""
        spec, entry = self.checked.spec, self.entry
        settings = dict(spec.settings)
        for name in spec.overrides:
            if name in entry.imported and entry.imported[name] == entry.overrides[name]:
                origin = "config.json" if entry.config else entry.made_by
                origin = "fine-tuning" if name in entry.tuned else origin
                settings[name] = Setting(settings[name].value, origin)
        for name, value in from_environment(spec).items():
            settings[name] = Setting(value, f"${VARIABLES[name]}")
        return dataclasses.replace(spec, settings=settings)

    @property
    def attributes(self) -> dict[str, object]:
        return self.spec.attributes

    @property
    def set_by(self) -> dict[str, str]:
        return {name: setting.origin for name, setting in self.spec.settings.items()}

    @property
    def overruled(self) -> dict[str, object]:
        """Returns what the class states, where its own code builds something else."""
        return {name: setting.value for name, setting in self.spec.stated.items()}

    @property
    def corpora(self) -> list[Supply]:
        """Returns what each corpus will supply, where they are token stores within reach."""
        return self.checked.supplies

    @property
    def budget(self) -> Budget | None:
        """Returns what its budget in tokens became, if it has one."""
        return self.checked.budget

    @property
    def notes(self) -> tuple[str, ...]:
        """Returns what a reader of its figures should know."""
        said = (*self.checked.notes, *self.entry.consequences(), self.entry.why_uncached())
        return (*self._noted, *filter(None, said))

    def to_json(self) -> dict[str, object]:
        """Returns what `show --json` prints."""
        keys = (
            "name",
            "path",
            "summary",
            *self.figures.flat(),
            "attributes",
            "set_by",
            "overruled",
        )
        built = self.checked.spec.built
        more: dict[str, object] = {
            "built": built and vars(built),
            "corpora": list(map(vars, self.corpora)),
        }
        more["budget"] = self.budget and vars(self.budget)
        return {key: getattr(self, key) for key in keys} | {k: v for k, v in more.items() if v}

    def config(self) -> dict[str, str]:
        """Returns every field of the real task and dataset configs. It imports Pax."""
        return self.entry.config_fields()

    def weights(self) -> "list[Weight]":
        """Returns the names, shapes and sharding of the real model's weights. It imports Pax."""
        with self.entry.inspected() as experiment:
            from paxml_exps.inspection.measure import weights

            return weights(experiment)

    def check(self, target: str | None = None, *, slices: int | None = None) -> "Findings":
        """Finds its mistakes. With `target`, it also checks that it suits that slice and fits."""
        from paxml_exps.api import checking

        return checking.check(self.entry, target, slices)

    def plan(self, target: str, *, slices: int | None = None, price: float | None = None) -> "Plan":
        """Estimates of its memory, speed and cost on a TPU slice."""
        from paxml_exps.api import planning

        return planning.plan(self.entry, target, slices, price)

    def search(
        self, target: str, *, slices: int | None = None, verify: int = 0, price: float | None = None
    ) -> "Search":
        """Ranks other layouts at the same global batch, and compiles the best `verify`."""
        from paxml_exps.api import searching

        return searching.search(self.entry, target, slices, verify, price)

    def compile(
        self,
        target: str,
        *,
        slices: int | None = None,
        memory_only: bool = False,
        no_cache: bool = False,
        profile: bool = False,
    ) -> "Compilation":
        """Compiles a run's programs for a TPU slice, in another process."""
        from paxml_exps.api.compiling import compile_for

        return compile_for(
            self.entry, target, slices, memory_only=memory_only, no_cache=no_cache, profile=profile
        )

    def smoke(self, *, data: Data | None = None, tokenizer: Path | None = None) -> "Smoke":
        """Trains a miniature on virtual CPU devices, in another process."""
        from paxml_exps.api import smoking

        return smoking.smoke(self.entry.with_options((), data, tokenizer))

    def coordinates(self) -> "Coordinates":
        """Checks that no layer's output grows with the model's size, in another process."""
        from paxml_exps.api.reviewing import coordinates

        return coordinates.coordinates(self.entry)

    def run(
        self,
        job_dir: Path | None = None,
        *,
        data: Data | None = None,
        tokenizer: Path | None = None,
        steps: int | None = None,
        tokens: Tokens | None = None,
        batch_tokens: Tokens | None = None,
        branch_from: Path | None = None,
        fresh: bool = False,
        accept_changes: bool = False,
        peers: "Peers | None" = None,
        trackers: "Sequence[Tracker]" = (),
    ) -> "Run":
        """Trains in this process, or resumes."""
        from paxml_exps.api import runs, training
        from paxml_exps.lookup.continuing import continuing

        sets = as_sets({"BRANCH_FROM": branch_from} if branch_from is not None else {})
        sets += as_budget(tokens, batch_tokens) + as_accepted(accept_changes)
        entry = self.entry.with_options(sets, data, tokenizer, steps)
        entry = continuing(entry, job_dir, fresh=fresh)
        given = None if job_dir is None else os.fspath(job_dir)
        folder = storage.absolute(training.job_folder_for(entry, given))
        training.refuse_early(entry)
        training.train(entry, folder, fresh=fresh, peers=peers, trackers=trackers)
        if isinstance(entry, ClassEntry):
            return runs.Run(folder, experiment=entry.cls)
        return runs.Run(folder)

    def launch(
        self,
        launcher: "Launcher",
        job_dir: Path | None = None,
        *,
        data: Data | None = None,
        tokenizer: Path | None = None,
        steps: int | None = None,
        tokens: Tokens | None = None,
        batch_tokens: Tokens | None = None,
        branch_from: Path | None = None,
        accept_changes: bool = False,
        dry_run: bool = False,
    ) -> "Launched":
        """Checks the run, and starts it with a `px.Tpu`, `px.Gke`, `px.Slurm` or `px.Local`."""
        from paxml_exps.api.launching.launcher import launch_entry

        sets = as_sets({"BRANCH_FROM": branch_from} if branch_from is not None else {})
        sets += as_budget(tokens, batch_tokens) + as_accepted(accept_changes)
        entry = self.entry.with_options(sets, data, tokenizer, steps)
        folder = None if job_dir is None else os.fspath(job_dir)
        return launch_entry(launcher, entry, folder, self._modules, dry_run=dry_run)

    def diff(self, other: "FoundExperiment", *, fiddle: bool = False) -> "Diff":
        """Finds the attributes and figures that differ, or with `fiddle` the configs' fields."""
        from paxml_exps.api.reviewing import differences

        return differences.diff(self.entry, other.entry, fiddle=fiddle)

    def export_megatron(
        self, out: Path | None = None, *, steps: int | None = None, **flags: object
    ) -> "MegatronExport":
        """Makes a script that trains the same model with Megatron-LM, and writes it to `out`."""
        from paxml_exps.api.megatron import export_megatron

        file = None if out is None else os.fspath(out)
        return export_megatron(self.entry.with_options(steps=steps), file, flags)

    def sweep(
        self,
        job_dir: Path | None = None,
        *,
        over: "Over | None" = None,
        trials: int | None = None,
        seed: int = 0,
        halve_at: Sequence[int] = (),
        data: Data | None = None,
        tokenizer: Path | None = None,
        steps: int | None = None,
        accept_changes: bool = False,
        **flags: Any,
    ) -> "Sweep":
        """Checks, trains and ranks a trial for each point. It takes the other flags too."""
        from paxml_exps.api.sweeping import options, studies

        entry = self.entry.with_options(as_accepted(accept_changes), data, tokenizer, steps)
        how = options.TrialOptions(job_dir=job_dir, **flags)
        return studies.sweep(entry, over, how, trials=trials, seed=seed, halve_at=halve_at)

    def ladder(
        self,
        job_dir: Path | None = None,
        *,
        rungs: int | None = None,
        smallest: float | None = None,
        largest: float | None = None,
        data: Data | None = None,
        tokenizer: Path | None = None,
        steps: int | None = None,
        accept_changes: bool = False,
        **flags: Any,
    ) -> "Ladder":
        """Trains smaller versions of it as `sweep` does, and forecasts its loss from theirs."""
        from paxml_exps.api.sweeping import options, studies

        entry = self.entry.with_options(as_accepted(accept_changes), data, tokenizer, steps)
        how = options.TrialOptions(job_dir=job_dir, **flags)
        return studies.ladder(entry, how, rungs=rungs, smallest=smallest, largest=largest)


def experiments(pattern: str = "*", *, modules: Sequence[str] = ()) -> list[FoundExperiment]:
    """Lists the built-in experiments and those of `modules`, by part of a name or by a glob."""
    entries = Catalog(modules).entries
    return [FoundExperiment(entry) for entry in entries if names.matches(entry.base.path, pattern)]


def find(
    name: Path | type,
    /,
    *,
    modules: Sequence[str] = (),
    tokens: Tokens | None = None,
    batch_tokens: Tokens | None = None,
    **overrides: object,
) -> FoundExperiment:
    """Finds an experiment by its name, its class or an imported model's folder."""
    noted = list[str]()
    with notes.listening(noted.append):
        named = name if isinstance(name, type) else os.fspath(name)
        sets = as_sets(overrides) + as_budget(tokens, batch_tokens)
        return FoundExperiment(Catalog(modules).find(named, sets), noted, modules)
