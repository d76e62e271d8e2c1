"""How each weight's first values and rate follow the width, from how the real model uses it.

A weight's fan-in is the number of terms that a product with an activation adds up, and it is read
from a trace of the forward pass. A second trace, at twice the width, shows which of its sides
grow. So no weight is known by name, and those of a user's layer are treated like any other.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax import numpy as jnp
from praxis import base_layer, pax_fiddle, pytypes

from paxml_exps.errors import InputError
from paxml_exps.modeling.stacking import numbering, tracing

if TYPE_CHECKING:
    from jax.extend import core

# The weights from which alone an array is computed, by their numbers. None stands for an array
# that depends on the tokens.
_Origin = frozenset[int] | None


class Traced(NamedTuple):
    entries: int
    fan_in: int  # 1 for a weight that is in no product, such as a bias
    spread: float | None  # proportional to its first values; None where they are constant
    is_in_layer: bool


class Factors(NamedTuple):
    """What multiplies a weight's first values, Adam's step for it, and Muon's."""

    init: float = 1.0
    adam: float = 1.0
    muon: float = 1.0


def _terms(equation: "core.JaxprEqn") -> int:
    """How many terms each entry of a product or a convolution adds up. Anything else has one."""
    shapes = [list(getattr(each.aval, "shape", ())) for each in equation.invars]
    if equation.primitive.name == "dot_general":
        return math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
    if equation.primitive.name == "conv_general_dilated":
        return math.prod(shapes[1]) // shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
    return 1


def _follow(program: "core.Jaxpr", given: Sequence[_Origin], fan_ins: list[int]) -> None:
    """Follows the weights through casts and reshapes, and notes where they meet an activation."""
    # A branch or a loop has its own leading arguments, so the two lists agree at their ends.
    origins = dict(zip(map(id, program.invars[::-1]), given[::-1], strict=False))
    for equation in program.eqns:
        operands = [origins.get(id(each), frozenset()) for each in equation.invars]
        weights = frozenset[int]().union(*filter(None, operands))
        for inner in tracing.inner_programs(equation):
            _follow(inner, operands, fan_ins)
        for number in weights if None in operands else ():
            fan_ins[number] = max(fan_ins[number], _terms(equation))
        origins |= dict.fromkeys(map(id, equation.outvars), None if None in operands else weights)


def _spread(name: str, weight: base_layer.WeightHParams) -> float | None:
    method, shape = weight.init.method, weight.shape or [1]
    if method == "delta_orthogonal":
        raise InputError(
            f"PARAMETRIZATION cannot scale {name}, whose first values are orthogonal. Draw them "
            "with WeightInit.Gaussian."
        )
    rows, columns = base_layer.get_fan_in_fan_out(shape, weight.fan_in_axes, weight.fan_out_axes)
    divisors = {
        "sqrt_dim": shape[0],
        "fanin": rows,
        "fanout": columns,
        "fanavg": rows + columns,
        "xavier": rows + columns,
        "unit_scaling": math.prod(shape[:-1]),
    }
    divisor = next((size for ending, size in divisors.items() if method.endswith(ending)), 1)
    return None if method == "constant" else weight.init.scale / divisor**0.5


def _with_one_layer(lm_p: pax_fiddle.Config, seq_len: int) -> dict[str, Traced]:
    lm, tokens = base_layer.instantiate(lm_p), (1, seq_len)
    ids, paddings = (jax.ShapeDtypeStruct(tokens, dtype) for dtype in (jnp.int32, jnp.float32))

    def forward(variables: pytypes.NestedJTensor, *inputs: jax.Array) -> jax.Array:
        return tracing.applied(lm, variables, *inputs).logits

    with base_layer.JaxContext.new_context():
        described = lm.abstract_init_with_metadata(ids, paddings)
        shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(tuple(w.shape), w.dtype), described)
        program = jax.make_jaxpr(forward)(shapes, ids, paddings).jaxpr
    weights = jax.tree.leaves(described)
    fan_ins = [1] * len(weights)
    _follow(program, [*(frozenset({n}) for n in range(len(weights))), None, None], fan_ins)
    held = numbering.held_by({name: {"lm": each} for name, each in described.items()})
    return {
        name: Traced(math.prod(weight.shape), fan_in, _spread(name, weight), bool(layers))
        for (name, layers), weight, fan_in in zip(held, weights, fan_ins, strict=True)
        if not base_layer.var_not_trainable(weight)
    }


def traced(model_p: pax_fiddle.Config, seq_len: int) -> list[dict[str, Traced]]:
    """For each sort of layer that the model has, the weights of one such layer and of the ends."""
    if (stack := tracing.stack_in(model_p)) is None:
        raise InputError(
            "PARAMETRIZATION is not worked out for a stack of layers of your own. Put your layers "
            "in OWN_LAYERS, or use PARAMETRIZATION=None."
        )
    tracing.leave_out_kernel(stack)
    sorts = list(zip(*(stack.variants or {}).values(), strict=True))
    lm_p = model_p.lm_tpl.clone().set(name="lm")
    base_layer.BaseLayer.copy_base_hparams(model_p, lm_p)
    return [
        _with_one_layer(lm_p.set(stacked_transformer_tpl=stack.set(first_layer=number)), seq_len)
        for number in sorted(set(map(sorts.index, sorts))) or [0]
    ]


def _of_doubling(narrow: Traced, wide: Traced) -> Factors:
    """Keeps the spectral norm of a matrix, and of its step, in proportion to sqrt(out / in).

    Adam's step is aligned with the inputs, so it shrinks with the fan-in. Random values and Muon's
    step both have a spectral norm that grows with the root of their longer side. The tables keep
    their values and their rate, since the logits have a multiplier instead.
    """
    inputs = wide.fan_in / narrow.fan_in if narrow.is_in_layer else 1.0
    outputs = wide.entries / narrow.entries / inputs
    spectral = math.sqrt(outputs / inputs / max(inputs, outputs))
    init = spectral * narrow.spread / wide.spread if narrow.spread and wide.spread else 1.0
    return Factors(init, 1 / inputs, spectral)


def of_growth(
    narrow: Sequence[Mapping[str, Traced]], wide: Sequence[Mapping[str, Traced]], ratio: float
) -> dict[str, Factors]:
    """The factors of a model that has grown `ratio` times in the way in which `wide` is doubled."""
    found = dict[str, Factors]()
    for before, after in zip(narrow, wide, strict=True):
        for name, weight in before.items():
            doubled = _of_doubling(weight, after.get(name, weight))
            factors = Factors(*(ratio ** round(math.log2(each), 6) for each in doubled))
            if name not in after or found.setdefault(name, factors) != factors:
                raise InputError(
                    f"PARAMETRIZATION cannot scale {name}, which is not the same weight at every "
                    "width and in every layer that has it. Give each such weight its own name."
                )
    return found
