"""From a NAME on the command line to an experiment. Pax is imported only where no cache helps."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paxml_exps import notes
from paxml_exps.catalog import checks, figures, index, inputs, names, overrides
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.overrides import Data, Path
from paxml_exps.catalog.schedule import PREFIXES
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import warning
from paxml_exps.errors import InputError
from paxml_exps.formats import imported
from paxml_exps.lookup import fine_tuning, memo

if TYPE_CHECKING:
    from paxml_exps.training.experiment import Experiment

ENTRY_POINTS = "paxml_exps.experiments"
_UNPROTECTED = warning(
    None,
    "It is built on Pax's own classes, so plain paxml.main runs it without these checks, full "
    "validation or metrics.jsonl. Use `paxml-exps run`, or build on paxml_exps.params.",
)


def _importable(module: str) -> bool:
    top = module.partition(".")[0]
    if not all(part.isidentifier() for part in module.split(".")):
        return False
    here = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
    return bool(here or importlib.util.find_spec(top))


def _module_name(given: str) -> str:
    """Also takes a file below the current folder, as a shell completes it."""
    name = given
    if given.endswith(".py") or os.sep in given:
        name = os.path.relpath(given).removesuffix(".py").replace(os.sep, ".")
    if not _importable(name):
        raise InputError(
            f"There is no module {given} in {os.getcwd()} or on the Python path. Run this from "
            "the folder that holds it, or add that folder to PYTHONPATH."
        )
    return name


@contextlib.contextmanager
def quiet_pax() -> Iterator[None]:
    """Hides what Pax prints while it is imported and called."""
    from paxml_exps.stack.state import require_pax
    from paxml_exps.training import environment
    from paxml_exps.training.tracking import log_capture

    require_pax()
    environment.keep_off_metadata_server(*sys.argv)
    with log_capture.capture_log():
        yield


def _specs_in(module: str) -> list[Spec]:
    question = ["specs", module]
    if (answer := memo.recall(question)) is None:
        with quiet_pax():
            from paxml_exps.lookup import modules

            answer = [spec.to_json() for spec in modules.specs_registered_by(module)]
            memo.remember(question, answer, modules.sources())
    return [Spec.from_json(row) for row in answer]


@dataclasses.dataclass(frozen=True)
class Entry:
    """An experiment, the module to import for it, and the user's overrides."""

    base: Spec
    module: str
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    imported: Mapping[str, object] = dataclasses.field(default_factory=dict)  # from `hf import`
    config: str | None = None  # the config.json that it stands for, which gave `imported`
    tuning: fine_tuning.Tuning | None = None  # of an import. Its choices are among `imported`
    made_by: str = "hf import"  # the command that made the folder which gave `imported`

    @property
    def name(self) -> str:
        return self.config or self.base.name

    @property
    def spec(self) -> Spec:
        """Properties of a CUSTOM experiment are as they were before the overrides."""
        return self.base.overridden(self.overrides)

    def with_assignments(self, assignments: Sequence[str]) -> "Entry":
        parsed = overrides.parse(assignments, self.base)
        entry = self.with_values(parsed)
        for stale in overrides.left_behind(self.base, parsed, following=entry.tuned):
            notes.note(stale)
        return entry

    def with_values(self, values: Mapping[str, object]) -> "Entry":
        """Applies overrides, and fits an import's defaults for fine-tuning to them."""
        if not (before := self.tuning):
            return dataclasses.replace(self, overrides={**self.overrides, **values})

        def plain(given: Mapping[str, object]) -> dict[str, object]:
            own = {name: value for name, value in given.items() if name not in before.chosen}
            return {**before.of_import, **own}

        overrides = {**plain(self.overrides), **values}
        tuning = dataclasses.replace(before, stated=before.stated.union(values))
        chosen = fine_tuning.defaults(self.base.overridden(overrides), tuning)
        # A value that a caller has put in place of a default stays.
        replaced = {
            n: self.overrides[n] for n, v in before.chosen.items() if self.overrides[n] != v
        }
        return dataclasses.replace(
            self,
            overrides={**overrides, **chosen, **replaced, **values},
            imported=plain(self.imported) | chosen,
            tuning=dataclasses.replace(tuning, chosen=chosen),
        )

    def keeping(self, attributes: Mapping[str, object]) -> "Entry":
        """Takes the defaults for fine-tuning from the attributes of a run that it goes on from."""
        tuning = self.tuning and dataclasses.replace(self.tuning, kept=attributes)
        return dataclasses.replace(self, tuning=tuning).with_values({})

    def meant_for(self, accelerators: fine_tuning.Accelerators) -> "Entry":
        """Fits the defaults for fine-tuning to these devices, now and after later overrides."""
        tuning = self.tuning and dataclasses.replace(self.tuning, accelerators=accelerators)
        return dataclasses.replace(self, tuning=tuning).with_values({})

    @property
    def tuned(self) -> Mapping[str, object]:
        """Returns the defaults for fine-tuning that are in effect."""
        return self.tuning.chosen if self.tuning else {}

    def with_options(
        self,
        sets: Sequence[str] = (),
        data: Data | None = None,
        tokenizer: Path | None = None,
        steps: int | None = None,
    ) -> "Entry":
        """Applies `--set`, and the flags that stand for attributes."""
        return self.with_assignments(overrides.assignments(self.base, sets, data, tokenizer, steps))

    def consequences(self) -> list[str]:
        """Says how the user's overrides move the batch, the rate and the warm-up."""
        if self.tuning and self.tuned:
            return [self.tuning.summary()]
        if self.overrides == self.imported:
            return []
        named = dataclasses.replace(self, overrides=self.imported)
        before, after = (entry.examine().figures for entry in (named, self))
        return figures.training_changes(before, after) if before and after else []

    def why_uncached(self) -> str | None:
        sources = memo.sources_of(["specs", self.module])
        if sources is None or sources.unproven is None:
            return None
        return (
            f"{self.module} is imported anew for every command, since nothing shows that the "
            f"result of {sources.unproven} stays the same."
        )

    @property
    def key(self) -> list[object] | None:
        """Returns what answers about it are cached under, or None if they cannot be cached."""
        return [self.module, self.base.path, dict(self.overrides)]

    def real_class(self) -> type:
        """Returns the class without the overrides. Call it where Pax may print."""
        from paxml_exps.lookup import modules

        modules.import_module(self.module)
        return modules.experiment_class(self.base.path)

    def load(self, **methods: Callable[..., object]) -> "Experiment":
        """Returns an instance of the real class. Call it where Pax may print."""
        from paxml_exps.recipes.variants import variant

        return variant(self.real_class(), self.overrides, **methods)()

    @contextlib.contextmanager
    def inspected(self) -> Iterator["Experiment"]:
        """Yields an instance of the real class, for looking at."""
        with quiet_pax():
            yield self.load()

    def config_fields(self) -> dict[str, str]:
        with self.inspected() as experiment:
            from paxml_exps.inspection.config_text import config_fields

            return config_fields(experiment)

    def _built(self) -> CheckedExperiment:
        chosen = [os.environ.get(variable) for variable in inputs.VARIABLES.values()]
        question = ["examine", self.key, chosen]
        if not self.key or (answer := memo.recall(question)) is None:
            with quiet_pax():
                from paxml_exps.lookup import examine, modules

                answer = examine.examine(self.real_class(), self.overrides).to_json()
                if self.key and answer["figures"]:  # a failure may have causes beyond the sources
                    memo.remember(question, answer, modules.sources())
        return CheckedExperiment.from_json(answer)

    def examine(self) -> CheckedExperiment:
        return self._examined().with_epochs_counted().with_repeats_counted()

    def _examined(self) -> CheckedExperiment:
        if not self.spec.has_own_code:
            return CheckedExperiment.by_formula(self.spec)
        built = self._built()
        findings = [*checks.check(built.spec), *built.findings]
        if not self.base.has(Trait.PROTECTED):
            findings.append(_UNPROTECTED)
        return dataclasses.replace(built, findings=checks.errors_first(dict.fromkeys(findings)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassEntry(Entry):
    """A class that was handed over, and that need be in no file or registry."""

    cls: type

    @property
    def key(self) -> None:
        return None

    def real_class(self) -> type:
        return self.cls


class Catalog:
    """The built-in experiments, those of installed packages, and those of `--module`."""

    def __init__(self, modules: Sequence[str] | None = None) -> None:
        modules = [modules] if isinstance(modules, str) else modules
        self.built_in = {s.path: Entry(s, s.path.rpartition(".")[0]) for s in index.built_in()}
        self.users: dict[str, Entry] = {}
        self.given_modules = [_module_name(module) for module in modules or ()]
        for module in self.given_modules:
            if not self._add(module) and not module.startswith("paxml_exps."):
                raise InputError(
                    f"{module} registers no experiment. Put @experiment_registry.register "
                    "(from paxml import experiment_registry) above each class."
                )
        self.given = dict(self.users)  # those of `--module` alone
        for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
            try:
                self._add(point.module)
            except InputError as problem:  # one broken package must not block the others
                notes.note(f"The experiments of {point.name} are left out. {problem}")

    def _add(self, module: str) -> bool:
        specs = _specs_in(module)
        self.users.update({spec.path: Entry(spec, module) for spec in specs})
        return bool(specs)

    @property
    def entries(self) -> list[Entry]:
        return [*self.built_in.values(), *self.users.values()]

    def _of_class(self, cls: type) -> Entry:
        if entry := self.built_in.get(f"{cls.__module__}.{cls.__name__}"):
            return entry
        with quiet_pax():
            from paxml_exps.lookup import modules

            return ClassEntry(modules.spec_of(cls), cls.__module__, cls=cls)

    def _of_config(self, name: str) -> Entry | None:
        from paxml_exps.exchange.hf import config_experiment

        if (config := config_experiment.config_at(name)) is None:
            return None
        spec, changes = config_experiment.experiment_for(config, name)
        return Entry(spec, self.built_in[spec.path].module, changes, changes, config=name)

    def find(self, name: str | type, assignments: Sequence[str] | None = None) -> Entry:
        if isinstance(name, type):
            return self._of_class(name).with_assignments(assignments or ())
        if record := imported.read(name):
            entry = self.find(record.experiment)
            now, wanted = entry.base.attributes, imported.attributes(record, name)
            changes = {key: value for key, value in wanted.items() if now.get(key, value) != value}
            positions = record.imported.positions if record.imported else record.initial_positions
            can_tune = entry.base.has(Trait.TRANSFORMER) and wanted.get("LR_SCHEDULE") in PREFIXES
            tuning = fine_tuning.Tuning(changes, positions) if can_tune else None
            entry = dataclasses.replace(entry, overrides=changes, imported=changes, tuning=tuning)
            entry = dataclasses.replace(entry, made_by="average") if record.averaged else entry
            return entry.with_assignments(assignments or ())
        known = {**self.built_in, **self.users}
        module = name.rpartition(".")[0]
        is_known = any(f".{path}".endswith(f".{name}") for path in known)
        if not is_known and (model := self._of_config(name)):
            return model.with_assignments(assignments or ())
        if not is_known and not module.startswith("paxml_exps.") and _importable(module):
            self._add(module)  # a full name says where it is
        path = names.resolve(name, users=list(self.users), built_in=list(self.built_in))
        return (self.users.get(path) or self.built_in[path]).with_assignments(assignments or ())
