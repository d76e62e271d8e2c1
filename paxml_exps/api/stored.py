"""What is done with checkpoints: scoring, reading, exchanging and averaging them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from paxml_exps.api.results import Result
from paxml_exps.api.session import prepared
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.exchange.averaging import choosing
from paxml_exps.exchange.hf import export_options, new_folder
from paxml_exps.formats.record import Average
from paxml_exps.lookup import paths
from paxml_exps.lookup.stored_run import StoredRun, find_run
from paxml_exps.training import environment
from paxml_exps.training.tracking.trackers import HellaSwag, PairValidation, Validation, loss_of

if TYPE_CHECKING:
    import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation(Result, Validation):
    """Its own fields are for the first validation set, and `validations` has all of them."""

    validations: list[Validation]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairEvaluation(Result, PairValidation):
    """Its own fields are for the first set of pairs, and `validations` has all of them."""

    validations: list[PairValidation]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HellaSwagScore(Result, HellaSwag):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exported(Result):
    model_type: str
    step: int
    params: int


def evaluate(run: StoredRun) -> Evaluation | PairEvaluation:
    paths.require_inputs(run.entry.spec)
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        from paxml_exps.training.evaluation import scoring

        scores = scoring.evaluate(run.entry.load(), run.step, run.checkpoint, run.digest_in_data())
    if not scores or not all(math.isfinite(loss_of(each)) for each in scores):
        raise ExpsError(f"The checkpoint of step {run.step} gives no finite validation loss.")
    if of_pairs := [each for each in scores if isinstance(each, PairValidation)]:
        return PairEvaluation(**vars(of_pairs[0]), validations=of_pairs, notes=tuple(warnings))
    of_text = [each for each in scores if isinstance(each, Validation)]
    return Evaluation(**vars(of_text[0]), validations=of_text, notes=tuple(warnings))


def hellaswag(run: StoredRun, file: str | None, items: int | None) -> HellaSwagScore:
    """Scores the items in `file`. By default it takes the run's own, or else the public set."""
    if items is not None and items < 1:
        raise InputError(f"Score at least 1 of HellaSwag's items, not {items}.")
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        environment.allow_credentials_for(file)
        from paxml_exps.training.evaluation import scoring

        experiment = run.without_data.load()
        score = scoring.evaluate_hellaswag(
            *(experiment, run.step, run.checkpoint, run.tokenizer_digest),
            file=file or experiment.HELLASWAG_FILE,
            most_items=items,
        )
    return HellaSwagScore(**vars(score), notes=tuple(warnings))


def weights(run: StoredRun) -> "dict[str, np.ndarray]":
    with prepared(run.entry, run.job_dir):
        from paxml_exps.exchange.hf import exporting

        return exporting.read_weights(run.without_data.load(), run.step, run.checkpoint)


def export_hf(
    run: StoredRun,
    out: str,
    dtype: str = export_options.DTYPE,
    max_shard_size: int | str = export_options.SHARD_SIZE,
    *,
    adapter: bool = False,
) -> Exported:
    new_folder.free_place(out)  # these four before the slow import
    export_options.require_adapters(run.entry.spec, adapter)
    export_options.require_dtype(dtype)
    shard_bytes = export_options.shard_bytes(max_shard_size)
    with prepared(run.entry, run.job_dir) as warnings:
        from paxml_exps.exchange.hf import exporting

        about = exporting.export_model(
            *(run.without_data.load(), run.step, run.checkpoint, run.tokenizer_digest, out),
            dtype=dtype,
            max_shard_size=shard_bytes,
            adapter=adapter,
        )
    return Exported(**about, notes=tuple(warnings))


def import_hf(model: str, out: str, *, unrolled: bool, **choices: str | None) -> dict[str, Any]:
    """Returns what run.json says of the import."""
    new_folder.free_place(out)
    with prepared(None, out):
        environment.allow_credentials_for(model, *choices.values())
        from paxml_exps.exchange.hf import importing

        return importing.import_model(model, out, is_scanned=not unrolled, **choices)


def average(
    given: Sequence[str],
    out: str,
    last: int | None,
    name: str | type | None,
    sets: Sequence[str],
    modules: Sequence[str],
) -> Average:
    """Returns what run.json says of the average."""
    environment.keep_off_metadata_server(out, *given)
    place = new_folder.free_place(out)
    chosen = choosing.checkpoints(given, last)
    runs = [find_run(each, None, name, None, sets, modules) for each in chosen]  # and pins them
    with prepared(runs[-1].entry, out):
        from paxml_exps.exchange.averaging import folder, sources

        loaded = [
            sources.Source(run.without_data.load(), run.step, run.checkpoint, run.tokenizer)
            for run in runs
        ]
        return folder.write_average(loaded, place)
