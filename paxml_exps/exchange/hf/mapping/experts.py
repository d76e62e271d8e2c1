"""The keys and the tensors that families with experts share."""

from paxml_exps.catalog.terms.value_types import BOOL, COUNT, NON_NEGATIVE
from paxml_exps.exchange.hf.mapping.config import Key
from paxml_exps.exchange.hf.mapping.places import EXPERT, Place, Places

_CHOSEN, _BALANCE = "num_experts_per_tok", "router_aux_loss_coef"
KEYS = {
    "num_local_experts": Key("NUM_EXPERTS", COUNT),
    "num_experts": Key("NUM_EXPERTS", COUNT),
    _CHOSEN: Key("EXPERTS_PER_TOKEN", COUNT),
    "norm_topk_prob": Key("NORMALIZE_ROUTING", BOOL),
    # At equal loads, their loss is the number of chosen experts, and ours is 1.
    _BALANCE: Key(
        "BALANCE_LOSS",
        NON_NEGATIVE,
        lambda config: config.get(_BALANCE, NON_NEGATIVE) * config.get(_CHOSEN, COUNT),
        lambda decoder: decoder.values.BALANCE_LOSS / decoder.values.EXPERTS_PER_TOKEN,
    ),
}
# Transformers 5 may save a layer's experts in two tensors, with the gates' rows first.
TOGETHER = {
    "ff_layer.router": Place("mlp.gate.weight", (0,)),
    "ff_layer.experts_gate": Place("mlp.experts.gate_up_proj", (0,), stacks_experts=True),
    "ff_layer.experts_up": Place("mlp.experts.gate_up_proj", (0,), stacks_experts=True, part=1),
    "ff_layer.experts_down": Place("mlp.experts.down_proj", (0,), stacks_experts=True),
}


def apart(
    block: str = "mlp", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Places:
    """The router, and three tensors for each expert."""
    return {
        "ff_layer.router": Place(f"{block}.gate.weight", (0,)),
        **{
            f"ff_layer.experts_{ours}": Place(f"{block}.experts.{EXPERT}.{theirs}.weight", (0,))
            for ours, theirs in {"gate": gate, "up": up, "down": down}.items()
        },
    }
