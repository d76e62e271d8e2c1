"""Experts that may have biases, and whose gate may be clipped."""

import dataclasses
import functools
from collections.abc import Callable

import fiddle as fdl
import jax
from flax import linen as nn
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.layers.kinds import biased_experts as catalog
from paxml_exps.modeling.experts import Experts
from paxml_exps.modeling.experts.dispatch import Dispatch
from paxml_exps.modeling.flash import Axes
from paxml_exps.modeling.kinds import Parts

_GAIN = ATTRIBUTES["GATE_GAIN"].default


def _of_rows(biases: jax.Array, experts: jax.Array) -> jax.Array:
    """Each row's own bias. The gradient of a lookup would be added up in bfloat16, and slowly."""
    picks = jax.nn.one_hot(experts, len(biases), dtype=biases.dtype)
    picked = jnp.matmul(picks, biases, precision="highest")
    return jnp.where(experts[:, None] < len(biases), picked, 0)  # an empty row's may be NaN


@dataclasses.dataclass(frozen=True)
class _Dispatch(Dispatch):
    limit: float | None = None
    gain: float = _GAIN

    def units(
        self, times: Callable[[jax.Array], jax.Array], weights: list[jax.Array], experts: jax.Array
    ) -> jax.Array:
        matrices, biases = ([each for each in weights if each.ndim == n] for n in (3, 2))
        names = "ffn1", "ffn1_gate"
        sums = [checkpoint_name(times(each), n) for each, n in zip(matrices, names, strict=False)]
        for number, bias in enumerate(biases):
            sums[number] += _of_rows(bias, experts)
        if len(sums) == 1:
            return self.activation(sums[0])
        if self.limit is None:
            return sums[0] * self.activation(sums[1])
        up, gate = (each.astype(jnp.float32) for each in sums)  # bfloat16 would round the gain
        opened = self.activation(self.gain * jnp.minimum(gate, self.limit)) / self.gain
        return ((jnp.clip(up, -self.limit, self.limit) + 1) * opened).astype(sums[0].dtype)


class BiasedExperts(Experts):
    has_expert_bias: bool = False
    gate_limit: float | None = None
    gate_gain: float = _GAIN

    def setup(self) -> None:
        super().setup()
        if not self.has_expert_bias:
            return
        count, (expert, _, hidden), (*first, down) = self.num_experts, self._axes, self._names
        self._add_bias("router", [count], [None])
        for name in first:
            self._add_bias(name, [count, self.hidden_dims], [expert, hidden])
        self._add_bias(down, [count, self.input_dims], [expert, None])

    @nn.nowrap
    def _add_bias(self, matrix: str, shape: list[int], axes: list[Axes]) -> None:
        bias = base_layer.WeightHParams(
            shape,
            init=base_layer.WeightInit.Constant(0.0),
            mesh_shape=self.mesh_shape,
            tensor_split_dims_mapping=axes if self.mesh_shape else None,
            collections=[base_layer.WeightHParamsCollection.SKIP_LP_REGULARIZATION],
        )
        self.create_variable(f"{matrix}_bias", bias)

    def _router_logits(self, inputs: jax.Array) -> jax.Array:
        logits = super()._router_logits(inputs)
        return logits + self.theta.router_bias if self.has_expert_bias else logits

    @nn.nowrap
    def _dispatched(self, expert: Axes, width: Axes, hidden: Axes) -> dict[str, tuple[Axes, ...]]:
        names = self._names[:-1] if self.has_expert_bias else []
        biases = {f"{name}_bias": (expert, hidden) for name in names}
        return {**biases, **super()._dispatched(expert, width, hidden)}

    @property
    def _dispatch(self) -> Callable[..., Dispatch]:
        return functools.partial(_Dispatch, limit=self.gate_limit, gain=self.gate_gain)

    def _through_experts(
        self, inputs: jax.Array, chosen: jax.Array, shares: jax.Array
    ) -> jax.Array:
        """The last bias is added out here. Within, each device of the mdl axis would add it."""
        outputs = super()._through_experts(inputs, chosen, shares)
        if not self.has_expert_bias:
            return outputs
        of_all = (jax.nn.one_hot(chosen, self.num_experts) * shares[..., None]).sum(-2)
        bias = self.theta.experts_down_bias
        return outputs + (of_all.astype(bias.dtype) @ bias).astype(outputs.dtype)


def edit_template(parts: Parts, kind: catalog.BiasedExperts) -> None:
    fdl.update_callable(parts["block"], BiasedExperts)
    if kind.GATE_LIMIT:
        parts["block"].gate_gain = kind.GATE_GAIN


def read_back(parts: Parts) -> dict[str, object]:
    return {"GATE_GAIN": getattr(parts.get("block"), "gate_gain", _GAIN)}
