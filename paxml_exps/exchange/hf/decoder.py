"""The models that both Pax and transformers can express, as plain facts."""

import dataclasses
from typing import Any

from paxml_exps.catalog.shape import Family, Shape

EXACT_GELU = "paxml_exps.modeling.activations.ExactGELU"
# Transformers' names, and the ACTIVATION_CLS of each. An export takes the first that fits.
ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "GELU"),
    **dict.fromkeys(("gelu", "gelu_python"), EXACT_GELU),
    **dict.fromkeys(("silu", "swish"), "SiLU"),
    "relu": "ReLU",
    "relu2": "SquaredReLU",
    "relu6": "ReLU6",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "linear": "Identity",
}


@dataclasses.dataclass(frozen=True)
class Decoder(Shape):
    """GPT-2's layers, or with `rope_theta`, Llama's."""

    def __post_init__(self) -> None:
        family = Family.LLAMA if self.is_llama else Family.GPT3
        follows = {"family": family, "gated": self.is_llama, "learns_positions": not self.is_llama}
        for name, value in follows.items():
            object.__setattr__(self, name, value)

    @property
    def is_llama(self) -> bool:
        return self.rope_theta is not None

    def attributes(self) -> dict[str, Any]:
        """Those that give this model on the recipe Gpt3, or Llama."""
        shared = {
            "NUM_LAYERS": self.layers,
            "MODEL_DIMS": self.width,
            "HIDDEN_DIMS": self.hidden,
            "NUM_HEADS": self.heads,
            "DIMS_PER_HEAD": None,
            "VOCAB_SIZE": self.vocabulary,
            "LAYERNORM_EPSILON": self.epsilon,
            "ACTIVATION_CLS": self.activation,
            "SEPARATE_EMBEDDING": not self.is_tied,
            "USE_BIAS": self.attention_bias,
        }
        if not self.is_llama:
            return {**shared, "TRAINABLE_PE_MAX_SEQ_LEN": self.positions}
        return {
            **shared,
            "NUM_KV_HEADS": self.kv_heads,
            "ROPE_THETA": self.rope_theta,
            "SCALE_EMBEDDING": self.scales_embedding,
            "ATTEN_LOGIT_CAP": self.attention_cap or 0.0,
            "SOFTMAX_CAP_LOGITS": self.logit_cap,
        }
