"""Samples of text as the SAMPLE_ attributes ask: during training, and in Pax's decoding modes."""

import json
import logging
import types
from collections.abc import Callable

from etils import epath
from paxml import decode_programs, partitioning, programs, tasks_lib
from paxml.train_states import TrainState

from paxml_exps import storage
from paxml_exps.data import input_tokenizer
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training import hosts
from paxml_exps.training.evaluation import batches, codec
from paxml_exps.training.evaluation.generation import Generator
from paxml_exps.training.evaluation.hooks import Evaluation
from paxml_exps.training.evaluation.sampling import Samples, Sampling

_log = logging.getLogger(__name__)

_NAME = "samples"


def can_write(experiment: Experiment) -> bool:
    """Tells whether the experiment is a causal language model with a tokenizer."""
    return batches.is_causal(experiment) and (
        input_tokenizer.own_text_vocabulary(experiment) is not None
        or input_tokenizer.tokenizer_file(experiment) is not None
    )


class SampleEvaluation(Evaluation):
    """Making one raises InputError for anything that would stop it."""

    def __init__(self, every: int, experiment: Experiment, digest: str | None = None) -> None:
        super().__init__(every)
        a = experiment.spec().values
        prompts = a.SAMPLE_PROMPTS or ""
        self._generator = Generator(experiment, codec.of(experiment, None, digest))
        self._prompts = self._generator.encode([prompts] if isinstance(prompts, str) else prompts)
        self._sampling = Sampling(a.SAMPLE_MAX_TOKENS, a.SAMPLE_TEMPERATURE)

    def setup(
        self,
        task: tasks_lib.SingleTask,
        partitioner: partitioning.Partitioner,
        progress: Callable[[], None],
    ) -> None:
        self._partitioner, self._generator.progress = partitioner, progress

    def run(self, state: TrainState, step: int) -> Samples:
        found = self._generator.generate(self._partitioner, state, self._prompts, self._sampling)
        return Samples(step, found)


class SampleProgram(programs.Program):
    """Takes the place of Pax's decode program, and names its files as Pax does."""

    # Pax reads only the name of a program's input.
    decode_input = types.SimpleNamespace(name=_NAME, hparams=types.SimpleNamespace(name=_NAME))

    def __init__(self, experiment: Experiment, digest: str | None) -> None:
        self._samples = SampleEvaluation(1, experiment, digest)

    def setup(
        self,
        task: tasks_lib.SingleTask,
        partitioner: partitioning.Partitioner,
        job_log_dir: epath.Path,
        *_: object,
        **__: object,
    ) -> None:
        self._samples.setup(task, partitioner, lambda: None)
        self._folder = storage.at(job_log_dir) / "decoder_out" / _NAME

    def should_run(self, state: TrainState, train_step: int) -> bool:
        return True

    def run(self, state: TrainState, train_step: int) -> decode_programs.DecodeProgramOutput:
        found = self._samples.run(state.to_eval_state(), train_step)
        if hosts.is_first():
            file = self._folder / f"{programs.get_filename(train_step, 'decoder')}.jsonl"
            file.write("".join(f"{json.dumps(vars(each))}\n" for each in found.samples).encode())
            _log.info("Wrote %s, with step %d's %s", file, train_step, found.describe())
        return decode_programs.DecodeProgramOutput(state, num_decode_steps=1)

    def shutdown(self) -> None:
        pass
