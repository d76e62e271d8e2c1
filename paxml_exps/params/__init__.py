"""The catalogue. Importing one of its modules registers that module's experiments with Pax."""

import importlib

MODULES = tuple(
    f"{__name__}.{name}" for name in ("lm_cloud", "c4", "tuned", "smol", "today", "deepseek")
)


def register_all() -> None:
    for module in MODULES:
        importlib.import_module(module)
