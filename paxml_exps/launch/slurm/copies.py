"""Keeping later edits and upgrades from a Slurm job, which runs among the user's own files."""

import builtins
import dataclasses
import functools
import hashlib
import io
import json
import os
import pathlib
from collections.abc import Iterable
from pathlib import Path

from paxml_exps.launch import shell, shipping
from paxml_exps.launch.job import Job
from paxml_exps.launch.tpu import bundle

_ORIGINALS = ".launch/originals.json"


@dataclasses.dataclass(frozen=True)
class Packages:
    """This package, and installed ones that hold the experiment. No script has room for them."""

    originals: list[Path]
    copy: str  # a folder that is named after their contents

    @classmethod
    def of(cls, job: Job) -> "Packages":
        originals, digest = [bundle.PACKAGE, *shipping.installed_packages(job)], hashlib.sha256()
        for name, file in sorted(
            f for path in originals for f in shipping.files_in(path, path.name)
        ):
            digest.update(os.fsencode(name) + hashlib.sha256(file.read_bytes()).digest())
        return cls(
            originals,
            os.path.abspath(f"{shipping.SLURM_COPIES}/packages-{digest.hexdigest()[:12]}"),
        )

    @property
    def copying(self) -> shell.Code:
        """Returns the commands that make the copy, unless it is there."""
        return shell.render("slurm_packages", originals=self.originals, copy=self.copy)


def archive(job: Job, files: shipping.Files) -> bytes:
    """Packs the user's files, and a list of their originals. A secret file stays where it is."""
    secret = shipping.with_secrets(files)
    of_attributes = [os.path.abspath(path) for _, path in job.named_paths()]
    originals = {
        os.path.abspath(file): name
        for name, file in files.items()
        # TensorFlow reads data without Python's `open`, so all must go on reading the original.
        if not (name in secret or name.endswith(".py") or _is_among(file, of_attributes))
    }
    listed = {_ORIGINALS: json.dumps(originals, sort_keys=True).encode()} if originals else {}
    return shipping.archive({**files, **listed}, linked=secret)


def _is_among(file: Path, places: Iterable[str]) -> bool:
    return any(map(file.is_relative_to, places))


def read_in_place_of_originals(unpacked: str) -> None:
    """In the job, makes `open("settings.yaml")` read the copy of that file in the archive."""
    try:
        originals = json.loads(Path(unpacked, _ORIGINALS).read_bytes())
    except FileNotFoundError:
        return

    def opener(path: str | bytes, flags: int) -> int:
        name = originals.get(os.path.abspath(os.fsdecode(path)))
        is_read = flags & os.O_ACCMODE == os.O_RDONLY
        return os.open(Path(unpacked, name) if name and is_read else path, flags, 0o666)

    # A function of ours around `open` would hide its caller from `lookup.modules`.
    diverted = functools.update_wrapper(functools.partial(open, opener=opener), open)
    builtins.open = io.open = diverted  # type: ignore[assignment]
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 keeps its own
        accessor.open = diverted
