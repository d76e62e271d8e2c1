"""Job folders: what a run has recorded, and what can be done with its checkpoints."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from paxml_exps import storage
from paxml_exps.api import generating, stored
from paxml_exps.api.results import with_notes
from paxml_exps.api.status import Status, status
from paxml_exps.catalog.overrides import Data, Path, as_sets
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import export_options
from paxml_exps.formats import checkpoint_files, job_folder
from paxml_exps.formats.metrics_file import Row
from paxml_exps.lookup.stored_run import StoredRun, find_run
from paxml_exps.training import environment
from paxml_exps.training.evaluation.sampling import Messages, Prompt, Sampling
from paxml_exps.training.tracking.trackers import RunState

if TYPE_CHECKING:
    import numpy as np


def _stops(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


class Run:
    """A job folder. Each property reads it anew, so it follows a run that is still going."""

    def __init__(
        self,
        job_dir: str,
        *,
        experiment: str | type | None = None,
        modules: Sequence[str] = (),
        sets: Sequence[str] = (),
    ) -> None:
        self.job_dir = job_dir
        self._experiment, self._modules, self._sets = experiment, modules, sets

    def __repr__(self) -> str:
        return f"open_run({self.job_dir!r})"

    @property
    def record(self) -> dict[str, Any]:
        """Returns all of run.json."""
        if record := job_folder.read_record(self.job_dir):
            return record
        raise InputError(f"{self.job_dir} has no run.json, so only its checkpoints can be read.")

    @property
    def state(self) -> RunState:
        return RunState(self.record["state"])

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def experiment(self) -> str:
        return self.record["experiment"]

    @property
    def attributes(self) -> dict[str, object]:
        return self.record["attributes"]

    @property
    def notices(self) -> list[dict[str, object]]:
        """Returns the run's warnings, each with its `step` and `text`."""
        return self.record.get("notices", [])

    @property
    def metrics(self) -> list[Row]:
        """Returns the rows of metrics.jsonl."""
        return job_folder.read_metrics(self.job_dir)

    @property
    def checkpoints(self) -> list[int]:
        """Returns the steps that have a checkpoint, oldest first."""
        return list(checkpoint_files.CheckpointFiles(self.job_dir).steps())

    def status(self, target: str | None = None, slices: int | None = None) -> Status:
        """Reports its progress, speed and lost time. `target` is for a run without a plan."""
        return status(self.job_dir, target, slices, self._modules)

    def _at(
        self, step: int | None, tokenizer: Path | None = None, data: Data | None = None
    ) -> StoredRun:
        chosen = (self._experiment, tokenizer, self._sets, self._modules, data)
        return find_run(self.job_dir, step, *chosen)

    def weights(self, step: int | None = None) -> "dict[str, np.ndarray]":
        """Returns the weights that validation uses. A layer's names start with its number."""
        return stored.weights(self._at(step))

    @with_notes
    def evaluate(
        self, step: int | None = None, *, data: Data | None = None, tokenizer: Path | None = None
    ) -> stored.Evaluation:
        """Scores a checkpoint, by default the newest, on the whole validation set."""
        found = stored.evaluate(self._at(step, tokenizer, data))
        if isinstance(found, stored.PairEvaluation):
            raise InputError("Pairs have no log-perplexity. Call evaluate_pairs(), or pass `data`.")
        return found

    @with_notes
    def evaluate_pairs(
        self, step: int | None = None, *, data: Data | None = None
    ) -> stored.PairEvaluation:
        """Scores a checkpoint of a DPO run on the whole validation set of a store of pairs."""
        found = stored.evaluate(self._at(step, None, data))
        if isinstance(found, stored.Evaluation):
            raise InputError("This validation set holds no pairs. Call evaluate(), or pass `data`.")
        return found

    @with_notes
    def hellaswag(
        self,
        step: int | None = None,
        *,
        file: Path | None = None,
        items: int | None = None,
        tokenizer: Path | None = None,
    ) -> stored.HellaSwagScore:
        named = None if file is None else os.fspath(file)
        return stored.hellaswag(self._at(step, tokenizer), named, items)

    @with_notes
    def evaluate_tasks(
        self,
        *tasks: Path,
        step: int | None = None,
        items: int | None = None,
        fewshot: int | None = None,
        include_path: Path | None = None,
        chat: bool = False,
        tokenizer: Path | None = None,
    ) -> generating.TaskScores:
        """Scores tasks of lm-evaluation-harness, each a name or a YAML file."""
        run = self._at(step, tokenizer)
        return generating.evaluate_tasks(run, tasks, items, fewshot, include_path, chat=chat)

    @with_notes
    def generate(
        self,
        *prompts: Prompt | Messages,
        chat: bool = False,
        system: str | None = None,
        step: int | None = None,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = Sampling.seed,
        stop: str | Sequence[str] = (),
        tokenizer: Path | None = None,
    ) -> generating.Generation:
        """Continues each prompt, which is a text or a list of ids. Temperature 0 is greedy.

        With `chat` it answers each, and a prompt is a user's message or a list of messages.
        """
        most = Sampling.tokens(max_tokens, chat=chat)
        sampling = Sampling(most, temperature, top_k, top_p, seed, _stops(stop))
        run = self._at(step, tokenizer)
        return generating.generate(run, prompts, sampling, chat=chat, system=system)

    def chat(
        self,
        step: int | None = None,
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = Sampling.seed,
        stop: str | Sequence[str] = (),
        tokenizer: Path | None = None,
    ) -> generating.Chat:
        """Reads the weights once, and returns a conversation whose `say` gives each answer."""
        most = Sampling.tokens(max_tokens, chat=True)
        sampling = Sampling(most, temperature, top_k, top_p, seed, _stops(stop))
        return generating.Chat(self._at(step, tokenizer), sampling, system)

    @with_notes
    def export_hf(
        self,
        out: Path,
        step: int | None = None,
        *,
        tokenizer: Path | None = None,
        dtype: str = export_options.DTYPE,
        max_shard_size: int | str = export_options.SHARD_SIZE,
        adapter: bool = False,
    ) -> stored.Exported:
        """Writes a checkpoint as the folder that transformers loads, or with `adapter` PEFT."""
        run = self._at(step, tokenizer)
        return stored.export_hf(run, os.fspath(out), dtype, max_shard_size, adapter=adapter)


