"""The check that every launcher makes before it starts anything, and the job that passes it."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from paxml_exps import notes, secrecy, storage
from paxml_exps.api import targets
from paxml_exps.api.checking import on_target, report
from paxml_exps.api.training import job_folder_for
from paxml_exps.catalog import inputs, source
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.overrides import Data, as_sets
from paxml_exps.catalog.overrides import assignments as as_assignments
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import at_launch, error, warning
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.launch import shipping
from paxml_exps.launch.job import Job
from paxml_exps.launch.tpu import bundle
from paxml_exps.lookup import fitting, memo, paths
from paxml_exps.lookup.continuing import continuing
from paxml_exps.lookup.entries import Catalog, ClassEntry, Entry
from paxml_exps.lookup.leaking import leak_findings
from paxml_exps.lookup.paths import data_findings
from paxml_exps.planning.hardware import Target
from paxml_exps.training import conditions

_OF_THE_MACHINE = ("HOME", "USER", "LOGNAME", "PATH", "PWD", "TMPDIR", "HOSTNAME", "JAX_PLATFORMS")
# The scripts' own variables, and those that bash does not pass on as they are set.
_OF_THE_SHELL = r"_[a-z]*|E?UID|PPID|GROUPS|IFS|LINENO|S?RANDOM|SECONDS|SHELLOPTS|BASH(OPTS|PID)"


@dataclasses.dataclass(frozen=True)
class Request:
    """The run to launch, in the form that the command line gives it."""

    name: str
    job_dir: str | None
    steps: int | None
    data: Data | None
    tokenizer: str | None
    sets: tuple[str, ...]
    modules: tuple[str, ...]
    dry_run: bool

    @classmethod
    def for_entry(cls, entry: Entry, job_dir: str | None, *, dry_run: bool) -> "Request":
        """Names the entry's class, and states all of its overrides."""
        if isinstance(entry, ClassEntry):
            raise InputError(
                "A launcher needs a class that a module registers. Find it by its name."
            )
        return cls(
            name=entry.base.path,
            job_dir=job_dir,
            steps=None,
            data=None,
            tokenizer=None,
            sets=tuple(as_sets(entry.overrides)),
            modules=() if source.is_library(entry.module) else (entry.module,),
            dry_run=dry_run,
        )


