"""Experts behind a sigmoid router, and the learner that moves that router's bias.

The bias is among Praxis's non-trainable variables. The layer only reads it, since it sees one pass
of an accumulated step, and cannot know whether the update will be applied.
"""

import dataclasses
from collections.abc import Callable, Mapping

import fiddle as fdl
import jax
from fiddle import selectors
from flax import linen as nn
from jax import numpy as jnp
from paxml import learners, sgf
from praxis import base_layer, pax_fiddle

from paxml_exps.catalog.layers.kinds.sigmoid_router import BIAS, RANKED_BY, SigmoidRouter
from paxml_exps.errors import InputError
from paxml_exps.modeling.accumulation import Batch, Result, Weights
from paxml_exps.modeling.balancing import routing_of
from paxml_exps.modeling.experts import Experts, normalized
from paxml_exps.modeling.kinds import Parts
from paxml_exps.modeling.kinds.shared_experts import SharedExperts

_Collection = base_layer.WeightHParamsCollection
_FIELDS = {
    "ROUTER_GROUPS": "groups",
    "GROUPS_PER_TOKEN": "groups_per_token",
    "ROUTED_SCALE": "routed_scale",
}


class SigmoidExperts(Experts):
    """Its router computes in float32, from weights that are not rounded to bfloat16."""

    groups: int = 1
    groups_per_token: int = 1
    routed_scale: float = 1.0

    @nn.nowrap
    def create_variable(
        self, name: str, var_hparams: base_layer.WeightHParams, trainable: bool = True
    ) -> jax.Array:
        if name in ("router", BIAS):
            marks = [*(var_hparams.collections or ()), _Collection.DISALLOW_BFLOAT16_CONVERSION]
            var_hparams = dataclasses.replace(var_hparams, collections=marks)
        return super().create_variable(name, var_hparams, trainable)

    def setup(self) -> None:
        super().setup()
        bias = base_layer.WeightHParams(
            [self.num_experts],
            init=base_layer.WeightInit.Constant(0.0),
            dtype=jnp.float32,
            collections=[_Collection.REQUIRES_MEAN_SYNC],
        )
        self.create_variable(BIAS, bias, trainable=False)

    def _router_logits(self, inputs: jax.Array) -> jax.Array:
        operands = (array.astype(jnp.float32) for array in (inputs, self.theta.router))
        return jnp.matmul(*operands, precision="highest")

    def _within_best_groups(self, ranks: jax.Array) -> jax.Array:
        """The other groups get minus infinity, since a bias can make any rank negative."""
        grouped = ranks.reshape(*ranks.shape[:-1], self.groups, -1)
        of_groups = jnp.sort(grouped)[..., -RANKED_BY:].sum(-1)
        is_kept = jnp.argsort(jnp.argsort(-of_groups)) < self.groups_per_token
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranks.shape)

    def _choose(self, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(logits)
        ranks = jax.lax.stop_gradient(scores) + self.get_var(BIAS)
        if self.groups_per_token < self.groups:
            ranks = self._within_best_groups(ranks)
        chosen, shares = self._best(ranks, scores)
        return normalized(scores), chosen, self.routed_scale * shares


class SigmoidSharedExperts(SigmoidExperts, SharedExperts):
    """The same router, for experts of which some are shared."""


class _ThenMovesBias(sgf.BaseStochasticGradient):
    """Takes the gradient as `inner` does, and puts the moved biases among the step's new state."""

    inner: sgf.BaseStochasticGradient | None = None
    move: Callable[[sgf.GradAuxInfo, Weights], sgf.GradAuxInfo] | None = None

    def grad_fn(
        self,
        loss_fn: Callable[..., Result],
        weights: Weights,
        fixed_and_inputs: tuple[Weights, Batch],
        key: jax.Array,
    ) -> tuple[Result, Weights]:
        assert self.inner and self.move
        (loss, aux), grads = self.inner.grad_fn(loss_fn, weights, fixed_and_inputs, key)
        return (loss, self.move(aux, grads)), grads


class BiasLearner(learners.Learner):
    """Each update that it applies also moves every bias, by the loads of the whole batch.

    Attributes:
        bias_rate: As ROUTER_BIAS_RATE.
        experts_per_token: With it, the loads become whole numbers again, so that ties are exact.
    """

    stochastic_gradient: sgf.BaseStochasticGradient | None = None
    bias_rate: float = 0.0
    experts_per_token: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        inner = self.stochastic_gradient or sgf.StandardGradient()
        self.stochastic_gradient = _ThenMovesBias(inner=inner, move=self._moved)

    def _is_applied(self, grads: Weights) -> jax.Array | bool:
        """Asks the learner's own rule, in a context that drops the summaries which that adds."""
        if base_layer.is_running_under_pmap():
            grads = jax.lax.psum(grads, base_layer.PMAP_PARALLEL_AXIS_NAME)
        with base_layer.JaxContext.new_context():
            _, is_valid = self.scale_gradients(grads)
        return is_valid if self.enable_skip_step_on_gradient_anomalies else True

    def _moved(self, aux: sgf.GradAuxInfo, grads: Weights) -> sgf.GradAuxInfo:
        loss, scalars, state, summaries, *rest = aux.aux_info
        is_applied = self._is_applied(grads)

        def moved(path: tuple[jax.tree_util.DictKey, ...], bias: jax.Array) -> jax.Array:
            _, *layer, name = (str(each.key) for each in path)
            if name != BIAS:
                return bias
            routing = routing_of(summaries, layer)
            choices = self.experts_per_token * jnp.round(routing.routed_tokens)[..., None]
            counts = jnp.round(routing.expert_load * choices)
            step = jnp.sign(choices - counts * bias.shape[-1]).reshape(bias.shape)
            return jnp.where(is_applied, bias + self.bias_rate * step, bias)

        state = jax.tree_util.tree_map_with_path(moved, state)
        return aux.replace(aux_info=(loss, scalars, state, summaries, *rest))


def edit_template(parts: Parts, kind: SigmoidRouter) -> None:
    block = parts["block"]
    has_shared = issubclass(fdl.get_callable(block), SharedExperts)
    fdl.update_callable(block, SigmoidSharedExperts if has_shared else SigmoidExperts)
    block.set(**{field: getattr(kind, name) for name, field in _FIELDS.items()})


def edit_task(task_p: pax_fiddle.Config, kind: SigmoidRouter) -> None:
    if not (blocks := [*selectors.select(task_p.model, SigmoidExperts, check_nonempty=False)]):
        return
    learner = task_p.train.learner
    if (cls := fdl.get_callable(learner)) is learners.Learner:
        fdl.update_callable(learner, BiasLearner)
    elif not issubclass(cls, BiasLearner):
        raise InputError(
            f"{cls.__name__} would never move the bias of SIGMOID_ROUTER. Derive it from "
            f"{__name__}.BiasLearner."
        )
    learner.set(bias_rate=kind.ROUTER_BIAS_RATE, experts_per_token=blocks[0].experts_per_token)


def read_back(parts: Parts) -> Mapping[str, object]:
    found = {name: row.default for name, row in SigmoidRouter.rows().items()}
    if (block := parts.get("block")) is None or not hasattr(block, "groups_per_token"):
        return found
    found |= {name: getattr(block, field) for name, field in _FIELDS.items()}
    rate = getattr(parts["train"].learner, "bias_rate", 0.0)
    return found | {"SIGMOID_ROUTER": True, "ROUTER_BIAS_RATE": rate}
