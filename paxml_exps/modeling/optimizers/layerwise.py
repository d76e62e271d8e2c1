"""The optimizers as Praxis classes: a chain of Optax steps, and its state's place on the mesh.

They map over scanned and pipelined layers themselves, so the learner needs
`vectorize_on_repeat_prefix=False`.
"""

import sys
from collections.abc import Mapping

import jax
import optax
from jax import numpy as jnp
from praxis import base_layer, optimizers, pytypes

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.errors import InputError
from paxml_exps.modeling.optimizers import kron, shampoo
from paxml_exps.modeling.optimizers.schedule_free import schedule_free
from paxml_exps.modeling.optimizers.stacks import Axes, Stack, Stacks, stacks_of
from paxml_exps.modeling.stacking.numbering import held_by

_NOT_OFFERED = (
    *("l1_regularizer_weight", "l2_regularizer_weight", "decoupled_weight_decay"),
    *("ewc_regularizer_weight", "ema_decay"),
)


def _unit_norm(stacks: Stacks) -> optax.GradientTransformation:
    def scaled(stack: Stack, gradient: jax.Array) -> jax.Array:
        norms = stack.norms(gradient)
        return gradient / jnp.where(norms > 0, norms, 1)

    return optax.stateless(lambda gradients, _: jax.tree.map(scaled, stacks, gradients))


def momentum_of(beta: float, nesterov: bool) -> optax.GradientTransformation:
    """Adam's first moment. Optax has its Nesterov form only inside Adam."""
    average = optax.ema(beta)

    def update(
        gradients: optax.Updates, state: optax.OptState, _: object = None
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, state = average.update(gradients, state)
        if nesterov:
            ahead = optax.tree_utils.tree_bias_correction(state.ema, beta, state.count + 1)
            now = optax.tree_utils.tree_bias_correction(gradients, beta, state.count)
            steps = optax.incremental_update(ahead, now, beta)
        return steps, state

    return optax.GradientTransformation(average.init, update)


def _scaled_and_decayed(
    stacks: Stacks, factors: pytypes.Nested[float], rate: float
) -> optax.GradientTransformation:
    """The factors leave the decay alone, so a step takes the same share of a weight at any size.

    Optax's masked decay has a state that Pax takes for a wrapper of its own, and removes.
    """

    def decayed(stack: Stack, factor: float, step: jax.Array, weight: jax.Array) -> jax.Array:
        step = step if factor == 1 else step * factor
        return step + rate * weight if stack.decays else step

    return optax.stateless(
        lambda steps, weights: jax.tree.map(decayed, stacks, factors, steps, weights)
    )


def _float32(tree: optax.Params) -> optax.Params:
    return jax.tree.map(lambda array: array.astype(jnp.float32), tree)


class Layerwise(optimizers.BaseOptimizer):
    """What all share. Their state is float32, whatever the weights are.

    Attributes:
        weight_decay: Decoupled, and on the layers' matrices alone.
        normalize_gradients: Scale each layer's gradient of each weight to norm 1 first.
        schedule_free: Average the weights in place of momentum. `ema_decay` is then the share of
            the average in the weights that train, since Pax evaluates an average only if it is set.
        adam_factors: Under PARAMETRIZATION, what multiplies the steps of the weights that it names.
        epsilon_factor: And what multiplies epsilon.
    """

    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    epsilon_root: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    normalize_gradients: bool = False
    schedule_free: bool = False
    adam_factors: Mapping[str, float] | None = None
    epsilon_factor: float | None = None

    def epsilons(self) -> tuple[float, float]:
        """What is added outside the root of the second moment, and what is added inside it."""
        factor = self.epsilon_factor or 1
        return self.epsilon * factor, self.epsilon_root * factor**2

    def step_factor(self, stack: Stack, name: str) -> float:
        return (self.adam_factors or {}).get(name, 1)

    def direction(self, stacks: Stacks) -> list[optax.GradientTransformation]:
        """From gradients to the step, before weight decay and the rate."""
        raise NotImplementedError

    def factor_axes(self, stack: Stack, factor: jax.ShapeDtypeStruct) -> Axes:
        """The mesh axes of a preconditioner's array, after those of its layers."""
        raise NotImplementedError

    def momentum(self) -> list[optax.GradientTransformation]:
        return [] if self.schedule_free else [momentum_of(self.beta1, self.nesterov)]

    def rmsprop(self) -> optax.GradientTransformation:
        """Adam without its first moment."""
        average, (outside, inside) = optax.ema(self.beta2), self.epsilons()

        def update(
            gradients: optax.Updates, state: optax.OptState, _: object = None
        ) -> tuple[optax.Updates, optax.OptState]:
            squares, state = average.update(jax.tree.map(jnp.square, gradients), state)
            sizes = jax.tree.map(lambda v: jnp.sqrt(v + inside) + outside, squares)
            return jax.tree.map(jnp.divide, gradients, sizes), state

        return optax.GradientTransformation(average.init, update)

    def _chain(self, stacks: Stacks) -> optax.GradientTransformation:
        leaves, structure = jax.tree.flatten(stacks)
        names = (held.name for held in held_by(jax.tree.map(lambda s: s.weight, stacks)))
        factors = structure.unflatten(map(self.step_factor, leaves, names))
        chain = optax.chain(
            _unit_norm(stacks) if self.normalize_gradients else optax.identity(),
            *self.direction(stacks),
            _scaled_and_decayed(stacks, factors, self.weight_decay),
            optax.scale_by_learning_rate(self.get_learning_rate),
        )
        if self.schedule_free:
            is_state = jax.tree.map(lambda s: base_layer.var_not_trainable(s.weight), stacks)
            return schedule_free(chain, self.get_learning_rate, self.ema_decay, is_state)
        return chain

    def _placed(self, stacks: Stacks, state: optax.OptState) -> pytypes.NestedHParams:
        """WeightHParams for each array of the state."""

        def on(axes: Axes, array: jax.ShapeDtypeStruct) -> base_layer.WeightHParams:
            return base_layer.WeightHParams(
                array.shape, dtype=array.dtype, tensor_split_dims_mapping=axes
            )

        def for_weight(stack: Stack, held: optax.OptState) -> pytypes.NestedHParams:
            if isinstance(held, tuple):
                return tuple(on(stack.layer_axes + self.factor_axes(stack, f), f) for f in held)
            return on(stack.weight.full_split_dims_mapping, held)

        def follows_weights(node: object) -> bool:
            return isinstance(node, dict) and node.keys() == stacks.keys()

        def placed(node: optax.OptState) -> pytypes.NestedHParams:
            return (
                jax.tree.map(for_weight, stacks, node)
                if follows_weights(node)
                else on((None,) * node.ndim, node)
            )

        return jax.tree.map(placed, state, is_leaf=follows_weights)

    def get_grad_transformation(
        self, var_weight_hparams: pytypes.NestedHParams = None, include_ema: bool = True
    ) -> optimizers.ShardedGradientTransformation:
        if sys.version_info < (3, 11):
            raise InputError(
                "OPTIMIZER and SCHEDULE_FREE need Python 3.11 or later. "
                "Use OPTIMIZER=None and SCHEDULE_FREE=False for Pax's Adam."
            )
        for name in _NOT_OFFERED:
            if getattr(self, name) and not (name == "ema_decay" and self.schedule_free):
                raise InputError(f"{type(self).__name__} has no {name}. Use OPTIMIZER=None.")
        stacks = stacks_of(var_weight_hparams)
        chain = self._chain(stacks)

        def init(weights: optax.Params) -> optax.OptState:
            return chain.init(_float32(weights))

        def update(
            gradients: optax.Updates, state: optax.OptState, weights: optax.Params
        ) -> tuple[optax.Updates, optax.OptState]:
            steps, state = chain.update(_float32(gradients), state, _float32(weights))
            return jax.tree.map(lambda s, w: s.astype(w.dtype), steps, weights), state

        def init_partition_spec(weights: pytypes.NestedHParams) -> pytypes.NestedHParams:
            shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.full_shape, w.dtype), weights)
            return self._placed(stacks, jax.eval_shape(init, shapes))

        return optimizers.ShardedGradientTransformation(init, update, init_partition_spec)


