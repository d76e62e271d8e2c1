"""The check that every launcher makes before it starts anything, and the job that passes it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping

from paxml_exps import notes, storage
from paxml_exps.api.checking import report
from paxml_exps.api.training import job_folder_for
from paxml_exps.catalog import inputs, source
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks.finding import error, warning
from paxml_exps.catalog.overrides import Data, as_sets
from paxml_exps.catalog.overrides import assignments as as_assignments
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.launch import shipping
from paxml_exps.launch.job import Job
from paxml_exps.lookup import memo, paths
from paxml_exps.lookup.entries import Catalog, Entry
from paxml_exps.lookup.paths import data_findings
from paxml_exps.lookup.stored_run import with_parents_data

_OF_THE_MACHINE = ("HOME", "USER", "LOGNAME", "PATH", "PWD", "TMPDIR", "HOSTNAME", "JAX_PLATFORMS")
# The scripts' own variables, and those that bash does not pass on as they are set.
_OF_THE_SHELL = r"_[a-z]*|E?UID|PPID|GROUPS|IFS|LINENO|S?RANDOM|SECONDS|SHELLOPTS|BASH(OPTS|PID)"


@dataclasses.dataclass(frozen=True)
class Request:
    """The options that all launchers share."""

    name: str
    job_dir: str | None
    steps: int | None
    data: Data | None
    tokenizer: str | None
    sets: tuple[str, ...]
    modules: tuple[str, ...]
    variables: tuple[str, ...]
    dry_run: bool


@dataclasses.dataclass(frozen=True)
class Launch:
    entry: Entry
    examined: CheckedExperiment
    job: Job
    dry_run: bool
    environment: Mapping[str, str]  # as it was before Pax was imported, which adds to it
    knows_what_is_read: bool
    has_default_folder: bool

    def lacking(self, message: str) -> "Launch":
        """Refuses it. A dry run goes on, to print a script that refuses."""
        if not self.dry_run:
            raise InputError(message)
        notes.note(f"{message} As it is, the script refuses to start.")
        job = dataclasses.replace(self.job, refusals=(*self.job.refusals, message))
        return dataclasses.replace(self, job=job)

    def users_files(self, includes: Iterable[str], *, shares_python: bool) -> shipping.Files:
        if not self.knows_what_is_read:
            notes.note(
                "Your modules may read more than the files and variables that they were seen to "
                "read, which are shipped. Name what else they read with --include and --env."
            )
        return shipping.users_files(self.job, includes, shares_python=shares_python)

    def check_data(self, *, with_our_rights: bool = True) -> None:
        """Also the class's own data, if it is here. If not, only the run's machines may have it.

        A TPU's workers may be allowed more than we are. Its script refuses what is surely absent.
        """
        overrides, data = dict(self.entry.overrides), self.job.spec.attributes.get("DATA")
        corpora = inputs.corpora_in(data if self.job.spec.has(Trait.C4) else None).values()
        if self.job.spec.reads_data and corpora and all(map(os.path.exists, corpora)):
            overrides["DATA"] = data
        if not with_our_rights:
            overrides.pop("TOKENIZER", None)
            for problem in map(inputs.problem_in_bucket, corpora):
                if isinstance(problem, storage.StorageError):
                    notes.note(f"DATA was not checked from this machine. {problem}")
                    return
        report(data_findings(dataclasses.replace(self.entry, overrides=overrides)))

    def check_tokenizer(self, *, sees_our_files: bool) -> None:
        """The one that nobody named, and that the run looks for near its data."""
        places = self.job.tokenizer_places()
        if not places or any(map(os.path.exists, places)):
            return
        message = self.job.missing_tokenizer
        if "://" in places[0]:
            with contextlib.suppress(storage.StorageError):  # `check_data` has spoken of that
                is_known = not inputs.problem_in_bucket(self.job.main_corpus)
                if is_known and not any(storage.at(place).stat() for place in places):
                    raise InputError(message)
            return
        if sees_our_files and os.path.exists(os.path.dirname(places[0]) or "."):
            raise InputError(message)
        notes.note(f"{message} Only this machine's own files were looked at.")

    def check_local_files(self) -> None:
        """For a run that sees the files of this machine."""
        self.check_data()
        self.check_tokenizer(sees_our_files=True)
        for name, path in self.job.named_paths():
            if name == "DATA" or (name == "TOKENIZER" and "://" in path):
                continue
            try:
                storage.at(path).require_usable()
            except storage.MissingError:
                # A job that is ahead in the queue may still write a checkpoint.
                is_sure = name == "TOKENIZER" and name in self.entry.overrides
                report([(error if is_sure else warning)(name, f"{name}: {path} does not exist.")])
            except ExpsError as problem:
                report([paths.finding_for(name, problem)])
        storage.at(self.job.job_dir)  # which refuses other kinds of URL
        if not self.dry_run:
            report(paths.url_findings("JOB_DIR", self.job.job_dir, writes=True))


def _assignments(request: Request, base: Spec) -> list[str]:
    """PAXML_EXPS_DATA and its like become overrides, since the run does not start here."""
    given = as_assignments(base, request.sets, request.data, request.tokenizer, request.steps)
    named = {assignment.partition("=")[0].strip() for assignment in given}
    for name, variable in inputs.VARIABLES.items():
        if base.has(Trait.C4) and name not in named and os.environ.get(variable):
            given.append(f"{name}={os.environ[variable]!r}")
    return given


def _variables(
    given: Iterable[str], read: Iterable[str], here: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Those with a value, and those taken from `here`. The user's modules `read` some."""
    read = [name for name in read if name not in _OF_THE_MACHINE]
    stated, taken = {}, {name: here[name] for name in read if name in here}
    for text in given:
        name, equals, value = text.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"--env takes KEY or KEY=VALUE, not {text!r}.")
        if re.fullmatch(_OF_THE_SHELL, name):
            raise InputError(f"--env {name}: bash or the script uses that name. Choose another.")
        if not equals and name not in here:
            raise InputError(f"--env {name}: it is not set here. Give it as {name}=VALUE.")
        if equals and (name in read or name in inputs.VARIABLES.values()):
            raise InputError(
                f"{name} changes the experiment, so the check must see it too. Set it in this "
                "shell, not with --env: it is passed on."
            )
        if equals:
            stated[name] = value
        else:
            taken[name] = here[name]
    return stated, taken


