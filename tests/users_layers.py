"""Layers as a user might write them, some of them with a mistake, and experiments that use them."""

import fiddle as fdl
import jax
from jax import numpy as jnp
from praxis import base_layer, layers

from paxml_exps.modeling.grouped_attention import GroupedAttention
from paxml_exps.training.configs.config_parts import parts_of


def earlier(inputs):
    return jnp.pad(inputs, [(0, 0), (1, 0), (0, 0)])[:, :-1]


class Mixing(layers.TransformerFeedForward):
    def __call__(self, inputs, *args, **kwargs):
        return super().__call__(inputs + self.mixed(inputs), *args, **kwargs)


class LooksAhead(Mixing):
    def mixed(self, inputs):
        return earlier(inputs[:, ::-1])[:, ::-1]


class LooksBack(Mixing):
    """It is causal, but knows nothing of documents."""

    def mixed(self, inputs):
        return earlier(inputs)


class MixesRows(Mixing):
    def mixed(self, inputs):
        return jax.lax.stop_gradient(inputs.mean(0))


class MeansToMixRows(MixesRows):
    DEPENDS_ON = ("other_rows",)


class Misdeclared(MixesRows):
    DEPENDS_ON = ("rows",)


class LooksAheadInEvaluation(LooksAhead):
    def mixed(self, inputs):
        return super().mixed(inputs) * self.do_eval


class LooksAheadBehindAGate(LooksAhead):
    def setup(self):
        super().setup()
        closed = base_layer.WeightInit.Constant(0.0)
        self.create_variable("gate", base_layer.WeightHParams([1], closed))

    def mixed(self, inputs):
        return super().mixed(inputs) * self.theta.gate


class CentredAttention(GroupedAttention):
    def __call__(self, *args, **kwargs):
        output, probabilities = super().__call__(*args, **kwargs)
        return output - output.mean(0), probabilities


class DampedAttention(GroupedAttention):
    """It inherits a step of decoding that knows nothing of the damping."""

    def __call__(self, query, *args, **kwargs):
        output, probabilities = super().__call__(query, *args, **kwargs)
        return output * jnp.tanh(query), probabilities


class DampedWithStep(DampedAttention):
    def extend_step(self, query, **kwargs):
        return super().extend_step(query, **kwargs) * jnp.tanh(query)


class GatedAttention(layers.DotProductAttention):
    """It has a weight and a field of its own, and no step of decoding."""

    strength: float = 0.05

    def setup(self):
        super().setup()
        split = {"mesh_shape": self.mesh_shape, "tensor_split_dims_mapping": ["data", "mdl"]}
        self.create_variable("gate", base_layer.WeightHParams([self.input_dim] * 2, **split))

    def __call__(self, query, *args, **kwargs):
        output, probabilities = super().__call__(query, *args, **kwargs)
        return output * self.strength * jax.nn.sigmoid(query @ self.theta.gate), probabilities


class GatedGroups(GatedAttention, GroupedAttention):
    """It can take the place of Llama's attention in `task()`."""


class ReadsLabels(layers.LanguageModel):
    def compute_predictions(self, batch):
        found = super().compute_predictions(batch)
        found.logits += jax.nn.one_hot(batch.labels, found.logits.shape[-1])
        return found


def using(base, **replaced):
    """`base` with other classes for parts of its config, such as `attention` or `block`."""

    def task(self):
        task_p = base.task(self)
        for part, layer in replaced.items():
            fdl.update_callable(parts_of(task_p)[part], layer)
        return task_p

    return type("Own", (base,), {"task": task, "__module__": __name__})
