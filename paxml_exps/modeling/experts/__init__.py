"""A feed-forward block of experts. Each token goes to its best few, and none is ever dropped.

This module has the layer, with its weights and its router. `dispatch` takes the tokens to their
experts, also along the mesh's expert axis, and `products` has the kernels that multiply them.
"""

import functools
from collections.abc import Callable, Sequence

import fiddle as fdl
import jax
from fiddle import selectors
from flax import linen as nn
from jax import numpy as jnp
from jax.sharding import PartitionSpec
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.layers.kinds import experts as catalog
from paxml_exps.catalog.shape import Shape
from paxml_exps.errors import InputError
from paxml_exps.modeling.accumulation import AccumulatedGradient
from paxml_exps.modeling.balancing import BALANCE, BalancedGradient, Routing
from paxml_exps.modeling.experts.dispatch import Dispatch
from paxml_exps.modeling.experts.products import choose_kernel
from paxml_exps.modeling.flash import Axes, padded, shard_count
from paxml_exps.modeling.kinds import Parts, lora
from paxml_exps.modeling.meshes import current_mesh, named_axes

_AXIS = "expert"
_NEXT_TO_NOTHING = 1e-18  # the gradient squares it, which must stay above 0 in float32


def _over_batch(values: jax.Array) -> jax.Array:
    """Adds up over all tokens. Under pmap, the other devices hold some of them."""
    total, is_pmap = values.sum((0, 1)), base_layer.is_running_under_pmap()
    return jax.lax.psum(total, base_layer.PMAP_PARALLEL_AXIS_NAME) if is_pmap else total


def normalized(scores: jax.Array) -> jax.Array:
    """Scales each token's scores to a sum of 1, unless they are all 0."""
    return scores / (scores.sum(-1, keepdims=True) + _NEXT_TO_NOTHING)


