"""Registered Pax experiments, and the tools that prove one before a TPU is rented.

The Python API is here. Each name is imported at its first use.
"""

import importlib
from typing import TYPE_CHECKING

from paxml_exps.version import VERSION as _VERSION

__version__ = _VERSION

_API = {
    "api.checking": ["Findings"],
    "api.compiling": ["Compilation"],
    "api.experiments": ["FoundExperiment", "experiments", "find"],
    "api.generating": ["Generation", "TaskScores"],
    "api.planning": ["Plan"],
    "api.runs": ["Run", "import_hf", "open_run", "report"],
    "api.searching": ["Search"],
    "api.smoking": ["Smoke"],
    "api.status": ["Status"],
    "api.stored": ["Evaluation"],
    "api.stores.inspecting": ["Store", "StoreContents", "add_checksums", "inspect_data"],
    "api.stores.preparing": ["prepare_data"],
    "api.sweeping": ["Ladder", "Sweep", "Trial"],
    "api.training": ["Peers"],
    "catalog.checks": ["Finding"],
    "errors": ["ExpsError", "InputError", "StoppedError"],
    "training.tracking.trackers": ["RunState", "Tracker"],
}

if TYPE_CHECKING:
    from paxml_exps.api.checking import Findings as Findings
    from paxml_exps.api.compiling import Compilation as Compilation
    from paxml_exps.api.experiments import FoundExperiment as FoundExperiment
    from paxml_exps.api.experiments import experiments as experiments
    from paxml_exps.api.experiments import find as find
    from paxml_exps.api.generating import Generation as Generation
    from paxml_exps.api.generating import TaskScores as TaskScores
    from paxml_exps.api.planning import Plan as Plan
    from paxml_exps.api.runs import Run as Run
    from paxml_exps.api.runs import import_hf as import_hf
    from paxml_exps.api.runs import open_run as open_run
    from paxml_exps.api.runs import report as report
    from paxml_exps.api.searching import Search as Search
    from paxml_exps.api.smoking import Smoke as Smoke
    from paxml_exps.api.status import Status as Status
    from paxml_exps.api.stored import Evaluation as Evaluation
    from paxml_exps.api.stores.inspecting import Store as Store
    from paxml_exps.api.stores.inspecting import StoreContents as StoreContents
    from paxml_exps.api.stores.inspecting import add_checksums as add_checksums
    from paxml_exps.api.stores.inspecting import inspect_data as inspect_data
    from paxml_exps.api.stores.preparing import prepare_data as prepare_data
    from paxml_exps.api.sweeping import Ladder as Ladder
    from paxml_exps.api.sweeping import Sweep as Sweep
    from paxml_exps.api.sweeping import Trial as Trial
    from paxml_exps.api.training import Peers as Peers
    from paxml_exps.catalog.checks import Finding as Finding
    from paxml_exps.errors import ExpsError as ExpsError
    from paxml_exps.errors import InputError as InputError
    from paxml_exps.errors import StoppedError as StoppedError
    from paxml_exps.training.tracking.trackers import RunState as RunState
    from paxml_exps.training.tracking.trackers import Tracker as Tracker
else:
    __all__ = [name for names in _API.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _API.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
