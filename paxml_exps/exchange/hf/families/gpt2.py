"""GPT-2, the one family on the recipe Gpt3."""

from collections.abc import Sequence

from paxml_exps.catalog.spec import Trait
from paxml_exps.catalog.terms.value_types import COUNT, DEPTH, NON_NEGATIVE, TEXT
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.mapping.config import Config, Key
from paxml_exps.exchange.hf.mapping.family import Family, Gguf, Values
from paxml_exps.exchange.hf.mapping.places import Place, ends, fused, linear, norm

_QKV = (f"self_attention.{name}" for name in ("query", "key", "value"))


class Gpt2(Family):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    recipe = Trait.GPT3
    defaults = {
        "vocab_size": 50_257,
        "n_layer": 12,
        "n_embd": 768,
        "n_inner": None,
        "n_head": 12,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    }
    keys = {
        **Family.keys,
        "n_layer": Key("NUM_LAYERS", DEPTH),
        "n_embd": Key("MODEL_DIMS", COUNT),
        "n_inner": Key("HIDDEN_DIMS", COUNT),
        "n_head": Key("NUM_HEADS", COUNT),
        "n_positions": Key("TRAINABLE_PE_MAX_SEQ_LEN", COUNT),
        "layer_norm_epsilon": Key("LAYERNORM_EPSILON", NON_NEGATIVE),
        "activation_function": Key("ACTIVATION_CLS", TEXT),
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    fixed = {"USE_BIAS": True}
    pads = ("USE_BIAS",)
    prefix = "transformer."
    layers = "transformer.h"
    places = {
        **ends("transformer.wte"),
        "position_emb.emb_var": Place("transformer.wpe.weight", (1,)),
        **norm("final_ln", "transformer.ln_f"),
        **norm("layer_norm", "ln_1"),
        **fused("attn.c_attn", *_QKV, has_inputs_first=True),
        **linear("self_attention.post", "attn.c_proj", inputs=(1, 2), has_inputs_first=True),
        **norm("ff_layer.layer_norm", "ln_2"),
        **linear("ff_layer.ffn_layer1", "mlp.c_fc", has_inputs_first=True),
        **linear("ff_layer.ffn_layer2", "mlp.c_proj", has_inputs_first=True),
    }
    has_gpt2s_tokenizer = True
    gguf = Gguf(activation="GELU")

    def read(self, config: Config) -> Values:
        if config.values["n_inner"] is None:
            config.values["n_inner"] = 4 * config.get("n_embd", COUNT)
        return super().read(config)

    def write(self, decoder: Decoder) -> Values:
        return {
            **super().write(decoder),
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
            "n_ctx": decoder.positions,  # for llama.cpp
        }

    def wanted(self, names: Sequence[str], decoder: Decoder, source: str) -> list[str]:
        """Old releases save the causal masks."""
        return [name for name in names if not name.endswith((".attn.bias", ".attn.masked_bias"))]
