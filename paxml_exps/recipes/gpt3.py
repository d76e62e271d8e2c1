"""The GPT-3 recipe, as MLPerf's reference has it."""

from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog import inputs, mlperf
from paxml_exps.catalog.attributes import COSINE, Attributes
from paxml_exps.catalog.spec import Trait
from paxml_exps.recipes import configs
from paxml_exps.recipes.architectures import Remat, SpmdTransformer
from paxml_exps.recipes.datasets import set_decoder_for_c4
from paxml_exps.recipes.early_stopping import set_early_stopping
from paxml_exps.recipes.model import ScheduledAdam
from paxml_exps.training.configs.config_facts import real_mesh

_INIT_STDDEV = 0.006


def _set_gpt3_layers(experiment: Attributes, task_p: pax_fiddle.Config) -> None:
    lm, layer = task_p.model.lm_tpl, configs.transformer_layer(task_p)
    for config in (task_p.model, lm.softmax_tpl):
        config.params_init = base_layer.WeightInit.Gaussian(_INIT_STDDEV)
    for norm in (layer.ln_tpl, layer.tr_fflayer_tpl.ln_tpl, lm.final_ln_tpl):
        norm.epsilon = experiment.LAYERNORM_EPSILON
    lm.softmax_tpl.feed_forward_tpl.has_bias = False
    configs.token_embedding(task_p).scale_sqrt_depth = False
    layer.tr_atten_tpl.internal_enable_per_dim_scale = False
    if (mesh := real_mesh(task_p.model)) and not mesh.sizes.keys() & {"expert", "sequence"}:
        for attention in (layer.tr_atten_tpl, layer.cross_atten_tpl):
            if attention is not None:
                attention.weight_split_dims_mapping.proj = ["data", "mdl", None]


def configure_gpt3_task(cls: "Gpt3", task_p: pax_fiddle.Config) -> pax_fiddle.Config:
    """Makes any SPMD transformer's task a GPT-3, with early stopping at TARGET_LOG_PPLX.

    It is for an experiment `cls` that does not inherit from Gpt3. That needs LAYERNORM_EPSILON,
    EMBEDDING_LOOKUP_STYLE and MAX_SEQ_LEN. Attention gets biases and the logits lose their cap,
    whatever USE_BIAS and SOFTMAX_CAP_LOGITS say.
    """
    _set_gpt3_layers(cls, task_p)
    configs.transformer_layer(task_p).tr_atten_tpl.use_bias = True
    task_p.model.lm_tpl.softmax_tpl.soft_cap_logits = None
    configs.set_lookup_style(task_p, cls.EMBEDDING_LOOKUP_STYLE)
    set_decoder_for_c4(cls, task_p)
    return set_early_stopping(task_p, getattr(cls, "TARGET_LOG_PPLX", None))


class Gpt3(ScheduledAdam, SpmdTransformer):
    """GPT-3's layers, initial weights, optimizer and target, at any size and on any mesh."""

    _traits = {Trait.GPT3}

    VOCAB_SIZE = inputs.PIECES[inputs.MLPERF]
    DEFAULT_TOKENIZER: str | None = inputs.MLPERF
    MAX_SEQ_LEN = 2048
    ACTIVATION_CLS = layers.GELU
    TRAINABLE_POSITION_EMB = True
    USE_BIAS = True
    LAYERNORM_EPSILON = 1e-5
    ATTEN_LOGIT_CAP = -1.0
    SOFTMAX_CAP_LOGITS = None
    CHECKPOINT_POLICY = Remat.SAVE_NOTHING

    LEARNING_RATE: float | None = 6e-5
    WEIGHT_DECAY = 0.1
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    ADAM_BETA2 = 0.95
    ADAM_EPSILON = 1e-8
    ADAM_CLIP_THRESHOLD = -1.0

    LR_SCHEDULE = COSINE
    LR_COS_WARMUP: int | None = 265
    LR_COS_DECAY_START: int | None = LR_COS_WARMUP + 1  # type: ignore[operator]
    LR_COS_DECAY_END: int | None = 108_600

    TARGET_LOG_PPLX: float | None = mlperf.TARGET_LOG_PPLX
    SUMMARY_INTERVAL_STEPS = 10
    CHECKPOINT_EVERY_N_STEPS = 100

    def architecture(self) -> pax_fiddle.Config:
        task_p = super().architecture()
        _set_gpt3_layers(self, task_p)
        return task_p


class MLPerfRules:
    """Takes the rate and schedule from MLPerf's rules for the declared global batch."""

    _traits = {Trait.MLPERF}

    LEARNING_RATE: float | None = None
    LR_COS_WARMUP: int | None = None
    LR_COS_DECAY_START: int | None = None
    LR_COS_DECAY_END: int | None = None
    SPIKE_RECOVERY = False  # the rules fix the batches, and the update that each one makes
