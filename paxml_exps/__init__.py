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
    "api.generating": ["Answer", "Chat", "Generation", "TaskScores"],
    "api.installation": ["Health", "doctor", "setup"],
    "api.launching.gke": ["Gke", "GkeRun"],
    "api.launching.launcher": ["Launched"],
    "api.launching.local": ["Local"],
    "api.launching.slurm": ["Slurm"],
    "api.launching.tpu": ["Tpu", "TpuRun"],
    "api.megatron": ["MegatronExport"],
    "api.planning": ["Plan"],
    "api.reviewing.coordinates": ["Coordinates"],
    "api.reviewing.differences": ["Diff"],
    "api.reviewing.golden_files": ["Golden", "golden"],
    "api.reviewing.reports": ["Report", "report"],
    "api.runs": ["Run", "average", "import_hf", "open_run"],
    "api.searching": ["Search"],
    "api.smoking": ["Smoke"],
    "api.status": ["Status"],
    "api.stored": ["Evaluation", "PairEvaluation"],
    "api.stores.inspecting": ["Store", "StoreContents", "add_checksums", "inspect_data"],
    "api.stores.preparing": ["prepare_data"],
    "api.sweeping.results": ["Ladder", "Sweep", "Trial"],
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
    from paxml_exps.api.generating import Answer as Answer
    from paxml_exps.api.generating import Chat as Chat
    from paxml_exps.api.generating import Generation as Generation
    from paxml_exps.api.generating import TaskScores as TaskScores
    from paxml_exps.api.installation import Health as Health
    from paxml_exps.api.installation import doctor as doctor
    from paxml_exps.api.installation import setup as setup
    from paxml_exps.api.launching.gke import Gke as Gke
    from paxml_exps.api.launching.gke import GkeRun as GkeRun
    from paxml_exps.api.launching.launcher import Launched as Launched
    from paxml_exps.api.launching.local import Local as Local
    from paxml_exps.api.launching.slurm import Slurm as Slurm
    from paxml_exps.api.launching.tpu import Tpu as Tpu
    from paxml_exps.api.launching.tpu import TpuRun as TpuRun
    from paxml_exps.api.megatron import MegatronExport as MegatronExport
    from paxml_exps.api.planning import Plan as Plan
    from paxml_exps.api.reviewing.coordinates import Coordinates as Coordinates
    from paxml_exps.api.reviewing.differences import Diff as Diff
    from paxml_exps.api.reviewing.golden_files import Golden as Golden
    from paxml_exps.api.reviewing.golden_files import golden as golden
    from paxml_exps.api.reviewing.reports import Report as Report
    from paxml_exps.api.reviewing.reports import report as report
    from paxml_exps.api.runs import Run as Run
    from paxml_exps.api.runs import average as average
    from paxml_exps.api.runs import import_hf as import_hf
    from paxml_exps.api.runs import open_run as open_run
    from paxml_exps.api.searching import Search as Search
    from paxml_exps.api.smoking import Smoke as Smoke
    from paxml_exps.api.status import Status as Status
    from paxml_exps.api.stored import Evaluation as Evaluation
    from paxml_exps.api.stored import PairEvaluation as PairEvaluation
    from paxml_exps.api.stores.inspecting import Store as Store
    from paxml_exps.api.stores.inspecting import StoreContents as StoreContents
    from paxml_exps.api.stores.inspecting import add_checksums as add_checksums
    from paxml_exps.api.stores.inspecting import inspect_data as inspect_data
    from paxml_exps.api.stores.preparing import prepare_data as prepare_data
    from paxml_exps.api.sweeping.results import Ladder as Ladder
    from paxml_exps.api.sweeping.results import Sweep as Sweep
    from paxml_exps.api.sweeping.results import Trial as Trial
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
