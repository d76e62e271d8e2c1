"""Whether a checkpoint fits an experiment's weights."""

from etils import epath
from paxml import trainer_lib
from praxis import base_hyperparams, base_layer, pytypes

from paxml_exps.data.seqio_tasks import vocabulary_digest
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats.checkpoint_files import step_of
from paxml_exps.formats.record import Input
from paxml_exps.provenance import makeup
from paxml_exps.provenance.new_weights import NewWeights
from paxml_exps.training.checkpoints import carrying
from paxml_exps.training.conditions import weights as conditions
from paxml_exps.training.origins import code, pax_dump

_SHOWN = 3


def _variables(experiment: Experiment) -> pytypes.NestedHParams:
    task = base_hyperparams.instantiate(experiment.task())
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
    with base_layer.JaxContext.new_context():
        return task.model.abstract_init_with_metadata(specs)


def misfits(experiment: Experiment, checkpoint: epath.Path, *, carries: bool = False) -> list[str]:
    """Describes the first few weights that differ. It traces the model, which takes seconds.

    A run that `carries` the weights alone may have new ones. It is refused here if they do not fit.
    """
    if not (saved := carrying.stored_forms(checkpoint)):
        return []
    variables = _variables(experiment)
    if carries:
        transfer = carrying.Transfer.of(checkpoint, variables, NewWeights.of(experiment.spec()))
        transfer.require_complete(type(experiment).__name__)
        return []
    needed = {path: array.whole for path, array in carrying.arrays_of(variables).items()}
    lines = [
        f"{name}: {saved.get(name, 'absent')} there, {needed.get(name, 'absent')} here"
        for name in sorted({*saved, *needed})
        if saved.get(name) != needed.get(name)
    ]
    return lines[:_SHOWN] + [f"and {len(lines) - _SHOWN} more weights"] * (len(lines) > _SHOWN)


def require_fit(experiment: Experiment, checkpoint: epath.Path) -> None:
    """Refuses weights of other shapes, and those that were trained as another model."""
    conditions.require_fit(type(experiment).__name__, checkpoint, misfits(experiment, checkpoint))
    spec, before = experiment.spec(), makeup.of_weights(step_of(checkpoint.name), checkpoint)
    now = makeup.of_spec(spec, code=code.of(experiment, spec, only_task=True))
    if before and before.input.vocabulary:
        now = now.replaced(
            input=Input(vocabulary=vocabulary_digest(experiment.train_datasets()[0]))
        )
    found = conditions.of_the_model(before, now) or pax_dump.differences(
        experiment, checkpoint, before
    )
    conditions.require_same_model(spec, checkpoint, found)
