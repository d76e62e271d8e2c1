"""Small models in Hugging Face's layout, and the logits of a job folder."""

import json

import jax
import numpy as np
from corpora import hugging_face_tokenizer
from hf_cases import CASES, saved, tensors_of
from praxis import base_layer
from safetensors.numpy import save_file

from paxml_exps.exchange.hf import exporting, importing
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.lookup.stored_run import find_run
from paxml_exps.training import trainer
from paxml_exps.training.evaluation import scoring

TEXT = (
    "The lighthouse keeper counted 1,204 steps on his way up, as he had every night since 1987. "
    "At the top he wound the clockwork, trimmed the wick, and wrote one line in the log: "
    "wind north-east, sea calm, no ships."
)
GPT2 = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_embd": 12,
    "n_head": 2,
    "n_positions": 24,
    "vocab_size": 260,
}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 16,
    "intermediate_size": 20,
    "vocab_size": 260,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
_GPT2_SHAPES = {
    "wte.weight": (260, 12),
    "wpe.weight": (24, 12),
    **{f"ln_f.{part}": (12,) for part in ("weight", "bias")},
    **{
        f"h.{layer}.{name}.{part}": shape if part == "weight" else shape[-1:]
        for layer in range(2)
        for part in ("weight", "bias")
        for name, shape in {
            "ln_1": (12,),
            "attn.c_attn": (12, 36),
            "attn.c_proj": (12, 12),
            "ln_2": (12,),
            "mlp.c_fc": (12, 48),
            "mlp.c_proj": (48, 12),
        }.items()
    },
}
_LLAMA_SHAPES = {
    "model.embed_tokens.weight": (260, 16),
    "lm_head.weight": (260, 16),
    "model.norm.weight": (16,),
    **{
        f"model.layers.{layer}.{name}.weight": shape
        for layer in range(3)
        for name, shape in {
            "input_layernorm": (16,),
            "post_attention_layernorm": (16,),
            "self_attn.q_proj": (16, 16),
            "self_attn.o_proj": (16, 16),
            "self_attn.k_proj": (8, 16),
            "self_attn.v_proj": (8, 16),
            "mlp.gate_proj": (20, 16),
            "mlp.up_proj": (20, 16),
            "mlp.down_proj": (16, 20),
        }.items()
    },
}


def random_tensors(config, dtype=np.float32):
    rng, shapes = np.random.default_rng(0), _GPT2_SHAPES if "n_embd" in config else _LLAMA_SHAPES
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def write_model(folder, config, tensors, shards=1):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    hugging_face_tokenizer(folder / "tokenizer.json")
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"part-{number % shards}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write_case(folder, name):
    return write_model(folder, CASES[name], tensors_of(saved()["shapes"][name]))


def stored(folder, experiment=None):
    """The arguments that evaluation and export start with."""
    trainer.prepare()
    if experiment:
        return experiment, *find_checkpoint(str(folder))
    run = find_run(str(folder), None, None, None, (), ())
    return run.without_data.load(), run.step, run.checkpoint


def imported(model, out, **options):
    trainer.prepare()
    importing.import_model(str(model), str(out), **options)
    return out


def exported(folder, out, experiment=None, **options):
    exporting.export_model(*stored(folder, experiment), None, str(out), **options)
    return out


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def logits(folder, ids, experiment=None):
    """From the model's own layers, in its own layout."""
    with scoring.restored(*stored(folder, experiment), exporting.on_one_device) as run:
        shapes = run.partitioner.get_train_state_metadata().unpadded_global_shapes.mdl_vars
        context = base_layer.JaxContext.HParams(do_eval=True, summary_verbosity=0)

        @jax.jit
        def apply(variables, ids):
            variables = jax.tree.map(lambda x, s: x[tuple(map(slice, s.shape))], variables, shapes)
            with base_layer.JaxContext.new_context(hparams=context):
                return run.task.model.apply(
                    variables, ids, 0.0 * ids, method=lambda model, *x: model.lm(*x).logits
                )

        return np.asarray(apply(run.state.mdl_vars, np.asarray(ids)))
