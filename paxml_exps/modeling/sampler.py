"""The choice of each token in Praxis's decoding loop."""

import jax
from jax import numpy as jnp
from praxis import py_utils, token_samplers


def narrowed(
    logits: jax.Array, temperature: float, top_k: int | None, top_p: float | None
) -> jax.Array:
    """The logits to draw from. Temperature comes first, then top-k, then top-p."""
    logits = (logits - logits.max(-1, keepdims=True)) / max(temperature, 1e-30)
    if top_k and top_k < logits.shape[-1]:
        logits = jnp.where(logits < jax.lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
    if top_p and top_p < 1:
        ranked = -jnp.sort(-logits)
        shares = jax.nn.softmax(ranked)
        is_needed = (jnp.cumsum(shares, -1) - shares < top_p).at[:, 0].set(True)
        least = jnp.where(is_needed, ranked, jnp.inf).min(-1, keepdims=True)
        logits = jnp.where(logits < least, -jnp.inf, logits)
    return logits


def choose(
    logits: jax.Array,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    seed: int,
    prompt_numbers: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """The next id of each row, whose last token is at its one of `positions`."""

    def draw(row: jax.Array, number: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.key(seed, impl="threefry2x32")  # Pax's default differs by device
        key = jax.random.fold_in(jax.random.fold_in(key, number), position)
        return jax.random.categorical(key, row)

    if not temperature:
        return logits.argmax(-1)
    choices = narrowed(logits.astype(jnp.float32), temperature, top_k, top_p)
    return jax.vmap(draw)(choices, prompt_numbers, positions)


class Sampler(token_samplers.BaseNextTokenSampler):
    """A draw depends on the seed, the prompt's number and the position, and on no batch or mesh.

    Praxis's own sampler takes top-p before the temperature, unlike transformers and vLLM.
    """

    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    prompt_numbers: jax.Array | None = None

    @classmethod
    def get_extra_kwargs(cls, inputs: py_utils.NestedMap, num_samples: int) -> dict[str, jax.Array]:
        return {"prompt_numbers": inputs.prompt_numbers}

    def __call__(
        self,
        model: object,
        logits: jax.Array,
        temperature: float,
        decode_loop_state: py_utils.NestedMap,
        **_: object,
    ) -> py_utils.NestedMap:
        places = self.prompt_numbers, decode_loop_state.segment_pos
        ids = choose(logits, temperature, self.top_k, self.top_p, self.seed, *places)
        return py_utils.NestedMap(new_ids=ids, logits=logits)