class AdamW(Layerwise):
    def direction(self, stacks: Stacks) -> list[optax.GradientTransformation]:
        if self.schedule_free:
            return [self.rmsprop()]
        moments = (self.beta1, self.beta2, *self.epsilons())
        return [optax.scale_by_adam(*moments, nesterov=self.nesterov)]


class Kron(Layerwise):
    final_probability: float = ATTRIBUTES["KRON_UPDATE_PROBABILITY"].default
    initial_scale: float = ATTRIBUTES["KRON_INITIAL_SCALE"].default
    max_triangular_size: int = ATTRIBUTES["KRON_MAX_TRIANGULAR_SIZE"].default
    memory_save_mode: str | None = ATTRIBUTES["KRON_MEMORY_SAVE"].default
    factor_dtype: jnp.dtype = jnp.dtype(ATTRIBUTES["KRON_DTYPE"].default)
    layers_at_once: int | None = ATTRIBUTES["KRON_LAYERS_AT_ONCE"].default
    tpu_generator: bool = ATTRIBUTES["KRON_TPU_GENERATOR"].default

    def direction(self, stacks: Stacks) -> list[optax.GradientTransformation]:
        preconditioner = kron.scale_by_kron(
            stacks,
            final_probability=self.final_probability,
            initial_scale=self.initial_scale,
            max_triangular_size=self.max_triangular_size,
            memory_save_mode=self.memory_save_mode,
            dtype=self.factor_dtype,
            layers_at_once=self.layers_at_once,
            tpu_generator=self.tpu_generator,
        )
        return [*self.momentum(), preconditioner]

    def factor_axes(self, stack: Stack, factor: jax.ShapeDtypeStruct) -> Axes:
        return kron.factor_axes(stack, factor)


class Shampoo(Layerwise):
    caspr: bool = False
    block_size: int = ATTRIBUTES["SHAMPOO_BLOCK_SIZE"].default
    statistics_decay: float = ATTRIBUTES["SHAMPOO_DECAY"].default
    ridge: float = ATTRIBUTES["SHAMPOO_RIDGE"].default
    root_interval: int = ATTRIBUTES["SHAMPOO_ROOT_INTERVAL"].default
    max_size: int = ATTRIBUTES["SHAMPOO_MAX_SIZE"].default

    def direction(self, stacks: Stacks) -> list[optax.GradientTransformation]:
        preconditioner = shampoo.scale_by_shampoo(
            stacks,
            self.rmsprop(),
            caspr=self.caspr,
            block_size=self.block_size,
            decay=self.statistics_decay,
            ridge=self.ridge,
            root_interval=self.root_interval,
            max_size=self.max_size,
        )
        return [preconditioner, *self.momentum()]

    def factor_axes(self, stack: Stack, factor: jax.ShapeDtypeStruct) -> Axes:
        return shampoo.factor_axes(stack)
