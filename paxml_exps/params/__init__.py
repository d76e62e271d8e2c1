"""The catalogue. Importing one of its modules registers that module's experiments with Pax."""

import importlib

MODULES = ("paxml_exps.params.lm_cloud", "paxml_exps.params.c4", "paxml_exps.params.tuned")


def register_all() -> None:
    for module in MODULES:
        importlib.import_module(module)
