"""Gives adapters to the matrices of any Praxis layer, without knowing that layer.

The language model hands a mixin down to all layers inside its stack. A layer that creates a chosen
matrix then gets two factors beside it, and reads that matrix as its sum with their product. That
is right however the layer uses it, but its gradient would cost as much as the matrix's own. So a
layer's `einsum` multiplies by the matrix and by the factors apart, and XLA drops the unused sum.
"""

import dataclasses
import functools
import math
import re
import string
from collections.abc import Sequence

import fiddle as fdl
import jax
from flax import linen as nn
from flax import struct
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer, pax_fiddle
from praxis.layers import base_ops

from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kinds import lora
from paxml_exps.errors import InputError
from paxml_exps.modeling.flash import Axes, products
from paxml_exps.modeling.kinds import Parts

_PRODUCT = re.compile(r"[\w.]+,\w+->[\w.]+")  # an equation whose second operand has named axes
# Attention's biases, relative biases and convolutions have several axes, but are no matrices.
_NO_MATRIX = re.compile(r"b|wrb|dconv_\d+")


class Adapted(struct.PyTreeNode):
    """The matrix `base + rows @ columns`. Axes before the rows stack several, such as experts'."""

    base: jax.Array
    rows: jax.Array  # with the scale in it
    columns: jax.Array

    def __len__(self) -> int:
        return len(self.base)

    @property
    def ndim(self) -> int:
        return self.base.ndim

    def merged(self) -> jax.Array:
        stack = tuple(range(self.rows.ndim - 2))
        axes = ((len(stack) + 1,), (len(stack),)), (stack, stack)
        return self.base + jax.lax.dot_general(self.rows, self.columns, axes)

    def _by_two_products(
        self, given: str, matrix: str, result: str, inputs: jax.Array
    ) -> jax.Array | None:
        """This is a CPU's quicker way, for one matrix that takes the last axes of the inputs."""
        if self.rows.ndim > 2 or not products.is_quicker(inputs, self.rows):
            return None
        rows, columns = self.rows, self.columns.reshape(len(self.columns), -1)
        for taken, made, first, second, shape in (
            (matrix[0], matrix[1:], rows, columns, self.columns.shape[1:]),
            (matrix[1:], matrix[0], columns.T, rows.T, rows.shape[:1]),
        ):
            if given.endswith(taken) and result == given.removesuffix(taken) + made:
                narrow = products.product(inputs.reshape(-1, len(first)), first)
                return products.product(narrow, second).reshape(
                    *inputs.shape[: -len(taken)], *shape
                )
        return None

    def change_of(self, equation: str, inputs: jax.Array) -> jax.Array:
        """What the factors add to `einsum(equation, inputs, base)`."""
        given, matrix, result = equation.replace("->", ",").split(",")
        if (change := self._by_two_products(given, matrix, result, inputs)) is not None:
            return change
        rank = next(letter for letter in string.ascii_letters if letter not in equation)
        split = self.rows.ndim - 1
        rows = matrix[:split] + rank, self.rows
        columns = matrix[: split - 1] + rank + matrix[split:], self.columns
        first, second = (columns, rows) if matrix[split - 1] in result else (rows, columns)
        whole = f"{given},{first[0]},{second[0]}->{result}"
        return jnp.einsum(whole, inputs, first[1], second[1], optimize=[(0, 1), (0, 1)])


@dataclasses.dataclass(frozen=True)
class _Settings:
    rank: int
    scale: float
    targets: tuple[patterns.Pattern, ...]


def _name_in_layer(path: Sequence[str]) -> str | None:
    starts = [place for place, part in enumerate(path) if part.startswith("x_layers_")]
    return patterns.apart(".".join(path[starts[0] + 1 :]))[0] if starts else None


