"""Puts the multipliers and the scaled first weights into a language model's layers.

The model swaps the class of each layer for a subclass as it creates that layer. So this also
reaches classes that are chosen layer by layer, or that a user's `task()` puts in afterwards.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import fiddle as fdl
import jax
from flax import linen as nn
from jax import numpy as jnp
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog.parametrization import Multipliers

_BEFORE_NAME = re.compile(r".*x_layers_\d+\.|(.*\.)?lm\.")
_Method = Callable[..., jax.Array]


class _Settings(NamedTuple):
    multipliers: Multipliers
    init_factors: tuple[tuple[str, float], ...]


def _times(method: _Method, factor: float) -> _Method:
    """Multiplies in float32, since a rounded factor would put all values off in one direction."""

    def multiplied(*args: object, **kwargs: object) -> jax.Array:
        result = method(*args, **kwargs)
        return (result.astype(jnp.float32) * factor).astype(result.dtype)

    return multiplied


def _with_scaled_branch(method: _Method, factor: float) -> _Method:
    """A block adds its input itself, in whatever way, so its branch is found as a difference."""

    def scaled(
        block: base_layer.BaseLayer, inputs: jax.Array, *args: object, **kwargs: object
    ) -> jax.Array:
        if "_is_scaling" in (state := vars(block)):  # `extend_step` has called `__call__`
            return method(block, inputs, *args, **kwargs)
        state["_is_scaling"], wide = True, inputs.astype(jnp.float32)
        try:
            return (wide + (method(block, wide, *args, **kwargs) - wide) * factor).astype(
                inputs.dtype
            )
        finally:
            del state["_is_scaling"]

    return scaled


def _has_usual_sum(block: type) -> bool:
    usual = layers.TransformerFeedForward
    return all(getattr(block, name) is getattr(usual, name) for name in ("__call__", "extend_step"))


def _methods(cls: type, place: str, multipliers: Multipliers) -> Iterator[tuple[str, _Method]]:
    """The methods that apply a multiplier in a layer of this class and name."""
    queries, branches, logits = multipliers
    for at, name, wrap, factor in (
        ("self_attention", "_scale_query", _times, queries),
        ("residual_dropout", "__call__", _times, branches),
        ("ff_layer", "__call__", _with_scaled_branch, branches),
        ("ff_layer", "extend_step", _with_scaled_branch, branches),
        ("final_ln", "__call__", _times, logits),
    ):
        if at == place and factor != 1:
            method = wrap(getattr(cls, name), factor)
            method.__name__ = name  # which Flax reports to those who intercept it
            yield name, method


class _Scaling(base_layer.BaseLayer):
    """It comes after a layer's own classes, so it sees weights and children as they made them."""

    @nn.nowrap
    def _settings(self) -> _Settings:
        raise NotImplementedError

    @nn.nowrap
    def copy_base_hparams(self, source: base_layer.BaseLayer, target: pax_fiddle.Config) -> None:
        """Praxis calls this on its own copy of each child's config."""
        super().copy_base_hparams(source, target)
        if not issubclass(cls := fdl.get_callable(target), _Scaling):
            fdl.update_callable(target, _scaling_class(cls, "", self._settings()))

    @nn.nowrap
    def create_child(
        self, name: str, params: pax_fiddle.Config, **options: bool
    ) -> base_layer.BaseLayer:
        if isinstance(self, layers.Transformer | layers.TransformerLm):
            params, cls, settings = params.clone(), fdl.get_callable(params), self._settings()
            if name == "ff_layer" and _has_usual_sum(cls):
                params.residual_weight *= settings.multipliers.branches
            else:
                fdl.update_callable(params, _scaling_class(cls, name, settings))
        return super().create_child(name, params, **options)

    @nn.nowrap
    def create_variable(
        self, name: str, var_hparams: base_layer.WeightHParams, trainable: bool = True
    ) -> jax.Array:
        whole = _BEFORE_NAME.sub("", ".".join((*self.path, name)), count=1)
        if factor := dict(self._settings().init_factors).get(whole):
            init = var_hparams.init or self.params_init
            scaled = base_layer.WeightInit(init.method, init.scale * factor)
            var_hparams = dataclasses.replace(var_hparams, init=scaled)
        return super().create_variable(name, var_hparams, trainable)


@functools.cache
def _scaling_class(cls: type, place: str, settings: _Settings) -> type:
    members = dict(_methods(cls, place, settings.multipliers))
    members["_settings"] = nn.nowrap(lambda _: settings)
    return type(cls.__name__, (cls, _Scaling), {"__module__": __name__, **members})


class _Parametrized(_Scaling):
    """The fields that a language model gains.

    Attributes:
        multipliers: The values of a `Multipliers`, by name.
        init_factors: What multiplies the first values of each weight, by its name within its layer.
    """

    multipliers: Mapping[str, float] | None = None
    init_factors: Mapping[str, float] | None = None

    @nn.nowrap
    def _settings(self) -> _Settings:
        factors = tuple((self.init_factors or {}).items())
        return _Settings(Multipliers(**(self.multipliers or {})), factors)


@functools.cache
def _parametrized_class(cls: type) -> type:
    return type(f"Parametrized{cls.__name__}", (cls, _Parametrized), {"__module__": __name__})


def scale(lm: pax_fiddle.Config, multipliers: Multipliers, init_factors: dict[str, float]) -> None:
    fdl.update_callable(lm, _parametrized_class(fdl.get_callable(lm)))
    lm.set(multipliers=multipliers._asdict(), init_factors=init_factors)
