"""The sizes and settings that the cases share."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SLIDES = {"use_sliding_window": True, "sliding_window": 5}
NEEDS_NEWER = "needs_transformers_4_57_or_later"


def small(model_type, **keys):
    return {
        "model_type": model_type,
        "num_hidden_layers": 2,
        "hidden_size": 24,
        "intermediate_size": 20,
        "vocab_size": 260,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 64,
        **keys,
    }
