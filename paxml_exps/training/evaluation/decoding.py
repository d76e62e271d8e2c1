"""Decoding as a step for a batch of prompts: with Praxis's key-value cache, or by full passes."""

import math

import jax
from jax import numpy as jnp
from praxis import base_layer, decoder_hparams, layers, pax_fiddle, py_utils, pytypes

from paxml_exps.modeling.sampler import Sampler, choose
from paxml_exps.modeling.softmax import ChunkedSoftmax
from paxml_exps.training.configs import config_parts
from paxml_exps.training.evaluation.sampling import Sampling

_NO_ID = -1


class Decoding:
    """Rebuilds the task's model in an equivalent form that Praxis can decode with."""

    def __init__(self, task_p: pax_fiddle.Config) -> None:
        task_p = task_p.clone()
        lm, (pipeline, scan, stack) = task_p.model.lm_tpl, config_parts.stack_of(task_p)
        if config_parts.is_a(lm.position_emb_tpl, layers.TrainablePositionalEmbedding):
            # In a step, Praxis's matmul lookup gives zeros for every position but the first.
            lm.position_emb_tpl.lookup_style = "index"
        self._path: list[str] = []  # to the blocks of a pipeline, below the transformer
        self._stacked_axes = 0
        if pipeline is not None:  # which has no cache. Its blocks become one scan
            counts = [pipeline.circular_repeat] * (pipeline.circular_repeat > 1)
            counts += [pipeline.num_pipeline_stages] + ([] if scan is None else [scan.x_times])
            inside = [] if scan is None else [scan.repeat_layer_name, scan.sublayer_name]
            self._path, self._stacked_axes = ["pipeline", "body", *inside], len(counts)
            lm.stacked_transformer_tpl = pax_fiddle.Config(
                layers.StackedTransformerRepeated, block=stack, x_times=math.prod(counts)
            )
        task_p.model.fprop_dtype = jnp.dtype(task_p.model.fprop_dtype)
        self._model = base_layer.instantiate(task_p.model)

    def _without_stages(self, collection: pytypes.NestedJTensor) -> pytypes.NestedJTensor:
        if not (self._path and (blocks := collection.get("lm", {}).get("transformer"))):
            return collection
        for name in self._path:
            blocks = blocks.get(name, {})
        scanned = jax.tree.map(lambda x: x.reshape(-1, *x.shape[self._stacked_axes :]), blocks)
        transformer = {"repeat": {"sub": scanned}}
        return {**collection, "lm": {**collection["lm"], "transformer": transformer}}

    def decode(
        self,
        sampling: Sampling,
        eos_ids: tuple[int, ...],
        variables: pytypes.NestedJTensor,
        batch: py_utils.NestedMap,
        keys: dict[str, jax.Array],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns new ids and log-probabilities, as [batch, max_tokens], and how many count.

        The batch has `ids`, `prefix_lengths`, `per_example_max_decode_steps` and `prompt_numbers`.
        """
        width = batch.ids.shape[1]
        settings = decoder_hparams.SampleDecoderHParams(
            seqlen=width + sampling.max_tokens,
            max_decode_steps=sampling.max_tokens,
            fprop_for_prefix=True,
            eos_id=[*eos_ids] or [_NO_ID],
            temperature=sampling.temperature,
            next_token_sampler_tpl=pax_fiddle.Config(
                Sampler, top_k=sampling.top_k, top_p=sampling.top_p, seed=sampling.seed
            ),
            override_next_token_sampler_params=False,
        )
        (_, state, _), _ = self._model.apply(
            {name: self._without_stages(collection) for name, collection in variables.items()},
            settings,
            batch,
            return_result_for_suffix_score=True,  # in which all prompts end in the same column
            method=self._model.decode_with_params,
            mutable=[base_layer.DECODE_CACHE],
            rngs=keys,
        )
        counts = state.decode_lengths - batch.prefix_lengths
        return state.output_ids[:, width:], state.logprobs[:, width:], counts


class FullPasses(Decoding):
    """Decodes layers that have no step: each token takes a forward pass of the full length."""

    def __init__(self, task_p: pax_fiddle.Config, context: int) -> None:
        task_p = task_p.clone()
        if config_parts.is_a(softmax := task_p.model.lm_tpl.softmax_tpl, ChunkedSoftmax):
            softmax.chunk_tokens = 0  # so that it gives its logits
        super().__init__(task_p)
        self._context, self._mutable = context, task_p.evaluate.apply_mutable_list

    def _logits(
        self,
        variables: pytypes.NestedJTensor,
        ids: jax.Array,
        lengths: jax.Array,
        keys: dict[str, jax.Array],
    ) -> jax.Array:
        """Returns the logits of the token that follows each text."""
        places = jnp.arange(self._context)
        is_text, dtype = places < lengths[:, None], self._model.fprop_dtype
        batch = py_utils.NestedMap(
            ids=ids,
            labels=jnp.roll(ids, -1, axis=1),
            paddings=(~is_text).astype(dtype),
            weights=is_text.astype(dtype),
            segment_ids=is_text.astype(jnp.int32),
            segment_pos=places * is_text,
            eval_sample_weights=jnp.ones(len(ids), dtype),
        )
        method = self._model.compute_predictions
        found, _ = self._model.apply(
            variables, batch, method=method, mutable=self._mutable, rngs=keys
        )
        return found.logits[jnp.arange(len(ids)), lengths - 1].astype(jnp.float32)

    def decode(
        self,
        sampling: Sampling,
        eos_ids: tuple[int, ...],
        variables: pytypes.NestedJTensor,
        batch: py_utils.NestedMap,
        keys: dict[str, jax.Array],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        variables = {name: self._without_stages(each) for name, each in variables.items()}
        rows, first = jnp.arange(len(batch.ids)), batch.prefix_lengths
        most = jnp.minimum(batch.per_example_max_decode_steps, sampling.max_tokens)
        settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed

        def goes_on(state: tuple[jax.Array, ...]) -> jax.Array:
            left = state[-1].sum()
            if base_layer.is_running_under_pmap():  # a layer may wait for the other devices
                left = jax.lax.psum(left, base_layer.PMAP_PARALLEL_AXIS_NAME)
            return left > 0

        def extend(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            step, ids, new, log_probs, counts, is_open = state
            lengths = jnp.minimum(first + counts, self._context)
            logits = self._logits(variables, ids, lengths, keys)
            chosen = choose(logits, *settings, batch.prompt_numbers, lengths - 1).astype(ids.dtype)
            ids = ids.at[rows, lengths].set(chosen, mode="drop")  # the last needs no position
            new = new.at[:, step].set(chosen)
            log_probs = log_probs.at[:, step].set(jax.nn.log_softmax(logits)[rows, chosen])
            counts += is_open
            is_open &= (counts < most) & ~jnp.isin(chosen, jnp.array([*eos_ids] or [_NO_ID]))
            return step + 1, ids, new, log_probs, counts, is_open

        ids = jnp.pad(batch.ids, [(0, 0), (0, self._context - batch.ids.shape[1])])
        new = jnp.zeros((len(ids), sampling.max_tokens), ids.dtype)
        start = jnp.int32(0), ids, new, new.astype(jnp.float32), jnp.zeros_like(first), most > 0
        _, _, new, log_probs, counts, _ = jax.lax.while_loop(goes_on, extend, start)
        return new, log_probs, counts
