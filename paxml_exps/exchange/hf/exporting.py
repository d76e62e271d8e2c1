"""From a checkpoint to the folder that transformers loads."""

import json
import logging
import os
from typing import Any

import jax
import numpy as np
from etils import epath
from paxml import partitioning
from praxis import base_hyperparams, base_layer, py_utils
from safetensors import numpy as safetensors

from paxml_exps import storage
from paxml_exps.catalog import checks, inputs
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.data import input_tokenizer
from paxml_exps.data.store import encoders
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import (
    hf_config,
    hf_weights,
    model_files,
    new_folder,
    pax_config,
    pax_weights,
    tokenizer_files,
)
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.storage import imported, job_folder
from paxml_exps.storage.checkpoint_files import find_checkpoint
from paxml_exps.training import environment
from paxml_exps.training.evaluation import scoring
from paxml_exps.training.tracking import export_facts

_log = logging.getLogger(__name__)

_MOST_ANCESTORS = 20  # a folder may have been replaced by a run that started from it


def on_one_device(_: Any, task: Any) -> Any:
    """With the axes of the declared mesh, so that any machine can read a pod's checkpoint."""
    if task.model.ici_mesh_shape is None:
        return partitioning.PmapPartitioner(init_is_eval=False)
    mesh = np.reshape(jax.local_devices()[:1], [1] * len(task.model.ici_mesh_shape))
    return partitioning.PjitPartitioner(
        init_is_eval=False, reshard_inputs=True, task=task, device_mesh=mesh
    )


def read_weights(experiment: Any, step: int, checkpoint: epath.Path) -> hf_weights.Weights:
    """Those that validation uses."""
    with scoring.restored(experiment, step, checkpoint, on_one_device) as run:
        params = run.state.mdl_vars[base_layer.PARAMS]
        if run.partitioner.global_mesh is None:
            params = py_utils.maybe_unreplicate_for_fully_replicated(params)
        params_p = run.partitioner.get_train_state_metadata().var_weight_hparams
        return pax_weights.by_layer(params, params_p[base_layer.PARAMS])


def _decoder(experiment: Any, record: dict[str, Any]) -> Decoder:
    """A model keeps its context, even if it has since trained on shorter sequences."""
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    before = export_facts.initial_positions(record, experiment.spec().attributes)
    positions = max(provider.get_input_specs().ids.shape[1], before or 0)
    decoder = pax_config.decoder_of(experiment, positions)
    if before is None and decoder.is_llama:  # GPT-2's is the size of a weight
        _log.warning(
            "No record gives the context of the weights that this run started from, so "
            "max_position_embeddings is its MAX_SEQ_LEN, %d. If theirs was longer, export with "
            "--set MAX_SEQ_LEN=N.",
            positions,
        )
    return decoder


def _in_the_import(record: dict[str, Any], encoder: encoders.Encoder) -> str | None:
    """The same tokenizer in the import that the run descends from, where its settings are."""
    for _ in range(_MOST_ANCESTORS):
        if not (initial := source_of_weights(record.get("attributes", {}))):
            break
        if "://" not in initial:
            initial = os.path.join(record.get("working_directory", ""), os.path.expanduser(initial))
        try:
            folder = find_checkpoint(initial)[1].parent.parent
            record = job_folder.read_record(folder)
        except InputError:
            _log.warning(
                "The run started from %s, which cannot be read. If that was an import, the export "
                "lacks its tokenizer's settings and special ids, unless you pass its --tokenizer.",
                initial,
            )
            break
        if imported.KEY in record:
            file = storage.at(str(folder)) / encoder.file_name
            return str(file) if file.read_if_present() == encoder.content else None
    return None


def export_model(
    experiment: Any, step: int, checkpoint: epath.Path, tokenizer: str | None, out: str
) -> dict[str, Any]:
    """`tokenizer` is the digest of the run's own. Call `trainer.prepare()` first."""
    place, spec = new_folder.free_place(out), experiment.spec()
    checks.require_no_errors(checks.check_structure(spec))
    environment.allow_credentials_for(*spec.attributes.values())
    record = job_folder.read_record(checkpoint.parent.parent)
    decoder = _decoder(experiment, record)
    kind, config = hf_config.kind_for(decoder), hf_config.write(decoder)
    config.update(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    with new_folder.filling(place) as folder:
        if file := input_tokenizer.tokenizer_file(experiment):
            encoder = input_tokenizer.checked_encoder(file, decoder.vocabulary, tokenizer)
            if inputs.store_holding(file):  # a store keeps none of its settings
                file = _in_the_import(record, encoder) or file
            data = inputs.main_corpus(spec.attributes.get("DATA"))
            separator = record.get(export_facts.EOS_ID, export_facts.separator(data))
            config.update(tokenizer_files.give(encoder, file, data, folder, separator))
        else:
            _log.warning("The run's input has no tokenizer file, so the export has none.")
        tensors = hf_weights.from_pax(decoder, kind, read_weights(experiment, step, checkpoint))
        (folder / model_files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        safetensors.save_file(tensors, folder / model_files.WEIGHTS, metadata={"format": "pt"})
        # safetensors writes a file that only its owner can read.
        (folder / model_files.WEIGHTS).chmod((folder / model_files.CONFIG).stat().st_mode)
    return {"model_type": kind, "step": step, "params": sum(t.size for t in tensors.values())}
