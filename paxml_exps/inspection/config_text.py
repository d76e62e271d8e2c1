"""Fiddle configs as sorted `path: value` lines."""

from paxml import base_experiment
from praxis import base_hyperparams

from paxml_exps.catalog.describe import describe
from paxml_exps.training import pax_patches


def config_fields(experiment: base_experiment.BaseExperiment) -> dict[str, str]:
    """Returns every field of the task and of each dataset, defaults included."""
    pax_patches.install()  # also for an experiment that is not ours
    describe(experiment)  # which notes its secrets, so that the text leaves them out
    configs = {"task": experiment.task()}
    configs.update({f"datasets[{i}]": p for i, p in enumerate(experiment.datasets())})
    fields = {}
    for prefix, config in configs.items():
        for line in base_hyperparams.nested_struct_to_text(config).splitlines():
            path, _, value = line.partition(" : ")
            fields[f"{prefix}.{path}"] = "None" if value == "NoneType" else value
    return dict(sorted(fields.items()))
