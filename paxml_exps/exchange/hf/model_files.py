"""The files of a Hugging Face model: finding or fetching them, and reading its tensors."""

import functools
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np
import safetensors

from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FLOATS = ("F64", "F32", "F16", "BF16")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as problem:
        raise InputError(f"Cannot read {path} as JSON ({problem}). Get it again.") from None


class ModelFiles:
    """A folder, or else a model on the hub, of which only what is asked for is downloaded."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        if "://" in name:
            raise InputError(f"MODEL is a folder on a disk or a name on the hub. Copy {name} here.")
        path = Path(os.path.expanduser(name))
        if path.is_file() and path.name not in (CONFIG, WEIGHTS, _INDEX):
            raise InputError(f"{name} is a file. Name a folder with {CONFIG} and {WEIGHTS}.")
        self._folder = path.parent if path.is_file() else path if name and path.is_dir() else None
        if self._folder is None and not _HUB_NAME.fullmatch(name):
            raise InputError(
                f"{name!r} is no folder, and no name on the Hugging Face hub such as "
                "openai-community/gpt2."
            )
        if self._folder and revision:
            raise InputError(f"{name} is a folder, and has no revisions. Leave out --revision.")

    @functools.cached_property
    def _listed(self) -> list[str] | None:
        """None without the hub. A mirror may answer for an absent file as if it were down."""
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(self.name, revision=self._revision)
        except Exception:  # the kinds depend on the hub's HTTP client
            return None

    def find(self, file: str) -> Path | None:
        if self._folder:
            return self._folder / file if (self._folder / file).is_file() else None
        if self._listed is not None and file not in self._listed:
            return None
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
        except Exception as problem:
            if self._listed is None and file != CONFIG:
                return None
            raise InputError(
                f"{self.name} is no folder here, and its {file} could not be fetched from the "
                f"Hugging Face hub ({type(problem).__name__}). Check the name and the network. A "
                "private or gated model needs `hf auth login`."
            ) from None

    def config(self) -> Any:
        if (path := self.find(CONFIG)) is None:
            inside = sorted(self._folder.glob(f"*/{CONFIG}")) if self._folder else []
            inside += sorted(self._folder.glob(f"snapshots/*/{CONFIG}")) if self._folder else []
            example = f", such as {inside[0].parent}" if inside else ""
            raise InputError(f"{self.name} has no {CONFIG}. Name a saved model{example}.")
        if not self._folder and self._listed is None:
            _log.warning("The hub does not list %s. Using the files that are at hand.", self.name)
        return read_json(path)

    def _weight_files(self) -> list[Path]:
        if whole := self.find(WEIGHTS):
            return [whole]
        if (index := self.find(_INDEX)) is None:
            raise InputError(
                f"{self.name} has no {WEIGHTS}, whole or in shards. Other formats need PyTorch: "
                "load the model in transformers, and write it with save_pretrained."
            )
        try:
            names = sorted(set(read_json(index)["weight_map"].values()))
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{index} has no weight_map. Get it again.") from None
        shards = {name: self.find(name) for name in names}
        if absent := [name for name, path in shards.items() if path is None]:
            raise InputError(f"{self.name} lacks {absent[0]}. Get the whole model again.")
        return [path for path in shards.values() if path]

    def tensors(self) -> "Tensors":
        _log.info("%s the weights of %s.", "Reading" if self._folder else "Fetching", self.name)
        return Tensors(self._weight_files())


class Tensors(Mapping[str, np.ndarray]):
    """Reads each when it is asked for."""

    def __init__(self, files: list[Path]) -> None:
        self._holders: dict[str, Any] = {}
        for path in files:
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except (safetensors.SafetensorError, OSError) as problem:
                is_pointer = isinstance(problem, safetensors.SafetensorError) and (
                    path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes()
                )
                raise InputError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
                    if is_pointer
                    else f"{path} is cut short or damaged ({problem}). Get it again."
                ) from None
            self._holders.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> np.ndarray:
        file = self._holders[name]
        if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
            raise InputError(f"{name} is of the type {dtype}. Use a model that is not quantized.")
        return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)
