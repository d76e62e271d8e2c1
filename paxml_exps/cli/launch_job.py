"""What every launcher takes, and the check that comes before it starts anything."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from paxml_exps import storage
from paxml_exps.catalog import checks, inputs, source
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks.finding import Finding, error, warning
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.cli import buckets, options, output
from paxml_exps.cli.check import data_findings, tokenizer_findings
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.launch import shell, shipping
from paxml_exps.launch.job import Job
from paxml_exps.lookup import memo
from paxml_exps.lookup.entries import Catalog, Entry

_OF_THE_MACHINE = ("HOME", "USER", "LOGNAME", "PATH", "PWD", "TMPDIR", "HOSTNAME", "JAX_PLATFORMS")
# The scripts' own variables, and those that bash does not pass on as they are set.
_OF_THE_SHELL = r"_[a-z]*|E?UID|PPID|GROUPS|IFS|LINENO|S?RANDOM|SECONDS|SHELLOPTS|BASH(OPTS|PID)"

dry_run = click.option("--dry-run", is_flag=True, help="Print the script, and run nothing.")
includes = click.option(
    "--include", "includes", multiple=True, metavar="PATH", help="Also ship this. Repeatable."
)
_OPTIONS = (
    click.argument("name"),
    click.option(
        "--job-dir",
        metavar="DIR",
        help="For checkpoints, metrics and log. Default: JOB_DIR, or except on a TPU, runs/NAME.",
    ),
    click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop at step N."),
    options.data,
    options.tokenizer,
    options.sets,
    options.modules,
    click.option(
        "--env",
        "variables",
        multiple=True,
        metavar="KEY[=VALUE]",
        help="A variable for the run; without VALUE, as it is here. Repeatable.",
    ),
    dry_run,
)


@dataclasses.dataclass(frozen=True)
class Request:
    """The options that all launchers share."""

    name: str
    job_dir: str | None
    steps: int | None
    data: str | None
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
        output.note(f"{message} As it is, the script refuses to start.")
        job = dataclasses.replace(self.job, refusals=(*self.job.refusals, message))
        return dataclasses.replace(self, job=job)

    def users_files(self, includes: Iterable[str], *, shares_python: bool) -> shipping.Files:
        if not self.knows_what_is_read:
            output.note(
                "Your modules may read more than the files and variables that they were seen to "
                "read, which are shipped. Name what else they read with --include and --env."
            )
        return shipping.users_files(self.job, includes, shares_python=shares_python)

    def check_data(self, *, with_our_rights: bool = True) -> None:
        """Also the class's own data, if it is here. If not, only the run's machines may have it.

        A TPU's workers may be allowed more than we are. Its script refuses what is surely absent.
        """
        overrides, data = dict(self.entry.overrides), self.job.spec.attributes.get("DATA")
        if self.job.spec.reads_data and os.path.exists(os.path.expanduser(data or "")):
            overrides["DATA"] = data
        if not with_our_rights:
            overrides.pop("TOKENIZER", None)
            if isinstance(problem := inputs.problem_in_bucket(data), storage.StorageError):
                output.note(f"DATA was not checked from this machine. {problem}")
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
                is_known = not inputs.problem_in_bucket(self.job.spec.attributes["DATA"])
                if is_known and not any(storage.at(place).stat() for place in places):
                    raise InputError(message)
            return
        if sees_our_files and os.path.exists(os.path.dirname(places[0]) or "."):
            raise InputError(message)
        output.note(f"{message} Only this machine's own files were looked at.")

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
                report([buckets.finding_for(name, problem)])
        storage.at(self.job.job_dir)  # which refuses other kinds of URL
        if not self.dry_run:
            report(buckets.findings("JOB_DIR", self.job.job_dir, writes=True))

    def start(self, script: str) -> None:
        run_or_print(script, self.dry_run, self.environment)


def run_or_print(script: str, is_dry: bool, environment: Mapping[str, str]) -> None:
    if is_dry:
        print(script, end="")
    else:
        shell.become(script, environment)


def report(findings: Iterable[Finding]) -> None:
    checks.require_no_errors(findings := list(findings))
    for finding in findings:
        output.note(finding.message)


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """click's ranges let nan through."""
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def _assignments(request: Request, base: Spec) -> list[str]:
    """PAXML_EXPS_DATA and its like become overrides, since the run does not start here."""
    given = options.assignments(base, request.sets, request.data, request.tokenizer, request.steps)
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


def _prepare(request: Request, *, runs_here: bool) -> Launch:
    if request.dry_run:
        buckets.ask_briefly()
    environment = dict(os.environ)
    catalog = Catalog(request.modules)
    entry = catalog.find(request.name)
    assignments = [f"{name}={value!r}" for name, value in entry.overrides.items()]  # if imported
    assignments += _assignments(request, entry.base)
    entry = entry.with_assignments(assignments)
    spec = entry.spec
    job_dir = spec.attributes.get("JOB_DIR") if request.job_dir is None else request.job_dir
    if has_default_folder := runs_here and job_dir is None:
        job_dir = f"runs/{spec.name}"
        output.note(f"The job folder is {job_dir}. --job-dir names another.")
    if not (isinstance(job_dir, str) and job_dir.strip()):
        raise InputError("Name a folder for the run: pass --job-dir DIR, or set JOB_DIR.")
    examined = entry.examine()
    report([*examined.findings, *tokenizer_findings(entry)])
    for change in entry.consequences():
        output.note(change)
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


def launcher(command: Callable[..., None], *, runs_here: bool = True) -> Callable[..., None]:
    """Adds the shared options, and calls `command` with a Launch that has passed `check`.

    A job that `runs_here`, in the current folder, has a default job folder below it.
    """

    @functools.wraps(command)
    def checked(**values: Any) -> None:
        shared = {field.name: values.pop(field.name) for field in dataclasses.fields(Request)}
        command(_prepare(Request(**shared), runs_here=runs_here), **values)

    result: Callable[..., None] = checked
    for option in reversed(_OPTIONS):
        result = option(result)
    return result
