"""From a Hugging Face model to a job folder: run.json, the tokenizer, and the weights at step 0."""

import functools
import hashlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from paxml import checkpoint_paths, train_states, trainer_lib
from praxis import base_hyperparams, base_layer

from paxml_exps import storage
from paxml_exps.catalog import checks
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import (
    families,
    hf_config,
    hf_weights,
    new_folder,
    pax_arrays,
    pax_config,
    pax_weights,
    quantized,
    tensor_files,
    tokenizer_files,
)
from paxml_exps.exchange.hf.adapters.folder import AdapterFiles, Contents
from paxml_exps.exchange.hf.adapters.reading import Adapted
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.mapping import quantization
from paxml_exps.exchange.hf.model_files import ModelFiles
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import imported
from paxml_exps.formats.checkpoint_files import CheckpointFiles, CheckpointRecord
from paxml_exps.recipes.variants import variant
from paxml_exps.training.checkpoints.piecewise import SaveInParts
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import RunState

# The tiny experiments start from random weights. Their rate would undo what a model has learnt.
_TO_TRAIN_ON = {
    "LEARNING_RATE": 5e-5,
    "TARGET_LOG_PPLX": None,
    "CHECKPOINT_POLICY": "SAVE_NOTHING",
    "LOSS_CHUNK_TOKENS": 1024,
}
_FOR_LLAMA = {
    "OPTIMIZER": "adamw",
    "NORMALIZE_GRADIENTS": False,
    "CLIP_GRADIENT_NORM_TO_VALUE": 1.0,
}


def _dtype_of(tensors: Iterable[object]) -> str:
    """Returns the type that holds every tensor as it was saved, leaving out quantized ones."""
    codes = {tensor.code for tensor in tensors if isinstance(tensor, tensor_files.Saved)}
    return "bfloat16" if codes == {"BF16"} else "float16" if codes == {"F16"} else "float32"


def _experiment(
    decoder: Decoder, own: Mapping[str, object], tokenizer: object, is_scanned: bool, resets: object
) -> Experiment:
    """Today's models keep documents apart, unless an export says that its run did not."""
    attributes = {
        **decoder.attributes,
        **_TO_TRAIN_ON,
        **(_FOR_LLAMA if decoder.is_llama else {}),
        "MAX_SEQ_LEN": min(decoder.positions, imported.LONGEST_SEQUENCE),
        "USE_REPEATED_LAYER": is_scanned,
        "TOKENIZER": str(tokenizer),
        "DATA": None,
        "RESET_AT_DOCUMENTS": resets if isinstance(resets, bool) else decoder.is_llama,
        **own,
    }
    experiment = variant(pax_config.recipe_for(decoder), attributes)()
    checks.require_no_errors(checks.check_structure(experiment.spec()))
    return experiment


def _paths(tree: object) -> list[tuple[str, ...]]:
    leaves = jax.tree_util.tree_flatten_with_path(tree)[0]
    return [tuple(key.key for key in path) for path, _ in leaves]


class ToFill(NamedTuple):
    """One of a model's arrays. It stacks the weights that `names` lists, which are all alike."""

    names: list[str]
    whole: jax.ShapeDtypeStruct
    weight: jax.ShapeDtypeStruct


