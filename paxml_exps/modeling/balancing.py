"""The loss that evens out the loads of experts, also over the passes of an accumulated step.

That loss multiplies two means over the batch: each expert's load, and the probability that the
router gives it. So the mean of the passes' losses is not the batch's. But a load has no gradient,
so once the batch's loads are known, each pass can add its own part of the gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import numpy as jnp
from paxml import sgf
from praxis import base_layer

from paxml_exps.modeling.accumulation import (
    AccumulatedGradient,
    Batch,
    LossOfPart,
    Result,
    Weights,
    mean_of,
    total_of,
)
from paxml_exps.modeling.stacking.numbering import in_order

LOAD, BALANCE = "expert_load", "balance_loss"  # summaries of each layer


class Routing(NamedTuple):
    """What a layer's router did. A scan of layers, or of passes, adds axes in front."""

    expert_load: jax.Array  # each expert's share of the tokens
    expert_probability: jax.Array  # the mean of what the router gives each expert
    routed_tokens: jax.Array
    balance_weight: jax.Array  # of this layer's balance, in the training loss

    @property
    def balance(self) -> jax.Array:
        """It is 1 where all loads are equal."""
        load = self.expert_load
        return load.shape[-1] * (load * self.expert_probability).sum(-1)

    @property
    def loss(self) -> jax.Array:
        return (self.balance_weight * self.balance).sum()

    def over_passes(self) -> "Routing":
        tokens = self.routed_tokens
        load, probability = (mean_of(each, tokens) for each in self[:2])
        return Routing(load, probability, total_of(tokens), self.balance_weight[0])


def _beside(key: str, name: str) -> str:
    """Names another summary of the layer whose load has this key."""
    return name.join(key.rsplit(LOAD, 1))


def _routing_at(summaries: Mapping[str, jax.Array], key: str) -> Routing:
    return Routing(*(summaries[_beside(key, name)] for name in Routing._fields))


def _routings(aux: sgf.GradAuxInfo) -> dict[str, Routing]:
    """Reads each layer's from its summaries, by the key of its load."""
    summaries: Mapping[str, jax.Array] = aux.aux_info[3]
    return {key: _routing_at(summaries, key) for key in summaries if f"/{LOAD}_" in key}


def routing_of(summaries: Mapping[str, jax.Array], path: Sequence[str]) -> Routing:
    """That of the block with this path in the model. A first axis runs over a scan's repeats."""
    keys = [key for key in summaries if key.startswith("/".join([*path, f"{LOAD}_"]))]
    routings = [_routing_at(summaries, key) for key in sorted(keys, key=in_order)]
    return Routing(*map(jnp.stack, zip(*routings, strict=True)))


class BalancedGradient(AccumulatedGradient):
    """Accumulates the gradient of a model with experts.

    Attributes:
        each_pass: Balance each pass by itself, which saves a forward pass over the batch.
    """

    each_pass: bool = False

    def _shares(
        self, loss_of: LossOfPart, weights: Weights, parts: Batch, keys: jax.Array
    ) -> Callable[[Batch, jax.Array], tuple[Weights, Result]]:
        if self.each_pass:
            return super()._shares(loss_of, weights, parts, keys)

        def survey(part_and_key: tuple[Batch, jax.Array]) -> tuple[jax.Array, dict[str, Routing]]:
            _, aux = loss_of(weights, *part_and_key)  # the compiler drops the logits and the loss
            return self._tokens(aux), _routings(aux)

        tokens, routings = jax.lax.map(survey, (parts, keys))
        batch = {name: routing.over_passes() for name, routing in routings.items()}
        # Under pmap each device holds the same routings, and Pax adds up the devices' gradients.
        is_pmap = base_layer.is_running_under_pmap()
        copies = jax.lax.psum(1, base_layer.PMAP_PARALLEL_AXIS_NAME) if is_pmap else 1

        def share(weights: Weights, part: Batch, key: jax.Array) -> tuple[jax.Array, Result]:
            loss, aux = loss_of(weights, part, key)
            own = shared = jnp.zeros(())
            for name, routing in _routings(aux).items():
                portion = routing.routed_tokens / batch[name].routed_tokens
                probability = routing.expert_probability * portion[..., None]
                own += routing.loss / copies
                shared += batch[name]._replace(expert_probability=probability).loss / copies
            return self._tokens(aux) * (loss - own) + total_of(tokens) * shared, (loss, aux)

        return lambda part, key: jax.grad(share, has_aux=True, allow_int=True)(weights, part, key)

    def _merged(self, losses: jax.Array, auxes: sgf.GradAuxInfo) -> Result:
        loss, aux = super()._merged(losses, auxes)
        mean_loss, scalars, variables, summaries, *rest = aux.aux_info
        change = jnp.zeros(())  # from the passes' own balancing losses to the batch's
        for key, passes in _routings(auxes).items():
            batch = passes.over_passes()
            summaries |= {_beside(key, name): value for name, value in batch._asdict().items()}
            if not self.each_pass:
                balance = _beside(key, BALANCE)
                change += batch.loss - (batch.balance_weight * summaries[balance]).sum()
                summaries[balance] = batch.balance
        for name in {self.loss_name, "total_loss", "aux_loss"} & scalars.keys():
            scalars[name] = scalars[name][0] + change, scalars[name][1]
        summaries |= {
            key: value + change
            for key, value in summaries.items()
            if base_layer.trim_summary_type_from_key(key).endswith("/total_aux_loss")
        }
        info = mean_loss + change, scalars, variables, summaries, *rest
        return loss + change, aux.replace(aux_info=info)
