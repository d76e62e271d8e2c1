"""The files of a Hugging Face model: finding or fetching them."""

import functools
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.hf_config import CONFIG
from paxml_exps.exchange.hf.tensor_files import INDEX, WEIGHTS, Tensors

_log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LEADS_OUT = re.compile(r"^(/|$)|(^|/)\.\.(/|$)|[\\\0]|://")


def read_json(path: Path) -> dict[str, Any]:
    return json_input.object_in(storage.at(path).read(), path)


def _stays_inside(name: object) -> bool:
    """It goes by the name and follows no link, since the hub's cache is made of links."""
    return isinstance(name, str) and not _LEADS_OUT.search(name)


def _is_offline() -> bool:
    """If so, the user has chosen the files in the hub's cache, as if they were a folder."""
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


class ModelFiles:
    """A folder, or else a model on the hub, of which only what is asked for is downloaded."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        place = storage.at(name)
        if place.is_remote:
            place.require_usable()
        is_file = place.stat() is not None
        if is_file and place.name not in (CONFIG, WEIGHTS, INDEX):
            raise InputError(f"{name} is a file. Name a folder with {CONFIG} and {WEIGHTS}.")
        is_folder = name and (place.is_remote or place.is_folder())
        self._folder = place.parent if is_file else place if is_folder else None
        if self._folder is None and not _HUB_NAME.fullmatch(name):
            raise InputError(
                f"{name!r} is no folder, and no name on the Hugging Face hub such as "
                "openai-community/gpt2."
            )
        if self._folder and revision:
            raise InputError(f"{name} is a folder, and has no revisions. Leave out --revision.")

    @functools.cached_property
    def _listed(self) -> list[str] | None:
        """It is None without the hub. A mirror may answer for an absent file as if it were down."""
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(self.name, revision=self._revision)
        except Exception:  # the kinds depend on the hub's HTTP client
            return None

    @functools.cached_property
    def _downloads(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="paxml-exps-")

    def find(self, file: str) -> Path | None:
        """Returns a path on this machine, so a file in a bucket is downloaded."""
        if (place := self._place(file)) is None:
            return None
        if not place.is_remote:
            return Path(str(place))
        if not (copy := Path(self._downloads.name, file)).exists():
            place.download(copy)
        return copy

    def _place(self, file: str) -> storage.Location | None:
        if self._folder:
            return self._folder / file if (self._folder / file).stat() else None
        if self._listed is not None and file not in self._listed:
            return None
        import huggingface_hub

        try:
            fetched = huggingface_hub.hf_hub_download(self.name, file, revision=self._revision)
        except Exception as problem:
            if self._listed is None and file != CONFIG and _is_offline():
                return None
            raise InputError(
                f"{self.name} is no folder here, and its {file} could not be fetched from the "
                f"Hugging Face hub ({type(problem).__name__}). Check the name and the network. A "
                "private or gated model needs `hf auth login`. Or download it, and name its folder."
            ) from None
        return storage.at(fetched)

    def config(self) -> dict[str, object]:
        if (path := self.find(CONFIG)) is None:
            if self._folder and (self._folder / "adapter_config.json").stat():
                raise InputError(
                    f"{self.name} is an adapter. Name its model, and pass it as --adapter."
                )
            is_local = self._folder and not self._folder.is_remote
            patterns = (f"*/{CONFIG}", f"snapshots/*/{CONFIG}") if is_local else ()
            inside = [p for each in patterns for p in sorted(Path(str(self._folder)).glob(each))]
            example = f", such as {inside[0].parent}" if inside else ""
            raise InputError(f"{self.name} has no {CONFIG}. Name a saved model{example}.")
        if not self._folder and _is_offline():
            _log.warning("HF_HUB_OFFLINE is set, so only the cached files of %s count.", self.name)
        return read_json(path)

    def _weight_map(self) -> dict[str, str]:
        if (index := self.find(INDEX)) is None:
            raise InputError(
                f"{self.name} has no {WEIGHTS}, whole or in shards. Other formats need PyTorch: "
                "load the model in transformers, and write it with save_pretrained."
            )
        if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
            raise InputError(f"{INDEX} of {self.name} has no weight_map. Get it again.")
        for tensor, shard in weight_map.items():
            if not _stays_inside(shard):
                raise InputError(
                    f"{INDEX} of {self.name} places {tensor} in {shard!r}, which is no file within "
                    "the model's folder. Get the whole model again."
                )
        return weight_map

    def _shard(self, name: str) -> storage.Location:
        if (place := self._place(name)) is None:
            raise InputError(f"{self.name} lacks {name}. Get the whole model again.")
        return place

    def tensors(self) -> Tensors:
        _log.info("%s the weights of %s.", "Reading" if self._folder else "Fetching", self.name)
        if whole := self._place(WEIGHTS):
            return Tensors([whole])
        weight_map = self._weight_map()
        shards = {name: self._shard(name) for name in sorted(set(weight_map.values()))}
        return Tensors(shards.values(), {name: shards[file] for name, file in weight_map.items()})