def prepare(request: Request, *, runs_here: bool) -> Launch:
    environment = dict(os.environ)
    catalog = Catalog(request.modules)
    entry = catalog.find(request.name)
    assignments = [f"{name}={value!r}" for name, value in entry.overrides.items()]  # if imported
    assignments += _assignments(request, entry.base)
    asked = entry.with_assignments(assignments)
    entry = with_parents_data(asked)
    assignments += as_sets({k: v for k, v in entry.overrides.items() if k not in asked.overrides})
    spec = entry.spec
    job_dir = request.job_dir
    if has_default_folder := runs_here and job_dir is spec.attributes.get("JOB_DIR") is None:
        job_dir = f"runs/{spec.name}"
        notes.note(f"The job folder is {job_dir}. --job-dir names another.")
    job_dir = job_folder_for(entry, job_dir)
    examined = entry.examine()
    report(examined.findings)
    for change in entry.consequences():
        notes.note(change)
    named = [*catalog.given_modules, entry.module]
    modules = [module for module in dict.fromkeys(named) if not source.is_library(module)]
    sources = [memo.sources_of(["specs", module]) for module in modules]
    stated, taken = _variables(
        request.variables, (name for s in sources if s for name in s.variables), environment
    )
    job = Job(
        spec=examined.spec,
        figures=examined.require_figures(),
        job_dir=storage.absolute(job_dir),
        assignments=tuple(assignments),
        modules=tuple(modules),
        files_read=tuple(file for s in sources if s for file in s.files),
        variables=stated,
        private_variables=taken,
    )
    is_known = all(each and not each.unproven for each in sources)
    launch = Launch(
        entry, examined, job, request.dry_run, environment, is_known, has_default_folder
    )
    if spec.reads_data and not examined.spec.attributes["DATA"]:
        return launch.lacking(
            "No data is given. Pass --data PATH or --data demo, set PAXML_EXPS_DATA, or set DATA "
            "in the class."
        )
    return launch
