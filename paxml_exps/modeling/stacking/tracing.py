"""The weights, FLOPs and activations of one real layer, from a trace that allocates nothing."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import fiddle as fdl
import jax
from flax import traverse_util
from jax import numpy as jnp
from praxis import base_layer, pax_fiddle, pytypes

from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.modeling.attention import FlashAttention
from paxml_exps.modeling.stacking.mixed import MixedStack

if TYPE_CHECKING:
    from jax.extend import core

_ROWS = 101  # a prime, by which the size of an activation differs from that of a weight
_INHERITED = ("dtype", "fprop_dtype", "ici_mesh_shape", "dcn_mesh_shape", "mesh_axis_names")


class Traced(NamedTuple):
    weights: dict[str, Weight]  # by their names within the layer
    flops: int  # of a token's products, forward and backward
    kept: int  # the numbers that a token leaves for the backward pass, if nothing is recomputed


class _WithoutKernel(FlashAttention):
    """Stands for the kernel, which cannot be looked into, with its products and its residuals."""

    def _dot_atten(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        atten_mask: jax.Array,
        relative_bias: None = None,
    ) -> tuple[jax.Array, None]:
        def products(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            logits = jnp.einsum("btnh,bsh->bnts", query, key.sum(2))
            return jnp.einsum("bnts,bsh->btnh", logits, value.sum(2)).astype(value.dtype)

        return jax.checkpoint(products)(self._scale_query(query), key, value), None


@functools.cache
def _without_kernel(cls: type) -> type:
    bases = (_WithoutKernel,) if cls is FlashAttention else (cls, _WithoutKernel)
    return type(cls.__name__, bases, {"__module__": cls.__module__})


def leave_out_kernel(stack_p: pax_fiddle.Config) -> bool:
    """Puts plain products in the place of flash attention, and tells whether there was any."""
    attention = stack_p.transformer_layer_params_tpl.tr_atten_tpl
    if is_flash := issubclass(fdl.get_callable(attention), FlashAttention):
        fdl.update_callable(attention, _without_kernel(fdl.get_callable(attention)))
    return is_flash


def applied(
    layer: base_layer.BaseLayer, variables: pytypes.NestedJTensor, *args: object, **kwargs: object
) -> pytypes.NestedJTensor:
    """Calls a layer as training does, and drops the state that the call changes."""
    streams = base_layer.PARAMS, base_layer.RANDOM, base_layer.NON_PAX_RNG_KEY
    keys = dict.fromkeys(streams, jax.random.PRNGKey(0))
    mutable = [base_layer.AUX_LOSS, base_layer.SUMMARIES, base_layer.NON_TRAINABLE]
    return layer.apply(variables, *args, **kwargs, rngs=keys, mutable=mutable)[0]


def stack_in(model_p: pax_fiddle.Config) -> pax_fiddle.Config | None:
    """A copy of a language model's stack that works by itself, or None for one of another form."""
    lm = model_p.lm_tpl
    stack = getattr(lm.stacked_transformer_tpl, "pipeline_stage", lm.stacked_transformer_tpl)
    stack = getattr(stack, "block", stack).clone()
    is_usual = issubclass(MixedStack, fdl.get_callable(stack)) and not stack.moe_layers
    if not (is_usual and isinstance(stack.transformer_layer_params_tpl, fdl.Config)):
        return None
    fdl.update_callable(stack, MixedStack)
    stack.set(**{name: getattr(model_p, name) for name in _INHERITED})
    return stack.set(name="stack", model_dims=lm.model_dims, num_layers=1, remat=False)


def inner_programs(equation: "core.JaxprEqn") -> Iterator["core.Jaxpr"]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else [value]:
            if hasattr(inner := getattr(each, "jaxpr", each), "eqns"):
                yield inner