class Experts(layers.TransformerFeedForward):
    """Praxis's block with its norms and its residual, around experts that have no biases.

    Attributes:
        balance_weight: The weight of the balancing loss, which is 1 where all loads are equal.
        model_layers: That loss is the mean over so many layers.
    """

    DEPENDS_ON = catalog.Experts.DEPENDS_ON

    num_experts: int = 1
    experts_per_token: int = ATTRIBUTES["EXPERTS_PER_TOKEN"].default
    normalizes_routing: bool = ATTRIBUTES["NORMALIZE_ROUTING"].default
    balance_weight: float = ATTRIBUTES["BALANCE_LOSS"].default
    model_layers: int = 1

    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer | None:
        return None if name.startswith("ffn_layer") else super().create_child(name, params)

    @property
    def _axes(self) -> tuple[str | None, Axes, Axes]:
        """The mesh axes of the experts, of the model's width, and of the hidden units."""
        width, hidden = named_axes(self, self.weight_split_dims_mapping.ffn0, 2)
        others = tuple(axis for axis in jax.tree.leaves(width) if axis != _AXIS)
        return _AXIS if _AXIS in (self.mesh_axis_names or ()) else None, others or None, hidden

    @property
    def _names(self) -> list[str]:
        return ["experts_up", *["experts_gate"] * self.use_gated_activation, "experts_down"]

    def setup(self) -> None:
        if not hasattr(jax, "shard_map"):
            raise InputError("NUM_EXPERTS needs Python 3.11 or later.")
        super().setup()
        self.create_child("activation", self.activation_tpl.clone())
        count, width, hidden = self.num_experts, self.input_dims, self.hidden_dims
        self._add("router", [width, count], [None, None])
        for name in self._names[:-1]:
            self._add(name, [count, width, hidden], self._axes)
        self._add(self._names[-1], [count, hidden, width], [self._axes[i] for i in (0, 2, 1)])

    @nn.nowrap
    def _add(self, name: str, shape: list[int], axes: Sequence[Axes]) -> None:
        weight = base_layer.WeightHParams(
            shape,
            init=base_layer.WeightInit.Gaussian(self.params_init.scale / shape[-2] ** 0.5),
            mesh_shape=self.mesh_shape,
            tensor_split_dims_mapping=list(axes) if self.mesh_shape else None,
        )
        self.create_variable(name, weight)

    def _router_logits(self, inputs: jax.Array) -> jax.Array:
        return jnp.matmul(inputs, self.theta.router, preferred_element_type=jnp.float32)

    def _choose(self, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A token's probabilities of all experts, its chosen experts, and their shares."""
        probabilities = jax.nn.softmax(logits)
        chosen, shares = self._best(probabilities, probabilities)
        return probabilities, chosen, shares

    def _best(self, ranks: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The experts that rank highest, and their shares, which follow from their scores."""
        # XLA splits a sort over the batch. For `top_k`, each device would gather the whole batch.
        chosen = jnp.argsort(-ranks)[..., : self.experts_per_token]
        shares = (jax.nn.one_hot(chosen, self.num_experts) * scores[..., None, :]).sum(-1)
        return chosen, normalized(shares) if self.normalizes_routing else shares

    def _route(self, inputs: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their shares, in float32. Padding has no part in the loads."""
        probabilities, chosen, shares = self._choose(self._router_logits(inputs))
        tokens = _over_batch(counts)[0]
        portion = counts / jnp.maximum(tokens, 1)
        # Whole numbers are added up exactly, so the loads do not depend on the mesh.
        picks = _over_batch(jax.nn.one_hot(chosen, self.num_experts).sum(-2) * counts)
        routing = Routing(
            picks / (self.experts_per_token * jnp.maximum(tokens, 1)),
            _over_batch(probabilities * portion),
            tokens,
            jnp.float32(self.balance_weight / self.model_layers),
        )
        for name, value in {**routing._asdict(), BALANCE: routing.balance}.items():
            self.add_summary(name, value, verbosity=0)
        self.add_aux_loss(BALANCE, routing.loss)
        return chosen, shares

    def _compute_ffns(
        self, inputs: jax.Array, paddings: jax.Array | None, _: object = None
    ) -> jax.Array:
        if inputs.ndim == 2:  # one step of decoding
            return Experts._compute_ffns(self, inputs[:, None], None)[:, 0]
        counts = jnp.ones((*inputs.shape[:2], 1)) if paddings is None else 1 - jnp.float32(paddings)
        chosen, shares = self._route(inputs, counts)
        if not self.apply_padding_first:  # Praxis discards padding's results, so it needs no expert
            shares = jnp.where(counts > 0, shares, 0)
        if self.is_initializing():
            return inputs  # only the weights and the shape matter
        return self._through_experts(inputs, chosen, shares)

    @nn.nowrap
    def _dispatched(self, expert: Axes, width: Axes, hidden: Axes) -> dict[str, tuple[Axes, ...]]:
        """The weights that the dispatch takes, in its order, each with the axes that split it."""
        *first, down = self._names
        return {**dict.fromkeys(first, (expert, width, hidden)), down: (expert, hidden, width)}

    @property
    def _dispatch(self) -> Callable[..., Dispatch]:
        """The class of the dispatch, or a function that takes the same arguments."""
        return Dispatch

    def _through_experts(
        self, inputs: jax.Array, chosen: jax.Array, shares: jax.Array
    ) -> jax.Array:
        """The sum of what its chosen experts make of each token, weighted by their shares."""
        routed, mesh = (inputs, chosen, shares), current_mesh(self)
        expert, width, hidden = self._axes if mesh else (None, None, None)
        splits = self._dispatched(expert, width, hidden)
        whole = [lora.in_parts(self, getattr(self.theta, name)) for name in splits]
        leaves, tree = jax.tree.flatten(whole)
        weights = [leaf.astype(inputs.dtype) for leaf in leaves]
        placed = [axes for each in map(lora.axes_of_parts, whole, splits.values()) for axes in each]
        batch_axes, sequence_axis, _ = named_axes(self, self.activation_split_dims_mapping.ffn0, 3)
        activation = functools.partial(self.activation.clone(parent=None).apply, {})
        all_axes = mesh.axis_names if mesh else ()
        dispatch = self._dispatch(activation, choose_kernel(), expert, all_axes)

        def on_device(routed: Sequence[jax.Array], weights: list[jax.Array]) -> jax.Array:
            tokens, chosen, shares = (array.reshape(-1, array.shape[-1]) for array in routed)
            if width:
                gather = functools.partial(jax.lax.all_gather, axis_name=width, tiled=True)
                weights = [
                    gather(weight, axis=axes.index(width)) if width in axes else weight
                    for weight, axes in zip(weights, placed, strict=True)
                ]
            outputs = dispatch(tokens, chosen, shares, tree.unflatten(weights))
            outputs = outputs.reshape(routed[0].shape)
            is_split = mesh is not None and shard_count(mesh, hidden) > 1
            return jax.lax.psum(outputs, hidden) if is_split else outputs

        if mesh is None:
            return on_device(routed, weights)
        spec = PartitionSpec(batch_axes, sequence_axis if inputs.shape[1] > 1 else None, None)
        specs = [PartitionSpec(*axes) for axes in placed]
        sharded = jax.shard_map(
            on_device, mesh=mesh, in_specs=(spec, specs), out_specs=spec, check_vma=False
        )
        rows = shard_count(mesh, batch_axes)
        return sharded([padded(array, 0, rows) for array in routed], weights)[: len(inputs)]


def edit_template(parts: Parts, kind: catalog.Experts) -> None:
    built = Shape.of(kind.experiment).layers
    fdl.update_callable(parts["block"], Experts)
    parts["block"].model_layers = sum(isinstance(each.block, catalog.ExpertBlock) for each in built)


def edit_task(task_p: pax_fiddle.Config, kind: catalog.Experts) -> None:
    """Under accumulation, the balancing loss needs the loads of the whole batch."""
    gradient = task_p.train.learner.stochastic_gradient
    is_accumulated = gradient is not None and fdl.get_callable(gradient) is AccumulatedGradient
    if is_accumulated and [*selectors.select(task_p.model, Experts, check_nonempty=False)]:
        fdl.update_callable(gradient, BalancedGradient)
        gradient.each_pass = kind.BALANCE_PASSES_APART
