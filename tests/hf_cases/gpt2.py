CASES = {"gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 12, "n_head": 2, "vocab_size": 260}}
IN_BFLOAT16 = {"gpt2": ["LOSS_CHUNK_TOKENS=None"]}
