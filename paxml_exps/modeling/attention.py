"""Flash attention as Praxis layers, with the weights of the plain ones.

Praxis hands every layer a mask of [batch, 1, length, length]. FlashLm sends the segment ids down
that path instead, as [batch, 1, 1, length], and FlashAttention reads them. Use the two together.
"""

import jax
from flax import linen as nn
from jax import numpy as jnp
from praxis import base_layer, layers, pax_fiddle, py_utils

from paxml_exps.errors import InputError
from paxml_exps.modeling import flash, target_chip
from paxml_exps.modeling.meshes import current_mesh, named_axes


def _cannot(what: str) -> InputError:
    return InputError(f"Flash attention cannot express {what}. Use ATTENTION='plain'.")


class FlashAttention(layers.DotProductAttention):
    """Causal self-attention. It returns no probabilities, and decodes step by step as Praxis does.

    Attributes:
        kernel: The value of a `flash.Kernel`. None: the best for the target chip.
    """

    kernel: str | None = None

    def setup(self) -> None:
        if not hasattr(jax, "shard_map"):
            raise InputError("ATTENTION='flash' needs Python 3.11 or later. Use ATTENTION='plain'.")
        if self.atten_dropout_prob:
            raise _cannot("dropout on attention")
        for name in ("relative_bias_tpl", "attention_extra_logit", "ngrammer_tpl"):
            if getattr(self, name) is not None:
                raise _cannot(name)
        super().setup()

    def _extra_logits(self) -> jax.Array | None:
        """A subclass may give each head one more logit for its softmax."""
        return None

    def _dot_atten(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        atten_mask: jax.Array,
        relative_bias: None = None,
    ) -> tuple[jax.Array, None]:
        """Keys and values may have fewer heads than the queries."""
        if atten_mask.shape[2] != 1 or not jnp.issubdtype(atten_mask.dtype, jnp.integer):
            raise _cannot("a mask. It takes segment ids, which FlashLm supplies")
        if self.is_initializing():  # only the weights and the shape matter
            return self._scale_query(query)[..., :1] * jnp.ones_like(value[0, 0, 0]), None
        query, key, value = map(self._shard_blnh, (query, key, value))
        query = self._scale_query(query)
        if self.scale_logits_by_head_dims:
            query *= query.shape[-1] ** -0.5
        cap = self.atten_logit_cap if (self.atten_logit_cap or 0) > 0 else None
        mesh = current_mesh(self)
        in_pipeline = "stage" in (self.mesh_axis_names or ())
        widest = max(query, value, key=lambda array: array.shape[-1])
        best = flash.choose_kernel(target_chip.current(), widest, cap=cap, in_vmap=in_pipeline)
        batch_axes, sequence_axis, head_axes, _ = named_axes(
            self, self.activation_split_dims_mapping.blnh, 4
        )
        encoded = flash.attention(
            query.astype(value.dtype),
            key.astype(value.dtype),
            value,
            atten_mask[:, 0, 0],
            kernel=flash.Kernel(self.kernel) if self.kernel else best,
            cap=cap,
            mesh=mesh,
            batch_axes=batch_axes,
            head_axes=head_axes,
            sequence_axis=sequence_axis,
            window=getattr(self, "window", None),
            extra_logits=self._extra_logits(),
        )
        return self._shard_blnh(encoded), None


class FlashLm(layers.TransformerLm):
    """A causal language model whose layers all use FlashAttention."""

    def setup(self) -> None:
        if self.model_type != layers.LanguageModelType.CAUSAL:
            raise _cannot(f"a {self.model_type.value} language model")
        super().setup()

    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer:
        if name == "transformer":  # the kernel is causal, so Praxis must not add its own mask
            stack = getattr(params, "pipeline_stage", params)
            getattr(stack, "block", stack).mask_self_attention = False
        return super().create_child(name, params)

    def __call__(
        self,
        inputs: jax.Array,
        paddings: jax.Array,
        labels: py_utils.NestedMap | None = None,
        segment_ids: jax.Array | None = None,
        segment_pos: jax.Array | None = None,
        causal_attention_mask: jax.Array | None = None,
        segment_mask: jax.Array | None = None,
        start_time_step: int = 0,
        **input_kwargs: object,
    ) -> py_utils.NestedMap:
        if causal_attention_mask is not None or segment_mask is not None:
            raise _cannot("a mask from the input")
        segments = jnp.asarray(1 - paddings if segment_ids is None else segment_ids, jnp.int32)
        return super().__call__(
            inputs,
            paddings,
            labels,
            segment_ids,
            segment_pos,
            segment_mask=segments[:, None, None, :],
            start_time_step=start_time_step,
            **input_kwargs,
        )