@dataclasses.dataclass(frozen=True)
class Launch:
    entry: Entry
    examined: CheckedExperiment
    job: Job
    dry_run: bool
    environment: Mapping[str, str]  # as before Pax was imported, with the private variables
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
                "read. Name what else they read with --include and --env."
            )
        return shipping.users_files(self.job, includes, shares_python=shares_python)

    def check_data(self, *, with_our_rights: bool = True) -> None:
        """Checks the given data, and the class's own if that is on this machine.

        A TPU's workers may be allowed more than we are. Its script refuses what is surely absent.
        """
        overrides, data = dict(self.entry.overrides), self.job.spec.attributes.get("DATA")
        corpora = inputs.corpora_in(data if self.job.spec.has(Trait.C4) else None).values()
        if self.job.spec.reads_data and corpora and all(map(os.path.exists, corpora)):
            overrides["DATA"] = data
        if not with_our_rights:
            for problem in map(inputs.problem_in_bucket, corpora):
                if isinstance(problem, storage.StorageError):
                    notes.note(f"DATA was not checked from this machine. {problem}")
                    return
        entry = dataclasses.replace(self.entry, overrides=overrides)
        report(data_findings(entry, opens_tokenizer=with_our_rights))

    def check_tokenizer(self, *, sees_our_files: bool) -> None:
        """Looks for the tokenizer that nobody named, and that the run seeks near its data."""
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

    def check_local_files(self, *, fresh: bool = False) -> None:
        """Makes the checks for a run that sees the files of this machine."""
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
        self._check_conditions(conditions.seen_here(self.job.job_dir), fresh=fresh)

    def check_for_tpus(
        self, name: str, slices: int | None, mounts: Sequence[str], *, it_fits: bool = False
    ) -> Target:
        """Makes the checks for rented machines, which see buckets, `mounts` and what is shipped."""
        target = targets.chosen(name, slices, self.job.figures)
        report(on_target(self.entry, self.examined, target, it_fits=it_fits))

        def sees(path: str) -> bool:
            if "://" not in path:
                return os.path.isfile(path) and not bundle.mount_of(path, mounts)  # so, shipped
            with contextlib.suppress(InputError):  # the launcher itself refuses a bad address
                return storage.at(path).is_remote
            return False

        corpus = self.job.main_corpus or ""
        if not (is_mounted := bundle.mount_of(corpus, mounts)):
            self.check_data(with_our_rights=False)
        self._refuse_tokenizing(mounts)
        if is_mounted or corpus.startswith("gs://"):
            self.check_tokenizer(sees_our_files=False)
        self._check_conditions(sees)
        return target

    def check_buckets(self) -> None:
        """Refuses what is surely absent from a bucket. The run may have more rights than we."""
        places = [(self.job.job_dir, True), *((path, False) for _, path in self.job.named_paths())]
        for path, writes in (place for place in places if place[0].startswith("gs://")):
            try:
                storage.at(path).require_usable(writes=writes)
            except (storage.MissingError, storage.NoBucketError):
                raise
            except storage.StorageError as problem:
                notes.note(f"{path} was not checked from this machine. {problem}")

    def folder_in_use(self) -> str | None:
        """Says why no new machines should be taken for the run, unless this is a dry run."""
        from paxml_exps.storage import lock

        job_dir = self.job.job_dir
        with contextlib.suppress(ExpsError), storage.briefly():  # which the conditions report
            if not self.dry_run and job_dir.startswith("gs://") and lock.is_leased(job_dir):
                return (
                    f"Another run is using {job_dir}. Stop it first, or use another job folder. "
                    "If it has just died, wait a minute."
                )
        return None

    def _check_conditions(self, sees: Callable[[str], bool], *, fresh: bool = False) -> None:
        """Checks what `run` itself would. Its machines may be let into a bucket that we are not."""
        asked = conditions.of_a_run(
            self.examined,
            self.job.job_dir,
            misfits=functools.partial(fitting.misfits, self.entry),
            sees=sees,
            fresh=fresh,
        )
        for subject, condition in asked.items():
            try:
                condition()
            except storage.StorageError as problem:
                notes.note(f"{subject} was not checked from this machine. {problem}")

    def _refuse_tokenizing(self, mounts: Sequence[str]) -> None:
        """`run` would make a store on every host. Only shipped data is small enough for that."""
        spec = self.entry.spec
        if not spec.reads_data:
            return
        corpora = list(inputs.chosen_corpora(spec.values, spec.overrides).values())
        large = [path for path in corpora if "://" in path or bundle.mount_of(path, mounts)]
        if all(map(inputs.store_of, large)):
            return
        from paxml_exps.data.readers.corpus import prepare_command
        from paxml_exps.data.store import cached
        from paxml_exps.formats import job_folder

        tokenizer, earlier = inputs.chosen_inputs(spec.values, spec.overrides).tokenizer, {}
        with contextlib.suppress(ExpsError):  # which the conditions report
            earlier = job_folder.read_record(self.job.job_dir).get("input", {})
        resets, streamed = spec.values.RESET_AT_DOCUMENTS, cached.streamed_data(earlier)
        way_out = "leave out --tokenizer"
        if self.entry.tuning:
            way_out = "let this machine read it too, since an import's defaults depend on it"
        for path in cached.to_prepare(corpora, tokenizer, resets, streamed):
            if path not in large:
                continue
            is_unseen = inputs.problem_in_bucket(path) or not (
                "://" in path or os.path.exists(path)
            )
            if is_unseen and not tokenizer.endswith(".json"):
                notes.note(f"{path} should be a token store, or every host will first tokenize it.")
                continue
            raise InputError(
                f"This run needs {path} as a token store. Every host would tokenize all of it "
                "while the TPUs are billed, and again after each preemption. Do that once, with a "
                f"STORE in a bucket: `{prepare_command(path, tokenizer)}`, then --data STORE."
                + f" If it is a store already, {way_out}."
                * bool(is_unseen)
            )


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
    """Splits variables into those that a script may state and private ones.

    `read` names those that the user's modules read.
    """
    read = [name for name in read if name not in _OF_THE_MACHINE]
    stated, taken = {}, {name: here[name] for name in read if name in here}
    for text in given:
        name, equals, value = text.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"--env takes KEY or KEY=VALUE, and {name!r} is no KEY.")
        if re.fullmatch(_OF_THE_SHELL, name):
            raise InputError(f"--env {name}: bash or the script uses that name. Choose another.")
        if not equals and name not in here:
            raise InputError(f"--env {name}: it is not set here. Give it as {name}=VALUE.")
        if equals and (name in read or name in inputs.VARIABLES.values()):
            raise InputError(
                f"{name} changes the experiment, so the check must see it too. Set it in this "
                "shell, not with --env: it is passed on."
            )
        if equals and not secrecy.is_secret(name, value):
            stated[name] = value
        else:
            taken[name] = value if equals else here[name]
    return stated, taken


