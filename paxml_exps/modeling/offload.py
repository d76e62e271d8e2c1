"""Policies for what the backward pass keeps, beyond the list that Praxis has.

Such a policy can move activations to the host's memory. It knows them by their names, so this
module also names those that Praxis leaves without one.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
from jax.ad_checkpoint import checkpoint_name
from praxis import layers
from praxis.layers import AutodiffCheckpointType, base_ops, checkpoint_policy

if TYPE_CHECKING:
    from jax.extend.core import Primitive

_log = logging.getLogger(__name__)

# From the names of OFFLOAD_ACTIVATIONS to those that the layers give to JAX.
_NAMES = {
    "input": "layer_input",
    "query": "query_proj",
    "key": "key_proj",
    "value": "value_proj",
    "context": "context",
    "out": "out_proj",
    "up": "ffn1",
    "gate": "ffn1_gate",
}
_BETWEEN_LAYERS = "transformer_layer_out"
_policy_of_praxis = checkpoint_policy.custom_policy


@dataclasses.dataclass(frozen=True)
class Policy:
    """It goes in a `checkpoint_policy` field, in place of one of Praxis's policies.

    Attributes:
        kept: What stays on the device, unless it is offloaded.
        offloaded: As OFFLOAD_ACTIVATIONS.
        keeps_layer_outputs: For a scan over blocks of layers. JAX applies the scan's policy to all
            that is inside it, so this is what lets each layer be recomputed by itself.
    """

    kept: AutodiffCheckpointType
    offloaded: tuple[str, ...] = ()
    keeps_layer_outputs: bool = False

    @classmethod
    def of(cls, policy: "Policy | str") -> "Policy":
        return policy if isinstance(policy, Policy) else cls(AutodiffCheckpointType(policy))

    def __call__(self, primitive: "Primitive", *operands: object, **params: object) -> object:
        name = params["name"] if primitive.name == "name" else None
        if name in (moved := [_NAMES[each] for each in self.offloaded]):
            to_host = jax.checkpoint_policies.save_and_offload_only_these_names(
                names_which_can_be_saved=(),
                names_which_can_be_offloaded=moved,
                offload_src="device",
                offload_dst="pinned_host",
            )
            return to_host(primitive, *operands, **params)
        if self.keeps_layer_outputs and name == _BETWEEN_LAYERS:
            return True
        return _policy_of_praxis(self.kept)(primitive, *operands, **params)


def _any_policy(policy: Policy | AutodiffCheckpointType) -> Callable[..., object]:
    if not isinstance(policy, Policy):
        return _policy_of_praxis(policy)
    if policy.offloaded and not hasattr(jax, "shard_map"):  # the JAX of Python 3.10
        _log.warning("OFFLOAD_ACTIVATIONS needs Python 3.11 or later, so nothing is offloaded.")
        return dataclasses.replace(policy, offloaded=())
    return policy


def install() -> None:
    """Lets Praxis's stacks take a `Policy`. They have no hook for one that is not their own."""
    checkpoint_policy.custom_policy = _any_policy


class NamedInputTransformer(layers.Transformer):
    """Praxis's layer, with a name for its input."""

    def __call__(
        self, inputs: jax.Array, *args: object, **kwargs: object
    ) -> tuple[jax.Array, object]:
        return super().__call__(checkpoint_name(inputs, _NAMES["input"]), *args, **kwargs)


class NamedProjectionEinsum(base_ops.EinsumOp):
    """Names queries, keys and values, which Praxis does only where one matrix makes them all."""

    def __call__(self, equation: str, *operands: jax.Array) -> jax.Array:
        product, role = super().__call__(equation, *operands), self.parent.name
        is_named = role in ("query", "key", "value")
        return checkpoint_name(product, _NAMES[role]) if is_named else product
