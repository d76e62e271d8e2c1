"""The user's own code and small files, as an archive for the machines that train."""

import ast
import gzip
import importlib.machinery
import importlib.util
import io
import itertools
import os
import shlex
import tarfile
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

from paxml_exps import secrecy
from paxml_exps.catalog import source
from paxml_exps.errors import InputError
from paxml_exps.launch.job import Job

Files = dict[str, Path]  # by their names in the archive
SLURM_COPIES = "slurm-code"  # a folder within the current one
_NEVER_SHIPPED = ("__pycache__", SLURM_COPIES)
_MIB = 2**20
_OF_MODULES = tuple(importlib.machinery.all_suffixes())


def files_in(path: Path, name: str, suffix: str = "") -> Iterator[tuple[str, Path]]:
    """Names a file `name`, or a folder's files below it, except hidden ones and environments."""
    if not path.is_dir():
        yield name, path
    seen = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [f for f in folders if not f.startswith(".") and f not in _NEVER_SHIPPED]
        if "pyvenv.cfg" in names or (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        for file in (Path(folder, n) for n in names if n.endswith(suffix) and n[0] != "."):
            if file.is_file():
                yield Path(name, file.relative_to(path)).as_posix(), file


def _places(top: str) -> list[Path]:
    """Finds the file or the folders of a top-level module, as a run in this folder would."""
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
    if spec is None or spec.origin is None:  # a plain folder gives way to a real package
        try:
            elsewhere = importlib.util.find_spec(top)
        except ValueError:  # __main__
            return []
        spec = elsewhere if elsewhere and (elsewhere.origin or not spec) else spec
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(place) for place in places if os.path.isabs(place)]


def installed_packages(job: Job) -> list[Path]:
    """Finds the packages of the job's modules, unless compiled code ties them to their place."""
    tops = sorted({module.partition(".")[0] for module in job.modules})
    places = [place for top in tops for place in _places(top) if source.is_installed(str(place))]
    return [p for p in places if not any(n.endswith(".so") for n, _ in files_in(p, p.name))]


def _imports(file: Path) -> Iterator[str]:
    """Includes the imports within functions, which importing the file would not show."""
    try:
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    except (OSError, SyntaxError, ValueError):  # the run does not import it either
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _below(path: Path, roots: Iterable[Path]) -> str | None:
    return next((path.relative_to(r).as_posix() for r in roots if path.is_relative_to(r)), None)


def users_files(job: Job, includes: Iterable[str], *, shares_python: bool = False) -> Files:
    """Collects the user's modules, the uninstalled ones that those import, and `includes`.

    An installed package of experiments goes whole, unless the run `shares_python` with us. Only
    such a run, which also sees our files, may need one that holds a secret.
    """
    files: Files = {}
    named = itertools.chain(job.modules, *job.spec.own_classes.values())  # as `--set` may name
    given = {path.partition(".")[0] for path in named}
    pending, seen, roots = sorted(given), set(), []
    while pending:
        if (top := pending.pop()) in seen or source.is_library(top):
            continue
        seen.add(top)
        for place in _places(top):
            is_installed = source.is_installed(str(place))
            if is_installed and (shares_python or top not in given):
                continue
            suffix = "" if is_installed else ".py"  # a working folder may also hold runs and data
            found = dict(files_in(place, place.name if place.is_file() else top, suffix))
            pending += (name for file in found.values() for name in _imports(file))
            files.update(found)
            roots.append(place.parent)
    roots.append(Path.cwd())
    opened: Files = {}
    for file in (Path(read) for read in job.files_read if not source.is_installed(read)):
        if file.is_file() and (name := _below(file, roots)):
            (files if name.endswith(_OF_MODULES) else opened)[name] = file
    for include in includes:
        path = Path(os.path.abspath(include))
        if not path.exists() or (name := _below(path, roots)) is None:
            raise InputError(
                f"--include takes a file or folder below {Path.cwd()}, and {include} is none."
            )
        files.update(files_in(path, name))
    secret = with_secrets(opened | files)
    if secret and not shares_python:
        raise InputError(
            f"{os.path.relpath(min(secret.values()))} holds a secret, so it is not shipped. Export "
            "the secret in this shell, and have your module take it from os.environ without the "
            "file. That variable is then handed over as a secret."
        )
    files |= secret
    if missing := [os.path.relpath(file) for name, file in opened.items() if name not in files]:
        flags = " ".join(f"--include {shlex.quote(path)}" for path in missing)
        raise InputError(
            f"Your modules open {', '.join(missing)}, and a file is shipped only if you name it. "
            f"Add {flags}"
        )
    return files


def with_secrets(files: Files) -> Files:
    own = {name: file for name, file in files.items() if not source.is_installed(str(file))}
    return {name: file for name, file in own.items() if secrecy.is_secret_file(file)}


def require_small(files: Iterable[tuple[str, Path]], mebibytes: int, advice: str) -> Files:
    """Stops at the limit, so a huge folder is not read to its end."""
    taken, size = {}, 0
    for name, file in files:
        taken[name] = file
        if (size := size + file.stat().st_size) > mebibytes * _MIB:
            raise InputError(f"With {file}, there is more than {mebibytes} MiB to ship. {advice}")
    return taken


def archive(files: Mapping[str, Path | bytes], linked: Container[str] = ()) -> bytes:
    """Makes a .tar.gz whose bytes depend on names and contents alone. `linked` files stay here."""
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name, file in sorted(files.items()):
            member = tarfile.TarInfo(name)
            if name in linked:
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(file)
                tar.addfile(member)
                continue
            try:
                content = file if isinstance(file, bytes) else file.read_bytes()
            except OSError as problem:
                raise InputError(f"Cannot read {file!s} to ship it: {problem.strerror}.") from None
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()
