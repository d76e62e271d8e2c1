"""The files of a dataset on the Hugging Face hub."""

import contextlib
import dataclasses
import fnmatch
import logging
import re
from collections.abc import Iterator, Sequence

from paxml_exps import storage
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

SCHEME = "hf://"
FORM = "hf://datasets/OWNER/NAME"
_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")


@contextlib.contextmanager
def _asking_for(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as problem:  # the kinds depend on the hub's HTTP client
        raise InputError(
            f"Could not get the Hugging Face dataset {name} ({type(problem).__name__}). Check its "
            "name and the network. A gated or private one needs `hf auth login`."
        ) from None


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    commit: str
    part: str  # the folder, file or pattern that was asked for
    files: tuple[str, ...]  # those in that part

    def download(self, files: Sequence[str]) -> list[str]:
        """Downloads the files into the hub's own cache if need be, and returns their paths."""
        import huggingface_hub

        def one(file: str) -> str:
            return huggingface_hub.hf_hub_download(
                self.name, file, repo_type="dataset", revision=self.commit
            )

        _log.info("Getting %s files of %s, commit %s.", f"{len(files):,}", self.name, self.commit)
        with _asking_for(self.name):
            return storage.in_parallel(one, files)


def dataset_at(address: str) -> Dataset:
    import huggingface_hub

    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(f"{address} names no dataset. Use {FORM}, or {FORM}@REVISION/FOLDER.")
    name, revision, part = parts[1], parts[2], parts[3] or ""
    with _asking_for(name):
        api = huggingface_hub.HfApi()
        commit = str(api.dataset_info(name, revision=revision).sha)
        files = api.list_repo_files(name, repo_type="dataset", revision=commit)
    chosen = [
        file
        for file in sorted(files)
        if "/." not in f"/{file}"
        and (not part or file.startswith(f"{part}/") or fnmatch.fnmatchcase(file, part))
    ]
    if not chosen:
        tops = sorted({file.partition("/")[0] for file in files})
        raise InputError(f"{address} matches no file. The dataset has {', '.join(tops[:12])}.")
    return Dataset(name, commit, part, tuple(chosen))