def _flops(equation: "core.JaxprEqn") -> int:
    """Counts products and convolutions. A loop of unknown length counts once."""
    name, settings = equation.primitive.name, equation.params
    arrays = (*equation.invars, *equation.outvars)
    shapes = [list(getattr(each.aval, "shape", ())) for each in arrays]
    if name == "dot_general":
        summed = settings["dimension_numbers"][0][0]
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in summed)
    if name.startswith("ragged_dot"):
        return 2 * math.prod(shapes[-1]) * shapes[0][-1]
    if name == "conv_general_dilated":
        features = shapes[1][settings["dimension_numbers"].rhs_spec[0]]
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[1]) // features
    inner = [sum(map(_flops, each.eqns)) for each in inner_programs(equation)]
    return max(inner) if name == "cond" else sum(inner) * settings.get("length", 1)


def _weight(name: str, found: base_layer.WeightHParams, axes: list[str], trains: bool) -> Weight:
    def role(split: pytypes.DimShardingAnnotation) -> Role | None:
        given = [axis for axis in jax.tree.leaves(split) if axis != -1 and axes]
        names = {axes[axis] if isinstance(axis, int) else axis for axis in given}
        return Role.TENSOR if "mdl" in names else Role.WEIGHTS if "data" in names else None

    splits = found.tensor_split_dims_mapping or [None] * len(found.shape)
    rank = len(found.shape)
    is_matrix = trains and rank > 1 and not name.endswith(".b")  # a bias may have heads
    is_projection = is_matrix and (rank == 2 or name.endswith(".w"))
    dimensions = tuple(zip(found.shape, map(role, splits), strict=True))
    result = name if is_projection else None
    return Weight(name, dimensions, is_matrix=is_matrix, result=result, trains=trains)


def trace(stack_p: pax_fiddle.Config, number: int, seq_len: int) -> Traced:
    """Traces the layer of that number, in a stack from `stack_in`."""
    stack_p = stack_p.clone().set(first_layer=number)
    dtype, tokens = jnp.dtype(stack_p.fprop_dtype or stack_p.dtype), (_ROWS, seq_len)
    mask = jax.ShapeDtypeStruct((_ROWS, 1, seq_len, seq_len), dtype)
    if is_flash := leave_out_kernel(stack_p):
        mask = jax.ShapeDtypeStruct((_ROWS, 1, 1, seq_len), jnp.int32)
    stack = base_layer.instantiate(stack_p.set(mask_self_attention=not is_flash))
    inputs = jax.ShapeDtypeStruct((*tokens, stack_p.model_dims), dtype)
    others = {
        "paddings": jax.ShapeDtypeStruct(tokens, dtype),
        "segment_mask": mask,
        "segment_pos": jax.ShapeDtypeStruct(tokens, jnp.int32),
    }

    def residuals(
        variables: pytypes.NestedJTensor, inputs: jax.Array, others: dict[str, jax.Array]
    ) -> list[jax.Array]:
        def forward(weights: pytypes.NestedJTensor, inputs: jax.Array) -> jax.Array:
            return applied(stack, {**variables, base_layer.PARAMS: weights}, inputs, **others)

        return jax.tree.leaves(jax.vjp(forward, variables[base_layer.PARAMS], inputs)[1])

    context = base_layer.JaxContext.HParams(summary_verbosity=0)
    with base_layer.JaxContext.new_context(hparams=context):
        described = stack.abstract_init_with_metadata(inputs, **others)
        shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(tuple(w.shape), w.dtype), described)
        program = jax.make_jaxpr(residuals)(shapes, inputs, others).jaxpr
    arrays = {id(each): each.aval for each in program.outvars}.values()
    kept = sum(a.size * a.dtype.itemsize for a in arrays if a.size % _ROWS == 0) // dtype.itemsize
    axes = list(stack_p.mesh_axis_names or ())
    weights = [
        _weight(".".join(path), found, axes, collection == base_layer.PARAMS)
        for (collection, _, *path), found in traverse_util.flatten_dict(described).items()
    ]
    flops = 3 * sum(map(_flops, program.eqns))
    count = math.prod(tokens)
    return Traced({weight.name: weight for weight in weights}, flops // count, kept // count)
