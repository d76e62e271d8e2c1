"""Transformers' families of models, by their model_type."""

from paxml_exps.exchange.hf.families import (
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    llama,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    smollm3,
)
from paxml_exps.exchange.hf.mapping.family import Family

# An export takes the first that fits, so those that more tools read come first.
_IN_ORDER: tuple[type[Family], ...] = (
    gpt2.Gpt2,
    llama.Llama,
    mistral.Mistral,
    qwen3.Qwen3,
    mistral.Mixtral,
    qwen3.Qwen3Moe,
    gemma.VaultGemma,
    gemma.Gemma2,
    gemma.Gemma3Text,
    gemma.Gemma3,
    qwen2.Qwen2,
    gpt_oss.GptOss,
    olmo3.Olmo3,
    smollm3.SmolLm3,
    phi3.Phi3,
    deepseek.DeepseekV3,
)
FAMILIES = {family.model_type: family() for family in _IN_ORDER}


def text_kind(model_type: str) -> str:
    """Returns the model_type that an import records, which is that of the model's text part."""
    return FAMILIES[model_type].imported_as or model_type