class WeightsWriter:
    """Writes an experiment's weights, without an optimizer's state, as the checkpoint of step 0."""

    def __init__(self, experiment: Experiment) -> None:
        task = base_hyperparams.instantiate(experiment.task())
        provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
        specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
        with base_layer.JaxContext.new_context():
            every = task.model.abstract_init_with_metadata(specs)
        variables_p = {name: every[name] for name in pax_arrays.COLLECTIONS if name in every}
        self._variables = pax_weights.shapes(variables_p)
        in_one = pax_arrays.in_one_tree(variables_p)
        by_path = dict(zip(_paths(in_one), pax_weights.in_order(in_one), strict=True))
        leaves = _paths(variables_p), *map(jax.tree.leaves, (self._variables, variables_p))
        self.arrays = [
            ToFill(by_path[path[1:]], whole, jax.ShapeDtypeStruct(tuple(p.shape), p.dtype))
            for path, whole, p in zip(*leaves, strict=True)
        ]

    def write(self, contents: Sequence[Iterable[np.ndarray]], folder: storage.Location) -> bool:
        """`contents` has the weights of each array. If any is not finite, it returns False."""
        shapes = train_states.TrainState(
            jax.ShapeDtypeStruct((), np.uint32), self._variables, [], ()
        )
        checkpoint = CheckpointFiles(folder).folder / checkpoint_paths.checkpoint_name(0)
        save = SaveInParts(shapes, [[np.zeros((), np.uint32)], *contents])
        return save.write(checkpoint, CheckpointRecord(0, "", "", {})) is not None


def _save(
    experiment: Experiment, weights: Mapping[str, np.ndarray], folder: storage.Location
) -> None:
    writer = WeightsWriter(experiment)
    names = [array.names for array in writer.arrays]
    assert {n for each in names for array in each for n in pax_arrays.held_by(array)} == {*weights}
    array_of = functools.partial(pax_arrays.array_of, weights)
    if not writer.write([map(array_of, each) for each in names], folder):
        raise InputError("The model has weights that are not finite. Download it again.")


def import_model(
    name: str,
    out: str,
    *,
    revision: str | None = None,
    tokenizer: str | None = None,
    adapter: str | None = None,
    is_scanned: bool = True,
) -> dict[str, Any]:
    """Returns what run.json says of the import. Call `trainer.prepare()` first."""
    place, model = new_folder.free_place(out), ModelFiles(name, revision)
    config = model.config()
    decoder, model_type = hf_config.read(config, name), str(config["model_type"])
    family, kind = families.FAMILIES[model_type], families.text_kind(model_type)
    packing, vocabulary = quantization.read(family.config(config, name)), decoder.values.VOCAB_SIZE
    peft = None if adapter is None else AdapterFiles(adapter, model)
    contents = peft and Contents(peft, decoder, family)
    with new_folder.filling(place, direct=["checkpoints/*"]) as folder:
        tuned = peft if peft and peft.has_tokenizer else model
        encoder = tokenizer_files.take(tuned, kind, tokenizer, folder, vocabulary)
        if encoder.pieces > vocabulary:
            raise InputError(
                f"The tokenizer has {encoder.pieces:,} pieces, but {name} has embeddings for only "
                f"{vocabulary:,}. Pass the one that it was trained with as --tokenizer."
            )
        settings = place / encoder.file_name, is_scanned, config.get(hf_config.RESETS)
        experiment = _experiment(decoder, {}, *settings)
        tensors = quantized.restored(model.tensors().saved, packing, name)
        weights = hf_weights.ToPax(decoder, model_type, tensors, name)
        adapted = contents and Adapted(weights, decoder, contents)
        if adapted:
            experiment = _experiment(adapted.decoder, adapted.attributes, *settings)
        home = place if isinstance(place, storage.Location) else storage.at(folder)
        _save(experiment, adapted or weights, home)
        about = {
            "model": name,
            "revision": revision,
            "model_type": kind,
            "params": weights.params + (adapted.added if adapted else 0),
            "dtype": _dtype_of(tensors[each] for each in weights.parameter_tensors),
            "positions": decoder.positions,
            "tokenizer": encoder.file_name,
            **({"part_of": model_type} if model_type != kind else {}),
            **({"adapter": adapter, "replaced": adapted.replaced} if adapted else {}),
        }
        digest = hashlib.sha256(encoder.content).hexdigest()
        facts = {"run_id": uuid.uuid4().hex[:12], "input": {"tokenizer": digest}}
        record = JobFolder(folder, experiment.spec(), {**facts, imported.KEY: about})
        record.start(0, 0)
        record.finish(RunState.FINISHED, 0)
    return about
