"""The part of a train step that leaves the state as it was if the batch's loss is too high.

The devices decide, so the host need not wait for the loss. What they need to know of the earlier
losses comes in beside the random key, and so the train state and its checkpoints stay as they are.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax import numpy as jnp
from paxml import learners, partitioning, sgf, tasks_lib, trainer_lib
from paxml.train_states import TrainState
from praxis import base_layer, pytypes

from paxml_exps.modeling.losses import dpo
from paxml_exps.training.spikes.watch import Bounds
from paxml_exps.training.tracking.updates import LOSS_LIMIT

_Tree = TypeVar("_Tree")
_Result = tuple[TrainState, trainer_lib.StepFnOutput]
_Step = Callable[..., _Result]


class _Verdict:
    """Judges a step's loss while that step is being traced."""

    def __init__(self, learner: learners.Learner, bounds: jax.Array) -> None:
        self._learner, self._bounds = learner, bounds
        self.limit: jax.Array | None = None
        self.is_good: jax.Array | bool = True
        self.has_reached_learner = False

    def judge(self, loss: jax.Array, scalars: pytypes.WeightedScalars) -> None:
        median, margin, margin_of_one = self._bounds
        # A loss's weight is the number of tokens or pairs that it is a mean of.
        found = scalars.get(dpo.LOSS) or scalars.get(self._learner.loss_name)
        count = jnp.maximum(jnp.sum(found[1], dtype=jnp.float32), 1) if found else np.inf
        self.limit = median + jnp.maximum(margin, margin_of_one / jnp.sqrt(count))
        self.is_good = jnp.isfinite(loss) & (loss.astype(jnp.float32) <= self.limit)

    @contextlib.contextmanager
    def joining_learner(self) -> Iterator[None]:
        """Within this, the learner's own test for a valid step also asks about the loss.

        A further choice between the new and the old state would make the compiler round the
        optimizer's arithmetic differently, and so change a healthy run's losses.
        """
        learner = self._learner
        gradient = learner.stochastic_gradient or sgf.StandardGradient()
        grad_fn, scale_gradients = gradient.grad_fn, learner.scale_gradients

        def judged(*args: object) -> tuple[tuple[jax.Array, sgf.GradAuxInfo], object]:
            (loss, aux), grads = grad_fn(*args)
            self.judge(*aux.aux_info[:2])
            return (loss, aux), grads

        def scaled(*args: object, **kwargs: object) -> tuple[object, jax.Array]:
            grads, is_valid = scale_gradients(*args, **kwargs)
            if self.limit is not None:
                self.has_reached_learner = learner.enable_skip_step_on_gradient_anomalies
            return grads, jnp.logical_and(is_valid, self.is_good)

        with (
            _replaced(gradient, "grad_fn", judged),
            _replaced(learner, "stochastic_gradient", gradient),
            _replaced(learner, "scale_gradients", scaled),
        ):
            yield

    def new_or_old(self, new: _Tree, old: _Tree, settled: Iterable[bool]) -> _Tree:
        """`settled` tells for each array whether the learner has already made that choice."""
        leaves, tree = jax.tree.flatten(new)
        return tree.unflatten(
            a if a is b or is_settled else jnp.where(self.is_good, a, b.astype(a.dtype))
            for a, b, is_settled in zip(leaves, jax.tree.leaves(old), settled, strict=False)
        )


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    object.__setattr__(owner, name, value)
    try:
        yield
    finally:
        object.__setattr__(owner, name, before)


def _is_optimized(weight: base_layer.WeightHParams) -> bool:
    """A router's bias and FP8's scales are not: the step sets them by other means."""
    is_overwritten = base_layer.var_overwrite_with_gradient(weight)
    return not (is_overwritten or base_layer.var_not_trainable(weight))


def _guarded(step_fn: _Step) -> _Step:
    @functools.wraps(step_fn)
    def step(
        task: tasks_lib.SingleTask,
        state: TrainState,
        key_and_bounds: tuple[jax.Array, jax.Array],
        inputs: pytypes.NestedJTensor,
        dtype: jnp.dtype,
        weights_p: base_layer.NestedWeightHParams,
        *more: object,
    ) -> _Result:
        key, bounds = key_and_bounds
        old = jax.tree.map(lambda x: x, state)  # the step may write into its dictionaries
        with (verdict := _Verdict(task.learners[0], bounds)).joining_learner():
            new, output = step_fn(task, state, key, inputs, dtype, weights_p, *more)
        if verdict.limit is None:  # the step takes its gradients in a way of its own
            verdict.judge(output.loss, output.weighted_scalars)
        has_chosen = verdict.has_reached_learner
        settled = (has_chosen and _is_optimized(each) for each in jax.tree.leaves(weights_p))
        new = new.replace(
            mdl_vars=verdict.new_or_old(new.mdl_vars, old.mdl_vars, settled),
            opt_states=verdict.new_or_old(
                new.opt_states, old.opt_states, itertools.repeat(has_chosen)
            ),
        )
        summaries = output.summary_tensors.copy()
        summaries.update({LOSS_LIMIT: verdict.limit})
        return new, output.replace(summary_tensors=summaries)

    return step


class _StepWithBounds:
    def __init__(self, step: _Step, bounds: Callable[[], np.ndarray]) -> None:
        self._step, self._bounds = step, bounds

    def __call__(self, state: TrainState, key: jax.Array, *more: object) -> _Result:
        return self._step(state, (key, self._bounds()), *more)

    def lower(self, state: TrainState, key: jax.Array, *more: object) -> jax.stages.Lowered:
        return self._step.lower(state, (key, self._bounds()), *more)  # type: ignore[attr-defined]


class GuardingPartitioner:
    """Stands in for a train program's partitioner, and guards each train step that it is given.

    Each call of such a step asks `bounds`.
    """

    def __init__(self, partitioner: partitioning.Partitioner, bounds: Callable[[], Bounds]) -> None:
        self._partitioner, self._bounds = partitioner, bounds

    def __getattr__(self, name: str) -> object:
        return getattr(self._partitioner, name)

    def partition(
        self, step_fn: _Step, inputs_shape_dtype: pytypes.NestedShapeDtypeLike, is_eval: bool
    ) -> tuple[_Step, pytypes.NestedPartitionSpec | None]:
        # With automatic sharding, Pax has already compiled its own step.
        if is_eval or isinstance(self._partitioner, partitioning.AutoShardingPjitPartitioner):
            return self._partitioner.partition(step_fn, inputs_shape_dtype, is_eval=is_eval)
        step, specs = self._partitioner.partition(
            _guarded(step_fn), inputs_shape_dtype, is_eval=False
        )
        copies = (jax.local_device_count(), 1) if self._partitioner.global_mesh is None else 1
        return _StepWithBounds(
            step, lambda: np.tile(np.array(self._bounds(), np.float32), copies)
        ), specs
