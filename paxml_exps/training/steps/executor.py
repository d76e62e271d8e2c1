"""Pax's executor, made to validate, to record, to resume exactly and to stop when it should."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import jax
from etils import epath
from paxml import partitioning, programs, tasks_lib
from paxml.train_states import TrainState
from praxis import base_input, pax_fiddle

from paxml_exps import pax_adapter
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.errors import ExpsError, StoppedError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import CHECKPOINTS, CheckpointFiles, CheckpointRecord
from paxml_exps.formats.spikes import SpikeKind
from paxml_exps.training import hosts, pax_patches
from paxml_exps.training.checkpoints.checkpointer import Checkpointer, CheckpointHooks
from paxml_exps.training.evaluation.batches import validation_batch
from paxml_exps.training.evaluation.hooks import Evaluation
from paxml_exps.training.evaluation.validation import ValidationProgram
from paxml_exps.training.feeding import epochs
from paxml_exps.training.feeding.position import DataPosition, completed_from_record
from paxml_exps.training.hosts.agreement import StepAgreement
from paxml_exps.training.hosts.signals import StopRequest
from paxml_exps.training.preferences.gaps import Pairs, Scorer
from paxml_exps.training.preferences.reference import ReferenceScores
from paxml_exps.training.preferences.run import RunOnPairs
from paxml_exps.training.spikes.recovery import Recovery
from paxml_exps.training.starting.claiming import FolderClaim
from paxml_exps.training.steps import failures
from paxml_exps.training.steps.books import Books
from paxml_exps.training.steps.controls import RunControls
from paxml_exps.training.steps.evaluating import Evaluations
from paxml_exps.training.steps.program import GuardedProgram
from paxml_exps.training.steps.target import StopWatcher, still_at_target
from paxml_exps.training.tracking import clock
from paxml_exps.training.tracking.recorder import DivergedError, scalar
from paxml_exps.training.tracking.timeline import Activity, Timeline
from paxml_exps.training.tracking.trackers import RunState, Tracker
from paxml_exps.training.tracking.updates import Updates

_log = logging.getLogger(__name__)

_SECONDS_FOR_THE_INPUT = 10  # to save its place after a stop, once the weights are safe


class ExecutedExperiment(Experiment, Protocol):
    """An experiment with the further hooks that the executor calls."""

    def claim(self, job_dir: epath.PathLike) -> FolderClaim: ...

    def release(self) -> None: ...

    def evaluations(self) -> list[Evaluation]: ...

    def trackers(self, job_dir: epath.Path) -> list[Tracker]: ...

    def validates_before(self, first_step: int) -> bool: ...


class Executor(pax_adapter.Executor):
    def __init__(self, experiment: ExecutedExperiment) -> None:
        super().__init__()
        self._experiment = experiment
        self._cleanup = contextlib.ExitStack()
        self._watcher: StopWatcher | None = None
        self._at_target = False
        self._watchdog: hosts.Watchdog | None = None
        self._timeline = Timeline(clock.began())
        self._on_pairs: RunOnPairs | None = None
        self._reference: ReferenceScores | None = None

    def has_train_input(self, config: pax_fiddle.Config, pipeline: base_input.BaseInput) -> None:
        self._position = DataPosition(config, pipeline, self._claim.makeup.input)
        self._cleanup.callback(lambda: self._position.close())  # a rollback replaces it

    def setup(
        self,
        jax_task: tasks_lib.SingleTask,
        job_log_dir: epath.Path,
        checkpointer: pax_patches.UnbuiltCheckpointer,
        partitioner: partitioning.Partitioner,
        input_specs_provider: base_input.BaseInputSpecsProvider,
        train_input_p: pax_fiddle.Config,
        train_program: programs.BaseTrainProgram,
        eval_programs: Sequence[programs.BaseEvalProgram],
        decode_programs: Sequence[programs.Program],
        early_stopping_fn: Callable[..., bool] | None,
        **options: object,
    ) -> None:
        with failures.without_traceback():
            self._hooks = self._experiment.evaluations()
            self._claim = self._experiment.claim(job_log_dir)
        self._controls = RunControls.of(self._experiment.spec(), self._claim.initial)
        self._files = CheckpointFiles(self._claim.folder)
        self._request = self._cleanup.enter_context(contextlib.closing(StopRequest()))
        self._cleanup.callback(self._experiment.release)  # which no further signal interrupts
        self._books = Books(self._claim, lambda: self._experiment.trackers(self._claim.folder))
        self._recorder = self._books.recorder
        if not eval_programs and jax_task.train.eval_interval_steps:  # no --eval_on_test
            eval_programs = self._experiment.eval_programs()
        self._watcher = early_stopping_fn and StopWatcher(
            early_stopping_fn, lambda: self._evaluations.at_stop(), self._claim.folder / CHECKPOINTS
        )
        self._saves, self._other_programs = checkpointer.saves, [*eval_programs, *decode_programs]
        with self._recording_failure():
            self._recovery = Recovery(self._files, self._claim, self._controls, saves=self._saves)
            if Pairs.read_by(train_input_p):
                validated = (p.input_p for p in eval_programs if isinstance(p, ValidationProgram))
                batch = validation_batch(self._experiment)
                scorer = Scorer(partitioner, batch, self._request.check)
                inputs = [train_input_p, *validated]
                self._on_pairs = RunOnPairs(self._claim, jax_task, inputs, scorer)
            super().setup(
                jax_task,
                epath.Path(self._claim.mirror.path),
                self._our_checkpointer(checkpointer, jax_task),
                partitioner,
                input_specs_provider,
                train_input_p,
                train_program,
                eval_programs,
                decode_programs,
                self._watcher,
                **{**options, "exit_after_ondemand_checkpoint": False},  # GuardedProgram does that
            )
            self._begin(int(scalar(self.train_state.step)))

    def _our_checkpointer(
        self, unbuilt: pax_patches.UnbuiltCheckpointer, task: tasks_lib.SingleTask
    ) -> Checkpointer:
        hooks = CheckpointHooks(
            self._claim.run_id,
            self._claim.start_id,
            self._claim.lock,
            after_copy=self._save_position,
            after_commit=self._books.has_checkpoint,
            before_going_on=self._before_going_on,
            before_pruning=lambda: self._position.wait(),
            stood_still=self._books.stood_still_to_save,
            learners=task.learners,
            timeline=self._timeline,
        )
        ours = Checkpointer(unbuilt, self._files, self._controls, self._before_save, hooks)
        self._cleanup.callback(ours.close, wait=False)
        return ours

    def _before_going_on(self, checkpoint: str) -> None:
        if self._on_pairs:
            self._on_pairs.before_going_on_from(checkpoint)

    def _begin(self, step: int) -> None:
        total = int(self.task.train.num_train_steps)
        is_resumed = self.checkpointer.step_to_restore is not None
        goes_on = is_resumed or self._controls.is_branch
        note = self.checkpointer.note if goes_on else None
        # The step at which the run took its first batch.
        self._origin = step - note.batches if note else 0 if goes_on else step
        facts = self._claim.makeup.attributes  # a resume need not name its first weights again
        if is_resumed and not note and source_of_weights(facts) and not facts.get("BRANCH_FROM"):
            self._origin = self._claim.first_step
        self._position.begin_at(self._origin)
        self._at_target = is_resumed and still_at_target(note, self._controls.target)
        if self._at_target:
            total = step
        elif goes_on and step < total:
            if is_resumed:
                self._books.announce_resume(step)
            self._restore_position(step, note, is_resumed=is_resumed)
        elif not is_resumed and (theirs := self.checkpointer.note):
            self._position.warn_of_repeats(
                str(self._controls.initial), theirs.batches, theirs.stream
            )
        if pairs := self._on_pairs:
            self._reference = pairs.scores(self.train_state, step, note, is_resumed=is_resumed)
            self._reference.give_to(self._position.pipeline)
        self._position.start_reading()
        if step < total:
            input_p, batches = self._experiment.train_datasets()[0], total - self._origin
            epochs.announce_coverage(input_p, batches, self._position.rows_trained_on(batches))
        self._begin_counts(note, step, total, is_resumed=is_resumed)
        self._start_recording(note if is_resumed else None, step, total)
        if scores := self._reference:  # once the folder has a record, and before a checkpoint
            hosts.from_first(lambda: scores.keep_in(self._claim.folder))
        self._guard(total)

    def _restore_position(
        self, step: int, note: CheckpointRecord | None, *, is_resumed: bool
    ) -> None:
        """Moves the input to its place in the run's checkpoint, or in a new branch's parent's."""
        parent = epath.Path(str(self._controls.initial)).parent.parent
        folder = self._claim.folder if is_resumed else parent
        if note and "shape" not in note.stream and (record := job_folder.read_typed(folder)):
            note = completed_from_record(record.at(step), note)
        place = CheckpointFiles(folder).notes_of(step)
        passed = self._recovery.batches_to_pass(note)
        self._position.restore(place, step - self._origin, note, self._while_reading, passed)
        self.train_input = self._position.pipeline

    def _while_reading(self) -> None:
        self._request.check()
        if self._watchdog:
            self._watchdog.progress()

    def _begin_counts(
        self, note: CheckpointRecord | None, step: int, total: int, *, is_resumed: bool
    ) -> None:
        most = self._controls.most_skipped_updates
        self._recorder.updates = updates = Updates(
            note.skipped_updates if note else 0,
            note.skipped_in_a_row if note else 0,
            most and min(most, total - self._origin),  # a shorter run must not skip them all
            self.task.learners[0].enable_skip_step_on_gradient_anomalies
            and self.task.learners[0].check_valid_step,
        )
        self._recorder.watch = self._recovery.watch(
            step, self.task.train, note, updates, is_resumed=is_resumed
        )

    def _start_recording(self, note: CheckpointRecord | None, step: int, total: int) -> None:
        spikes = self._recovery.events_by(note)
        trackers = self._books.trackers(self._timeline, self._experiment.spec(), spikes)
        self._books.goes_on_from(note)
        if self._saves:
            self._books.has_checkpoint(self.checkpointer.step_to_restore)
        self._recorder.start(trackers, step, total)

    def _guard(self, total: int) -> None:
        self._watchdog = watchdog = hosts.Watchdog(
            self._controls.host_timeout_seconds, lambda: self._recorder.finish(RunState.PREEMPTED)
        )
        self._cleanup.callback(watchdog.close)
        self._evaluations = Evaluations(
            self, self._hooks, self._recorder, watchdog.progress, self._reference
        )
        program = self.train_program

        def before_first(state: TrainState, step: int) -> None:
            is_plain = type(program) is programs.SingleTaskTrainProgram
            compiles = is_plain and self.partitioner.global_mesh is not None
            if compiles and (shapes := self._position.begin_first_batch()):
                self._timeline.turn_to(Activity.COMPILING)
                pax_adapter.compile_train_step(program, state, shapes)
            self._timeline.turn_to(Activity.VALIDATING)
            if self._experiment.validates_before(step - self._origin):
                self._evaluations.of_first_weights(state, step)

        self.train_program = GuardedProgram(
            self.train_program,
            last_step=total,
            recorder=self._recorder,
            checkpointer=self.checkpointer,
            agreement=StepAgreement(self._request, self._controls),
            watchdog=watchdog,
            timeline=self._timeline,
            before_first=before_first,
            after_step=self._evaluations.after_step,
            job_dir=self._claim.folder,
        )

    def _before_save(self, step: int) -> CheckpointRecord:
        self._recorder.wait()  # so a checkpoint is never ahead of metrics.jsonl, or of a bad loss
        watch, stopped = self._recorder.watch, self._watcher is not None and self._watcher.stopped
        return CheckpointRecord(
            batches=step - self._origin,
            weights="",
            optimizer="",
            stream=self._position.stream,
            stopped_early=stopped,
            target=self._controls.target,
            rows=self._position.rows_given(step - self._origin),
            reference=self._reference.reference if self._reference else None,
            skipped_updates=self._recorder.updates.skipped,
            skipped_in_a_row=self._recorder.updates.in_a_row,
            unsent_metrics=self._books.unsent_metrics(),
            spikes=watch.state(step, has_stopped=stopped) if watch else None,
            rollbacks=len(self._recovery.rollbacks),
        )

    def _save_position(self, step: int, is_last: bool) -> None:
        if not is_last:
            self._position.wait()  # for the one before
        self._position.save(self._files.notes_of(step), step - self._origin)

    def _train(self) -> None:
        """Runs Pax's loop, and runs it again from a good checkpoint after each rollback."""
        while True:
            try:
                super().start()
                return
            except DivergedError as problem:  # on all hosts alike
                if not (watch := self._recorder.watch) or self.train_program.state is None:
                    raise
                trouble = str(problem)
            self._recorder.drain()
            self.checkpointer.come_to_rest()
            hosts.together(self._position.wait)
            self._recorder.spike(event := self._recovery.decide(watch, trouble))
            if event.kind is SpikeKind.STOP:
                spent = self._recovery.spent(watch)
                raise DivergedError(f"{trouble} It went back {spent} time(s) (MAX_ROLLBACKS).")
            self._go_back()

    def _go_back(self) -> None:
        """Does what a resume does, and keeps the compiled programs and the trackers."""
        for leaf in jax.tree.leaves(jax.block_until_ready(self.train_program.state)):
            leaf.delete()  # the devices may not hold two states
        self.train_state = self.checkpointer.restore_newest(self.partitioner)
        step, note = int(scalar(self.train_state.step)), self.checkpointer.note
        self._position = self._position.anew()
        self._restore_position(step, note, is_resumed=True)
        if self._reference:
            self._reference.give_to(self._position.pipeline)
        self._position.start_reading()
        self._begin_counts(note, step, int(self.task.train.num_train_steps), is_resumed=True)
        self._books.goes_on_from(note)
        if self._watcher:
            self._watcher.stopped = False
        self._books.has_checkpoint(step)
        self._recorder.went_back(step)
        for program in self._other_programs:
            program.setup = lambda *_: None  # Pax's loop begins by setting them up

    def _diverged(self, problem: DivergedError) -> DivergedError:
        reached_before = self._claim.earlier.step if self._claim.earlier else 0
        good = self.checkpointer.after_divergence(problem.step, reached_before)
        kept = "" if good is None else f" The last good checkpoint is that of step {good}."
        return DivergedError(
            f"{problem} Lower LEARNING_RATE, or lengthen the warm-up.{kept}", problem.step
        )

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        with failures.without_traceback():
            try:
                yield
            except DivergedError as problem:  # on all hosts alike
                with self._cleanup:
                    try:
                        raise self._diverged(problem) from None
                    finally:
                        self._recorder.finish(RunState.DIVERGED)
                        for program in (self.train_program, *self.eval_programs):
                            program.shutdown()  # so that TensorBoard shows the last steps
            except BaseException as cause:
                problem_ = failures.explained(cause, self._claim.folder)
                if isinstance(cause, KeyboardInterrupt):
                    problem_ = StoppedError("Interrupted, without a new checkpoint.")
                hosts.leave_soon(problem_.exit_status if isinstance(problem_, ExpsError) else 1)
                with self._cleanup, contextlib.suppress(Exception):  # the disk may be full
                    self._record_failure(cause, isinstance(problem_, StoppedError))
                if problem_ is cause:
                    raise
                raise problem_ from cause

    def _record_failure(self, cause: BaseException, is_stop: bool) -> None:
        if hosts.is_first() and failures.is_full_disk(cause):
            self.checkpointer.close(wait=not hosts.several())
            self._files.drop_unfinished()
        state = RunState.PREEMPTED if is_stop else RunState.FAILED
        self._books.ended_early(state, self._files.steps)

    def start(self) -> None:
        program = self.train_program
        with self._recording_failure():
            try:
                self._train()
            finally:
                if program.profiler:
                    program.profiler.close()
            self._recorder.wait()
            if not program.stopped_by:  # or else the next start tries the newest checkpoint
                self.checkpointer.drop_old()
            self._position.wait(_SECONDS_FOR_THE_INPUT if program.stopped_by else None)
            self.checkpointer.close(wait=not program.stopped_by)
            if skipped := self._recorder.updates.skipped:
                _log.warning("In all, %d of the run's updates were skipped.", skipped)
            if program.stopped_by:
                state = RunState.PREEMPTED
            elif self._at_target or (self._watcher and self._watcher.stopped):
                state = RunState.TARGET_REACHED
            else:
                state = RunState.FINISHED
            self._recorder.finish(state)
        self._cleanup.close()
        if program.stopped_by:
            with failures.without_traceback():
                raise StoppedError(
                    f"Stopped by {program.stopped_by} after step {self._recorder.last_step}. "
                    "The same command, without --fresh, goes on from there."
                )
