"""Where the modules and names of earlier releases are now. Each still imports as it did."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

MODULES = {
    "catalog.attribute_groups": "catalog.attributes",
    "catalog.attribute_groups.data": "catalog.attributes.data",
    "catalog.attribute_groups.model": "catalog.attributes.model",
    "catalog.attribute_groups.optimizer": "catalog.attributes.optimizer",
    "catalog.attribute_groups.run": "catalog.attributes.run",
    "catalog.examined": "catalog.checked",
    "catalog.imported": "storage.imported",
    "catalog.manifest": "storage.manifest",
    "catalog.memo": "lookup.memo",
    "catalog.sizes": "catalog.shape",
    "catalog.value_types": "catalog.attributes.value_types",
    "cli.compiling": "compiler.child",
    "cli.lookup": "lookup.entries",
    "cli.reference": "tools.command_reference",
    "cli.searching": "api.searching",
    "cli.stored_run": "lookup.stored_run",
    "cli.training": "api.training",
    "data.corpus": "data.readers.corpus",
    "data.demo": "data.readers.demo",
    "data.discovery": "data.readers.discovery",
    "data.documents": "data.readers.documents",
    "data.encoders": "data.store.encoders",
    "data.json_lines": "data.readers.documents",
    "data.json_texts": "data.readers.json_texts",
    "data.order": "data.store.order",
    "data.prepare": "data.store.prepare",
    "data.record_files": "data.readers.record_files",
    "data.selection": "data.readers.selection",
    "data.store_folder": "data.store.writing.store_folder",
    "data.store_report": "data.store.store_report",
    "data.store_writer": "data.store.writing.store_writer",
    "data.text_files": "data.readers.text_files",
    "exchange.decoder": "exchange.hf.decoder",
    "exchange.exporting": "exchange.hf.exporting",
    "exchange.hf_config": "exchange.hf.hf_config",
    "exchange.hf_weights": "exchange.hf.hf_weights",
    "exchange.importing": "exchange.hf.importing",
    "exchange.model_files": "exchange.hf.model_files",
    "exchange.new_folder": "exchange.hf.new_folder",
    "exchange.pax_config": "exchange.hf.pax_config",
    "exchange.pax_weights": "exchange.hf.pax_weights",
    "exchange.tokenizer_files": "exchange.hf.tokenizer_files",
    "exchange.tokenizer_json": "exchange.hf.tokenizer_json",
    "inspection.examine": "lookup.examine",
    "inspection.generate": "tools.generate",
    "inspection.modules": "lookup.modules",
    "inspection.planning_page": "tools.planning_page",
    "inspection.report": "reporting.report",
    "inspection.tpu_compile": "compiler.lowering",
    "launch.megatron": "exchange.megatron.command",
    "launch.megatron_layout": "exchange.megatron.layout",
    "launch.megatron_model": "exchange.megatron.model",
    "launch.megatron_optimizer": "exchange.megatron.optimizer",
    "launch.megatron_run": "exchange.megatron.run",
    "launch.megatron_translation": "exchange.megatron.translation",
    "launch.slurm_gpus": "launch.slurm.gpus",
    "launch.tpu_bundle": "launch.tpu.bundle",
    "planning.compiled": "compiler.reports",
    "planning.evidence": "tools.evidence",
    "planning.hlo": "compiler.hlo",
    "planning.optimizer_cost": "catalog.optimizers",
    "planning.published": "tools.published",
    "training.admission": "training.claiming",
    "training.checkpoint_files": "storage.checkpoint_files",
    "training.checkpointer": "training.checkpoints.checkpointer",
    "training.checksum": "training.checkpoints.checksum",
    "training.device_mesh": "training.hosts.device_mesh",
    "training.epochs": "training.feeding.epochs",
    "training.export_facts": "training.tracking.export_facts",
    "training.folder_lock": "storage.lock",
    "training.hellaswag": "training.evaluation.hellaswag",
    "training.job_folder": "storage.job_folder",
    "training.log_capture": "training.tracking.log_capture",
    "training.meeting": "training.hosts.agreement",
    "training.position": "training.feeding.position",
    "training.profiler": "training.tracking.profiler",
    "training.recorder": "training.tracking.recorder",
    "training.restoring": "training.checkpoints.restoring",
    "training.shapes": "training.checkpoints.fit",
    "training.signals": "training.hosts.signals",
    "training.slow_hosts": "training.hosts.slow_hosts",
    "training.trackers": "training.tracking.trackers",
    "training.validation": "training.evaluation.validation",
    "training.wandb_tracker": "training.tracking.wandb_tracker",
}
# By released module, the names that are no longer in it: a module, or module:name.
NAMES: dict[str, dict[str, str]] = {
    "catalog.attribute_groups.data": {"GROUPS": "retired:DATA_GROUPS"},
    "catalog.attribute_groups.model": {"GROUPS": "retired:MODEL_GROUPS"},
    "catalog.attribute_groups.optimizer": {"GROUPS": "retired:OPTIMIZER_GROUPS"},
    "catalog.attribute_groups.run": {"GROUPS": "retired:RUN_GROUPS"},
    "catalog.attributes": {"Attribute": "catalog.attributes.rows"},
    "catalog.examined": {"Examined": "catalog.checked:CheckedExperiment"},
    "catalog.inputs": {"absolute": "storage"},
    "catalog.optimizers": {"state_changes": "catalog.weights_meaning"},
    "catalog.sizes": {
        "key_width": "retired",
        "num_heads": "retired",
        "training_flops_per_token": "retired",
    },
    "catalog.source": {"variables_read": "lookup.purity"},
    "cli.check": {"data_findings": "lookup.paths", "tokenizer_findings": "retired"},
    "cli.launch_job": {
        "Launch": "api.launching",
        "Request": "api.launching",
        "report": "api.checking",
    },
    "cli.options": {"assignments": "catalog.overrides"},
    "cli.searching": {"run": "retired:run_search"},
    "cli.stored_run": {"choice_of_run": "cli.options"},
    "cli.targets": {
        "chosen": "api.targets",
        "examine": "api.targets",
        "identity": "api.targets",
        "require_match": "api.targets",
    },
    "cli.training": {"displayed": "retired", "logged": "api.session"},
    "data.store": {
        "TokenStore": "data.store.reading",
        "Tokens": "data.store.reading",
        "no_validation": "data.store.reading",
    },
    "launch.megatron_model": {"PAX_NORM_EPSILON": "catalog.shape"},
    "planning.optimizer_cost": {"optimizer_cost": "retired"},
    "planning.workload": {"Transformer": "catalog.shape:Shape"},
    "recipes.configs": {"is_a": "training.config_parts"},
    "recipes.variants": {"realize": "training.subclasses"},
    "training.admission": {"Admission": "training.claiming:FolderClaim"},
    "training.checkpoint_files": {"Note": "storage.checkpoint_files:CheckpointRecord"},
    "training.evaluation": {
        "Restored": "training.evaluation.scoring",
        "evaluate": "training.evaluation.scoring",
        "evaluate_hellaswag": "training.evaluation.scoring",
        "restored": "training.evaluation.scoring",
    },
    "training.job_folder": {
        "JobFolder": "training.tracking.job_tracker",
        "METRICS_FILE": "storage.metrics_file",
    },
    "training.meeting": {"Meeting": "training.hosts.agreement:StepAgreement"},
    "training.position": {"Position": "training.feeding.position:DataPosition"},
    "training.restoring": {"UnreadableError": "training.checkpoints.arrays"},
}

_PACKAGE = "paxml_exps."
_TOOLS = Path(__file__).parents[1] / "tools"


def _full_name(module: str) -> str:
    """The generators are no part of the wheel, so only a checkout has them."""
    if module.startswith("tools.") and f"{_PACKAGE}tools" not in sys.modules:
        spec = importlib.util.spec_from_file_location(f"{_PACKAGE}tools", _TOOLS / "__init__.py")
        if not (spec and (_TOOLS / "generate.py").exists()):
            raise ImportError(f"{module} writes the project's own docs. Use it in a checkout.")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return _PACKAGE + module


def _add_names(module: ModuleType, released: str) -> None:
    homes = vars(module).setdefault("_moved_names", {})
    for name, home in NAMES.get(released, {}).items():
        homes[name] = home if ":" in home else f"{home}:{name}"

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, _, member = homes[name].partition(":")
        return getattr(importlib.import_module(_PACKAGE + home), member)

    vars(module)["__getattr__"] = find


class _Alias:
    """Loads a moved module. Both names then stand for one object."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        released = module.__name__.removeprefix(_PACKAGE)
        sys.modules[module.__name__] = now = importlib.import_module(_full_name(MODULES[released]))
        _add_names(now, released)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        now = _full_name(MODULES[name.removeprefix(_PACKAGE)])
        return compile(f"import runpy; runpy.run_module({now!r}, None, __name__)", name, "exec")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_names(module, module.__name__.removeprefix(_PACKAGE))


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE):
            return None
        if (released := name.removeprefix(_PACKAGE)) in MODULES:
            return ModuleSpec(name, _Alias())  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if released in NAMES else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