class _Adapting(base_layer.BaseLayer):
    """It comes after a layer's own classes, so it sees the weights as they have made them."""

    _settings = _Settings(0, 0.0, ())

    @nn.nowrap
    def copy_base_hparams(self, source: base_layer.BaseLayer, target: pax_fiddle.Config) -> None:
        """Praxis calls this on its own copy of each child's config."""
        super().copy_base_hparams(source, target)
        _hand_down(target, self._settings)

    @nn.nowrap
    def _own(self, what: str) -> dict[str, object]:
        """Flax lets a layer set no attribute after its setup."""
        return self.__dict__.setdefault(f"_{what}", {})

    @nn.nowrap
    def create_variable(
        self, name: str, var_hparams: base_layer.WeightHParams, trainable: bool = True
    ) -> jax.Array:
        value = super().create_variable(name, var_hparams, trainable)
        stack = (self.name == patterns.COMBINED) + name.startswith("experts_")
        is_matrix = trainable and len(var_hparams.shape) - stack > 1
        whole = is_matrix and not _NO_MATRIX.fullmatch(name) and _name_in_layer((*self.path, name))
        if not (whole and patterns.any_matches(self._settings.targets, whole)):
            return value
        for ending, factor in self._factors(var_hparams, stack).items():
            super().create_variable(name + ending, factor)
        self._own("dtypes")[name] = value.dtype
        return self.get_variable(base_layer.PARAMS, name)

    @nn.nowrap
    def _factors(
        self, matrix: base_layer.WeightHParams, stack: int
    ) -> dict[str, base_layer.WeightHParams]:
        """The factor that meets the inputs starts as PEFT's does, and the other one at zero."""
        reads_columns = getattr(self, "is_output_projection", False)
        if reads_columns and getattr(self, "use_nhd_shape", False):
            raise InputError("LoRA cannot adapt a projection with output_proj_use_nhd_shape.")
        axes = matrix.tensor_split_dims_mapping
        dimensions = list(zip(matrix.shape, axes or [None] * len(matrix.shape), strict=True))
        (row, *columns), rank = dimensions[stack:], (self._settings.rank, None)
        fan_in = math.prod(size for size, _ in columns) if reads_columns else row[0]
        inits = base_layer.WeightInit.Uniform(fan_in**-0.5), base_layer.WeightInit.Constant(0.0)

        def factor(own: list[tuple[int, object]], is_zero: bool) -> base_layer.WeightHParams:
            shape, splits = map(list, zip(*dimensions[:stack], *own, strict=True))
            return base_layer.WeightHParams(
                shape,
                init=inits[is_zero],
                dtype=jnp.float32,
                collections=matrix.collections,
                mesh_shape=matrix.mesh_shape,
                tensor_split_dims_mapping=axes and splits,
            )

        return {
            lora.ROWS: factor([row, rank], is_zero=reads_columns),
            lora.COLUMNS: factor([rank, *columns], is_zero=not reads_columns),
        }

    @nn.nowrap
    def get_variable(self, col: str, name: str, default: object = None) -> jax.Array:
        read = super().get_variable
        if col != base_layer.PARAMS or (dtype := self._own("dtypes").get(name)) is None:
            return read(col, name, default)
        rows, columns = read(col, name + lora.ROWS), read(col, name + lora.COLUMNS)
        arrays = read(col, name), rows * self._settings.scale, columns
        # In the type that the layer computes in, Praxis passes the sum on as the same object.
        parts = Adapted(*(array.astype(dtype) for array in arrays))
        self._own("sums")[name] = (merged := parts.merged()), parts
        return merged


def in_parts(layer: base_layer.BaseLayer, matrix: jax.Array) -> Adapted | jax.Array:
    """Takes a matrix apart, if this very array is an adapted one that the layer has just read."""
    sums = vars(layer).get("_sums", {}).values()
    return next((parts for merged, parts in sums if merged is matrix), matrix)


def axes_of_parts(matrix: Adapted | jax.Array, axes: tuple[Axes, ...]) -> list[tuple[Axes, ...]]:
    """The mesh axes of each of its leaves, given those of a stack of matrices with two sides."""
    if not isinstance(matrix, Adapted):
        return [axes]
    *stack, rows, columns = axes
    return [axes, (*stack, rows, None), (*stack, None, columns)]


class _BesideEinsum(base_ops.EinsumOp):
    """It comes before the einsum's own class, which then multiplies by the base alone."""

    def __call__(self, equation: str, *operands: jax.Array) -> jax.Array:
        is_plain = _PRODUCT.fullmatch(equation)
        if not (is_plain and isinstance(parts := in_parts(self.parent, operands[1]), Adapted)):
            return super().__call__(equation, *operands)
        product = super().__call__(equation, operands[0], parts.base)
        product += parts.change_of(equation, operands[0])
        # Praxis's policies keep the block's first product but never its gate's, which a CPU, with
        # memory to spare, would then compute twice.
        is_kept = "ffn_layer1_gate" in self.path and products.is_quicker(product)
        return checkpoint_name(product, "ffn1") if is_kept else product


def _subclass(name: str, *bases: type, **members: object) -> type:
    return type(name, bases, {"__module__": __name__, **members})


@functools.cache
def _adapting_class(cls: type, settings: _Settings) -> type:
    if not issubclass(cls, base_ops.EinsumOp):
        return _subclass(cls.__name__, cls, _Adapting, _settings=settings)
    return (
        _BesideEinsum if cls is base_ops.EinsumOp else _subclass(cls.__name__, _BesideEinsum, cls)
    )


def _hand_down(config: pax_fiddle.Config, settings: _Settings) -> None:
    if not issubclass(cls := fdl.get_callable(config), _Adapting | _BesideEinsum):
        fdl.update_callable(config, _adapting_class(cls, settings))


class _WithAdapters(base_layer.BaseLayer):
    """What a language model needs to adapt its stack. Its fields are as the attributes."""

    lora_rank: int = 1
    lora_alpha: float | None = None
    lora_rank_stabilized: bool = False
    lora_targets: str | Sequence[str] | None = None

    @nn.nowrap
    def create_child(
        self, name: str, params: pax_fiddle.Config, **options: bool
    ) -> base_layer.BaseLayer:
        if name == "transformer":
            scale = lora.scale_of(self.lora_rank, self.lora_alpha, self.lora_rank_stabilized)
            targets = patterns.listed(self.lora_targets or lora.LINEAR_LAYERS)
            _hand_down(params := params.clone(), _Settings(self.lora_rank, scale, targets))
        return super().create_child(name, params, **options)


@functools.cache
def _with_adapters(cls: type) -> type:
    return _subclass(f"Adapted{cls.__name__}", cls, _WithAdapters)


def edit_template(parts: Parts, kind: lora.Lora) -> None:
    fdl.update_callable(parts["lm"], _with_adapters(fdl.get_callable(parts["lm"])))


def remove_from(lm: pax_fiddle.Config) -> None:
    """Makes this the config of the base's language model, which ignores any adapters' weights."""
    if _WithAdapters in (bases := fdl.get_callable(lm).__bases__):
        fdl.update_callable(lm, bases[0], drop_invalid_args=True)
