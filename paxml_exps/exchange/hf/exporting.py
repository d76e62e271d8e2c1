"""From a checkpoint to the folder that transformers loads."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from paxml import programs, trainer_lib
from praxis import base_hyperparams, base_layer, py_utils

from paxml_exps import storage
from paxml_exps.catalog import checks
from paxml_exps.catalog.layers.kinds.lora import Lora, is_adapter
from paxml_exps.catalog.parametrization import STANDARD, Parametrization
from paxml_exps.catalog.spec import Spec
from paxml_exps.data import input_tokenizer, seqio_tasks
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import (
    export_options,
    hf_config,
    hf_weights,
    new_folder,
    pax_arrays,
    pax_config,
    pax_weights,
    readers,
    tensor_files,
    tokenizer_files,
)
from paxml_exps.exchange.hf.adapters import merging, origin, writing
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.mapping.folding import Folded
from paxml_exps.exchange.hf.mapping.pieces import loaded_pieces
from paxml_exps.exchange.hf.model_files import read_json
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import job_folder, kept_tokenizer
from paxml_exps.formats.record import RunRecord
from paxml_exps.recipes.variants import variant
from paxml_exps.training import environment
from paxml_exps.training.checkpoints import fit
from paxml_exps.training.checkpoints.arrays import UnreadableError
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.piecewise import StoredInSlabs
from paxml_exps.training.evaluation import scoring
from paxml_exps.training.evaluation.scoring import on_one_device
from paxml_exps.training.tracking import export_facts, run_tokenizer

_log = logging.getLogger(__name__)


def read_weights(
    experiment: Experiment, step: int, checkpoint: epath.Path
) -> dict[str, np.ndarray]:
    """Returns the weights that validation uses."""
    with scoring.restored(experiment, step, checkpoint, on_one_device) as run:
        params = pax_arrays.in_one_tree(run.state.mdl_vars)
        if run.partitioner.global_mesh is None:
            params = py_utils.maybe_unreplicate_for_fully_replicated(params)
        params_p = run.partitioner.get_train_state_metadata().var_weight_hparams
        return pax_weights.by_layer(params, pax_arrays.in_one_tree(params_p))


@contextlib.contextmanager
def weights_in(
    experiment: Experiment, step: int, checkpoint: epath.Path
) -> Iterator[Mapping[str, np.ndarray]]:
    """Reads each weight when it is asked for. They are all verified as the block ends."""
    stored = StoredInSlabs(checkpoint)
    if stored.layout is CheckpointLayout.FLAX:  # one file, for one device
        yield read_weights(experiment, step, checkpoint)
        return
    fit.require_fit(experiment, checkpoint)
    task = base_hyperparams.instantiate(experiment.task())
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
    use_ema = scoring.uses_ema(task, checkpoint)
    with base_layer.JaxContext.new_context():
        weights_p = task.model.abstract_init_with_metadata(specs)
    try:
        names = stored.expect(task.create_train_state_unpadded_shapes(weights_p, not use_ema))
        arrays = programs.get_eval_train_state(task, names, use_ema).mdl_vars
        yield pax_weights.InCheckpoint(stored, *map(pax_arrays.in_one_tree, (arrays, weights_p)))
        stored.verify_all()
    except UnreadableError as problem:
        raise InputError(f"Cannot read {checkpoint}: {problem}. Use another one.") from None


def _decoder(experiment: Experiment, record: RunRecord | None) -> Decoder:
    """A model keeps its context, even if it has since trained on shorter sequences."""
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    before = export_facts.initial_positions(record, experiment.spec().attributes)
    positions = max(provider.get_input_specs().ids.shape[1], before or 0)
    for name, without in (("LORA_RANK", merging.WITHOUT_LORA), ("PARAMETRIZATION", STANDARD)):
        if experiment.spec().attributes.get(name):  # which is folded into the weights
            experiment = variant(type(experiment), without)()
    decoder = pax_config.decoder_of(experiment, positions)
    if before is None and decoder.is_llama:  # GPT-2's is the size of a weight
        _log.warning(
            "No record gives the context of the weights that this run started from, so "
            "max_position_embeddings is its MAX_SEQ_LEN, %d. If theirs was longer, export with "
            "--set MAX_SEQ_LEN=N.",
            positions,
        )
    return decoder


def _write_tokenizer(
    experiment: Experiment,
    job_dir: storage.Location,
    record: RunRecord | None,
    digest: str | None,
    vocabulary: int,
    folder: Path,
) -> dict[str, object]:
    """Returns the special ids, as config.json has them."""
    has_own_task = seqio_tasks.has_own_task(experiment.train_datasets()[0])
    file: str | None
    if has_own_task and (kept := kept_tokenizer.find(job_dir)):  # whose file no attribute names
        file, digest = str(kept.file), None
    elif (file := input_tokenizer.tokenizer_file(experiment)) is None:
        _log.warning("The run's input has no tokenizer file, so the export has none.")
        return {}
    encoder = input_tokenizer.checked_encoder(file, vocabulary, digest)
    companions, separators = run_tokenizer.settings_of(experiment, record, file, encoder.content)
    if not companions and (unread := run_tokenizer.origin_of(record, job_dir).unread):
        _log.warning(
            "The run started from %s, which cannot be read. If that was an import, the export "
            "lacks its tokenizer's settings and special ids, unless you pass its --tokenizer.",
            unread,
        )
    return tokenizer_files.give(encoder, companions, folder, separators)


def _dtype(source: kept_tokenizer.ImportedModel | None, is_rounded: bool) -> str:
    """Returns the imported model's type. `is_rounded` says that the run trained on in float32."""
    dtype = (source and source.dtype) or "float32"
    if dtype != "float32" and is_rounded:
        _log.warning(
            "The weights are rounded to %s, as the imported model's were. The run computed in "
            "float32, and --dtype float32 keeps even its smallest updates.",
            dtype,
        )
    return dtype


