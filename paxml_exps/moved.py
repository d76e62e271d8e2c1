"""Modules that have moved. Each still imports under its released name."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "paxml_exps.training.checkpoint_files": "paxml_exps.training.checkpoints.files",
    "paxml_exps.training.checkpointer": "paxml_exps.training.checkpoints.checkpointer",
    "paxml_exps.training.checksum": "paxml_exps.training.checkpoints.checksum",
    "paxml_exps.training.restoring": "paxml_exps.training.checkpoints.restoring",
    "paxml_exps.training.folder_lock": "paxml_exps.storage.lock",
}


class _Finder:
    """Also the loader of what it finds. Both names then stand for one module."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Finder())
