"""Running the partitioner or the TPU compiler in a child process, with progress and a cache."""

import contextlib
import dataclasses
import multiprocessing
import os
import shlex
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path

from paxml_exps import notes
from paxml_exps.compiler.reports import Basis, Compiled, CompileRequest, KernelError, Program
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup import memo
from paxml_exps.lookup.entries import Entry
from paxml_exps.lookup.memo import Sources
from paxml_exps.planning.compiler_flags import libtpu_variables, options_for
from paxml_exps.planning.hardware import Target
from paxml_exps.stack import installer, state, support
from paxml_exps.training.tracking.log_capture import capture_log
from paxml_exps.workers import ByValue, end_with_parent, without_main_module

_Findings = tuple[list[Compiled | None], Sources]

# The libtpu that `compile` is tested with, for each JAX. requirements/ holds the same pins.
LIBTPU = {"0.10.2": "0.0.42.1", "0.12.1": "0.0.53.3"}
# With these, libtpu and TensorFlow ask the metadata server nothing and take no chip.
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v4-8",  # of the machine, which libtpu insists on; not of the target
}
_COMPILER_FLAGS = ("XLA_FLAGS", "JAX_DEFAULT_MATMUL_PRECISION")
_REMINDER_SECONDS = 30
_LOG = "compile.log"


def available_basis() -> Basis:
    state.require_pax()
    if support.uses_stock_pax():
        raise InputError(
            "`compile` needs Python 3.11 or later. `paxml-exps plan` works on this one."
        )
    return Basis.PARTITIONER if state.find("libtpu") is None else Basis.COMPILER


def install_command() -> str:
    """Returns the command that installs the TPU's compiler."""
    version = LIBTPU.get(metadata.version("jax"))
    wanted = f"libtpu=={version}" if version else f"jax[tpu]=={metadata.version('jax')}"
    return shlex.join([*installer.install_command(), wanted])


@contextlib.contextmanager
def _compiler_environment() -> Iterator[None]:
    wanted = _ENVIRONMENT | libtpu_variables(os.environ)
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


def _child(
    pipe: Connection,
    entry: ByValue[Entry],
    programs: Sequence[Program],
    folder: Path,
    variables: dict[str, str],
    job: CompileRequest,
) -> None:
    """Sends the name of each stage, and then the result with its sources, or an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    end_with_parent(folder)
    os.environ.update(variables, TPU_LOG_DIR=str(folder / "libtpu"))
    with open(folder / _LOG, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    from paxml_exps.compiler import findings
    from paxml_exps.lookup import modules

    stages = ["Loading the experiment"]

    def report(stage: str) -> None:
        stages.append(stage)
        pipe.send(stage)

    try:
        result = findings.compile_programs(
            lambda: entry.open().load(),
            job,
            programs,
            folder=folder / "reports",
            report=report,
        )
        pipe.send((result, modules.sources()))
    except ExpsError as problem:
        pipe.send(problem)
    except Exception as problem:
        traceback.print_exc()
        pipe.send(ExpsError(f"{stages[-1]} failed. {modules.explain(problem)}"))


def _follow(pipe: Connection, label: str) -> _Findings | ExpsError | None:
    """Shows the child's stages, and returns its first other message, or None if it dies."""
    started, stage = time.monotonic(), ""
    while True:
        try:
            message = pipe.recv() if pipe.poll(_REMINDER_SECONDS) else stage
        except EOFError:
            return None
        if not isinstance(message, str):
            return message
        stage = message
        notes.progress(f"{label}: {stage} ... {time.monotonic() - started:.0f} s")


def _death(exit_code: int | None) -> ExpsError:
    if exit_code == -signal.SIGKILL:
        return ExpsError(
            "The compiler was killed, most likely because this machine ran out of memory. That "
            "says nothing of the TPU's. --memory-only needs less, and so do scanned layers."
        )
    return ExpsError(f"The compiler crashed (exit status {exit_code}).")


def _compile_in_child(entry: Entry, programs: Sequence[Program], job: CompileRequest) -> _Findings:
    """The compiler cannot be interrupted, and keeps its memory, so each use gets a process.

    They are forked from one server, which imports Pax once.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["paxml_exps.compiler.findings", "paxml_exps.params.c4"])
    folder = Path(tempfile.mkdtemp(prefix="paxml-exps-compile-"))
    ours, theirs = context.Pipe(duplex=False)
    arguments = theirs, ByValue(entry), programs, folder, libtpu_variables(os.environ), job
    child = context.Process(target=_child, args=arguments)
    label, outcome = f"{entry.base.name} on {job.target}", None
    notes.progress(f"{label}: Loading Pax ...")
    try:
        with _compiler_environment(), capture_log(), without_main_module():
            child.start()
        theirs.close()
        outcome = _follow(ours, label)
        if outcome is None:
            child.join()
            outcome = _death(child.exitcode)
    finally:
        if child.is_alive():
            child.kill()
            child.join()
        is_explained = isinstance(outcome, InputError | KernelError)
        keeps_log = isinstance(outcome, ExpsError) and not is_explained
        shutil.rmtree(folder / "reports" if keeps_log else folder, ignore_errors=True)
    if keeps_log:
        raise ExpsError(f"{outcome}\nThe log is {folder / _LOG}")
    if isinstance(outcome, ExpsError):
        raise outcome
    return outcome


def _compile_together(
    entry: Entry,
    target: Target,
    programs: Sequence[Program],
    basis: Basis,
    *,
    memory_only: bool,
    fresh: bool,
) -> tuple[list[Compiled | None], bool]:
    """Returns what one child finds for these programs, and whether it comes from the cache."""
    examined = entry.examine()
    figures = examined.require_figures()
    options = options_for(target, examined.spec) if figures.mesh else {}  # pmap takes none
    flags = [libtpu_variables(os.environ), *map(os.environ.get, _COMPILER_FLAGS)]
    question = ["compile", entry.key, programs, str(target), basis, flags]
    if entry.key and not fresh and (answer := memo.recall(question)) is not None:
        known = [each and Compiled.from_json(each) for each in answer]
        unfinished = (
            each.basis == Basis.COMPILER and each.fits and not each.generated_code
            for each in filter(None, known)
        )
        if memory_only or not any(unfinished):
            return known, True
    batch = figures.global_batch if figures.mesh else None
    job = CompileRequest(target, batch, options, basis, memory_only)
    results, sources = _compile_in_child(entry, programs, job)
    answer = [each and dataclasses.asdict(each) for each in results]
    memo.remember(question, answer, sources if entry.key else None)
    return results, False


def compile_train_step(
    entry: Entry, target: Target, basis: Basis, *, memory_only: bool = False, fresh: bool = False
) -> Compiled:
    (step,), _ = _compile_together(
        entry, target, [Program.TRAIN], basis, memory_only=memory_only, fresh=fresh
    )
    assert step
    return step


def compile_for(
    entry: Entry, target: Target, *, memory_only: bool = False, fresh: bool = False
) -> tuple[Compiled, bool]:
    """Returns the findings for all programs of a run, and whether they come from the cache."""
    basis = available_basis()
    groups = [[each] for each in Program] if basis is Basis.COMPILER else [list(Program)]
    found = [
        _compile_together(entry, target, group, basis, memory_only=memory_only, fresh=fresh)
        for group in groups
    ]
    step, init, validation = (each for results, _ in found for each in results)
    assert step and init
    return step.with_others(init, validation), all(cached for _, cached in found)