def open_run(
    job_dir: Path,
    /,
    *,
    experiment: str | type | None = None,
    modules: Sequence[str] = (),
    **overrides: object,
) -> Run:
    """`experiment` stands in for the one in run.json. The overrides apply to its checkpoints."""
    environment.keep_off_metadata_server(folder := storage.absolute(os.fspath(job_dir)))
    if not job_folder.read_record(folder):
        checkpoint_files.find_checkpoint(folder)  # which says what is wrong, if it holds none
    return Run(folder, experiment=experiment, modules=modules, sets=as_sets(overrides))


def import_hf(
    model: Path,
    out: Path,
    *,
    adapter: Path | None = None,
    revision: str | None = None,
    tokenizer: Path | None = None,
    unrolled: bool = False,
) -> Run:
    """Makes a job folder from a Hugging Face model: a folder, local or gs://, or a hub name."""
    file, peft = (None if path is None else os.fspath(path) for path in (tokenizer, adapter))
    names = os.fspath(model), os.fspath(out)
    stored.import_hf(*names, adapter=peft, revision=revision, tokenizer=file, unrolled=unrolled)
    return open_run(out)


def average(
    *checkpoints: Path,
    out: Path,
    last: int | None = None,
    experiment: str | type | None = None,
    modules: Sequence[str] = (),
    **overrides: object,
) -> Run:
    """Makes a job folder from the mean of the checkpoints' weights.

    A job folder stands for its newest checkpoint, or for its `last` ones. The other arguments say
    how to read them, as for `open_run`.
    """
    given = [os.fspath(each) for each in checkpoints]
    stored.average(given, os.fspath(out), last, experiment, as_sets(overrides), modules)
    return open_run(out, experiment=experiment, modules=modules)