def _refuse_secrets(overrides: Mapping[str, object]) -> None:
    for name, value in overrides.items():
        if secrecy.is_secret(name, value):
            raise InputError(
                f"--set {name} would put a secret in the script and on the run's command line. "
                f'Export it in this shell, and write {name} = os.environ["{name}"] in the class.'
            )


def prepare(
    request: Request,
    variables: Sequence[str],
    placed: Callable[[Entry], Entry] = lambda entry: entry,
    *,
    runs_here: bool,
    fresh: bool = False,
    entry: Entry | None = None,
) -> Launch:
    """Checks the run. An `entry` that was already found takes the place of the request's name.

    A job that `runs_here`, in the current folder, has a default job folder below it.
    """
    environment = dict(os.environ)
    catalog = Catalog(request.modules)
    entry = entry or catalog.find(request.name)
    given = _assignments(request, entry.base)
    asked = placed(entry.with_assignments(given))
    of_import = {name: value for name, value in entry.overrides.items() if name not in asked.tuned}
    assignments = [*(f"{name}={value!r}" for name, value in of_import.items()), *given]
    _refuse_secrets(asked.overrides)
    job_dir = request.job_dir
    if has_default_folder := runs_here and job_dir is asked.spec.attributes.get("JOB_DIR") is None:
        job_dir = f"runs/{asked.spec.name}"
        notes.note(f"The job folder is {job_dir}. --job-dir names another.")
    entry = continuing(asked, job_dir, fresh=fresh)
    taken_over = {k: v for k, v in entry.overrides.items() if asked.overrides.get(k, ...) != v}
    assignments += as_sets({**entry.tuned, **taken_over})
    spec = entry.spec
    job_dir = job_folder_for(entry, job_dir)
    examined = entry.examine()
    report(at_launch(examined.findings))
    report(leak_findings(entry, examined))
    for said in filter(None, (examined.budget, *entry.consequences())):
        notes.note(str(said))
    named = [*catalog.given_modules, entry.module]
    modules = [module for module in dict.fromkeys(named) if not source.is_library(module)]
    sources = [memo.sources_of(["specs", module]) for module in modules]
    stated, taken = _variables(
        variables, (name for s in sources if s for name in s.variables), environment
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
        entry, examined, job, request.dry_run, environment | taken, is_known, has_default_folder
    )
    if spec.reads_data and not examined.spec.attributes["DATA"]:
        return launch.lacking(
            "No data is given. Pass --data PATH or --data demo, set PAXML_EXPS_DATA, or set DATA "
            "in the class."
        )
    return launch