def _dtype_with_adapters(dtype: str, is_merged: bool) -> str:
    """An adapter's update is often below the last bit that a weight has in 16 bits."""
    if dtype == export_options.DTYPE:
        return "float32"
    if dtype != "float32" and is_merged:
        _log.warning(
            "Rounding the merged weights to %s can lose much of the adapters' update. Without "
            "--dtype, or with --adapter, all of it is kept.",
            dtype,
        )
    return dtype


def _kind(decoder: Decoder, preferred: str | None, weights: Mapping[str, np.ndarray]) -> str:
    """Keeps the imported family, unless the model has changed or has learnt what that lacks."""
    kind = hf_config.kind_for(decoder, preferred)
    lacked = hf_weights.lacked(decoder, kind)
    if not (learnt := [said for name, said in lacked.items() if weights[name].any()]):
        return kind
    other = hf_config.kind_for(decoder)  # `decoder_of` has made sure that this one fits
    _log.warning("It has learnt %s, which %s lacks, so it is a %s.", learnt[0], kind, other)
    return other


def _write_adapter(
    spec: Spec,
    checkpoint: epath.Path,
    decoder: Decoder,
    kind: str,
    arrays: Mapping[str, np.ndarray],
    folder: Path,
    dtype: str,
) -> int:
    """Returns how many parameters the adapter has."""
    lora = Lora(spec.values)
    weights = pax_arrays.Apart(merging.Merged(arrays, lora.scale))
    own = arrays.outside_base() if isinstance(arrays, pax_weights.InCheckpoint) else arrays
    base = origin.find(checkpoint, weights, (w for name in own for w in pax_arrays.held_by(name)))
    base.require_same_model(decoder, kind, spec.attributes)
    factors = pax_arrays.Apart({name: arrays[name] for name in arrays if is_adapter(name)})
    model = hf_weights.FromPax(decoder, kind, weights, loaded_pieces)
    adapter = writing.Adapter(model, FAMILIES[kind], dict(factors), base.changed)
    adapter.write(folder, lora, dtype, *base.name())
    return adapter.params


def _write_special_ids(ids: Mapping[str, object], folder: Path) -> None:
    """An adapter has no config.json to hold them."""
    path = folder / kept_tokenizer.GENERATION
    known = {key: value for key, value in ids.items() if value is not None}
    settings = known | (read_json(path) if path.exists() else {})
    path.write_text(json.dumps(settings, indent=2) + "\n")


def export_model(
    experiment: Experiment,
    step: int,
    checkpoint: epath.Path,
    tokenizer: str | None,
    out: str,
    *,
    dtype: str = export_options.DTYPE,
    max_shard_size: int | str = export_options.SHARD_SIZE,
    adapter: bool = False,
) -> dict[str, Any]:
    """`tokenizer` is the digest of the run's own. Call `trainer.prepare()` first."""
    export_options.require_dtype(dtype)
    shard_bytes = export_options.shard_bytes(max_shard_size)
    place, spec = new_folder.free_place(out), experiment.spec()
    checks.require_no_errors(checks.check_structure(spec))
    export_options.require_adapters(spec, adapter)
    environment.allow_credentials_for(*spec.attributes.values())
    record = job_folder.read_typed(job_dir := storage.at(checkpoint.parent.parent))
    decoder, source = (
        _decoder(experiment, record),
        run_tokenizer.origin_of(record, job_dir).imported,
    )
    if spec.attributes.get("LORA_RANK"):
        dtype = _dtype_with_adapters(dtype, is_merged=not adapter)
    elif dtype == export_options.DTYPE:
        is_precise = spec.attributes.get("FPROP_DTYPE") == "float32"
        dtype = _dtype(source, is_precise and not (record and record.imported))
    ids: dict[str, object] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    with new_folder.filling(place, direct=[tensor_files.EVERY_SHARD]) as folder:
        ids |= _write_tokenizer(
            experiment, job_dir, record, tokenizer, decoder.values.VOCAB_SIZE, folder
        )
        with weights_in(experiment, step, checkpoint) as arrays:
            merged = pax_arrays.Apart(merging.Merged.of(arrays, spec.values))
            weights = Folded(merged, Parametrization(spec.values).multipliers, decoder.values)
            kind = _kind(decoder, source.model_type if source else None, weights)
            weights.require_room_in(dtype, FAMILIES[kind].places)
            if adapter:
                params = _write_adapter(spec, checkpoint, decoder, kind, arrays, folder, dtype)
                _write_special_ids(ids, folder)
                return {"model_type": kind, "step": step, "params": params}
            tensors = hf_weights.FromPax(decoder, kind, weights)
            for shard in tensor_files.write(
                folder,
                tensors.shapes,
                tensors.tensor,
                np.dtype(dtype),
                shard_bytes,
                tensors.buffers,
            ):
                if isinstance(place, storage.Location):
                    (place / shard.name).upload(shard)
                    shard.unlink()
        config = readers.config_for(decoder, kind, dtype) | ids
        if spec.reads_data:
            config[hf_config.RESETS] = spec.values.RESET_AT_DOCUMENTS
        (folder / hf_config.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    return {"model_type": kind, "step": step, "params": tensors.params}
