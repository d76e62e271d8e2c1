"""The coordinate check: whether any layer's output grows as the model gets wider or deeper.

Each small model takes a few steps of its real optimizer on one batch. A layer is measured by the
RMS of its output after them, and by the RMS of the change that they have made to that output.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.core import tracers
from jax import numpy as jnp
from paxml import base_experiment
from praxis import base_hyperparams, base_layer, layers, pax_fiddle, py_utils, pytypes, schedules
from praxis.layers import base_ops

from paxml_exps.catalog.parametrization import probes
from paxml_exps.catalog.parametrization.probes import Growth
from paxml_exps.inspection import leaks
from paxml_exps.modeling.stacking import tracing

_TOKENS, _SYMBOLS = (4, 32), 64
_LEAST, _MOST = 1e-12, 1e30  # so that every ratio is a finite number
_METHODS = {"__call__": "", "emb_lookup": ".embedding", "_atten_logits": ".logits"}
# The layer around one of these has the same output, and a name that says more.
_PASSED_OVER = (base_ops.EinsumOp, base_ops.ArrayLookup, layers.Dropout, layers.Identity)


class _Measure(NamedTuple):
    cls: str
    size: float
    change: float


class _Outputs:
    """Collects the layers' outputs as they are traced. Each comes after all that lead to it."""

    def __init__(self) -> None:
        self.arrays, self.classes = dict[str, jax.Array](), dict[str, str]()
        self._trace = tracers.current_trace()

    def __call__(
        self,
        method: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: nn.module.InterceptorContext,
    ) -> object:
        result, layer = method(*args, **kwargs), context.module
        array = result[0] if isinstance(result, tuple) and result else result
        is_output = context.method_name in _METHODS and not isinstance(layer, _PASSED_OVER)
        is_float = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)
        # Nothing can be taken out of a scan, or of another transformation that is under way.
        if is_output and is_float and tracers.current_trace() == self._trace:
            path = ".".join(layer.path).replace("transformer.x_layers_", "")
            self.arrays.pop(name := path + _METHODS[context.method_name], None)
            self.arrays[name], self.classes[name] = jnp.asarray(array), type(layer).__name__
        return result


def _rms(array: jax.Array) -> float:
    value = np.sqrt(np.mean(np.square(np.asarray(array, np.float64))))
    return float(np.clip(np.nan_to_num(value, nan=_MOST), _LEAST, _MOST))


def _measured(experiment: base_experiment.BaseExperiment) -> dict[str, _Measure]:
    model_p, optimizer_p = leaks.small_model(experiment), experiment.task().train.learner.optimizer
    base_layer.BaseLayer.copy_base_hparams(model_p, model_p.lm_tpl)
    lm = base_layer.instantiate(model_p.lm_tpl, name="lm")
    constant = pax_fiddle.Config(schedules.Constant, value=1.0)
    optimizer_p.set(learning_rate=probes.RATE, lr_schedule=constant)
    ids, targets = np.random.default_rng(0).integers(_SYMBOLS, size=(2, *_TOKENS), dtype=np.int32)
    labels = py_utils.NestedMap(class_ids=targets, class_weights=np.ones(_TOKENS, np.float32))
    batch, classes = (ids, np.zeros(_TOKENS, np.float32), labels), dict[str, str]()

    def loss(
        weights: optax.Params, others: pytypes.NestedJTensor
    ) -> tuple[jax.Array, list[jax.Array]]:
        with nn.intercept_methods(outputs := _Outputs()):
            found = tracing.applied(lm, {**others, base_layer.PARAMS: weights["lm"]}, *batch)
        classes.update({name: outputs.classes[name] for name in outputs.arrays})
        return found.total_loss, list(outputs.arrays.values())

    @jax.jit
    def outputs_by_step(key: jax.Array) -> list[jax.Array]:
        streams = base_layer.PARAMS, base_layer.RANDOM, base_layer.NON_PAX_RNG_KEY
        others = lm.init(dict.fromkeys(streams, key), *batch)
        weights = {"lm": others.pop(base_layer.PARAMS)}
        described = {"lm": lm.abstract_init_with_metadata(*batch)[base_layer.PARAMS]}
        optimizer = base_hyperparams.instantiate(optimizer_p).get_grad_transformation(described)

        def step(
            now: tuple[optax.Params, optax.OptState], _: None
        ) -> tuple[tuple[optax.Params, optax.OptState], list[jax.Array]]:
            gradients, outputs = jax.grad(loss, has_aux=True)(now[0], others)
            steps, state = optimizer.update(gradients, now[1], now[0])
            return (optax.apply_updates(now[0], steps), state), outputs

        return jax.lax.scan(step, (weights, optimizer.init(weights)), None, probes.STEPS + 1)[1]

    context = base_layer.JaxContext.HParams(summary_verbosity=0)
    with (
        leaks.on_one_device(model_p.mesh_axis_names),
        base_layer.JaxContext.new_context(hparams=context),
    ):
        arrays = jax.device_get(outputs_by_step(jax.random.PRNGKey(0)))
    return {
        name: _Measure(cls, _rms(steps[-1]), _rms(steps[-1] - steps[0]))
        for (name, cls), steps in zip(classes.items(), arrays, strict=True)
    }


def growths(
    load: Callable[..., base_experiment.BaseExperiment], models: Mapping[str, Mapping[str, object]]
) -> list[Growth]:
    """Compares each of `probes.models_of` with the base. `load(**overrides)` makes one of them."""
    measured = {along: _measured(load(**overrides)) for along, overrides in models.items()}
    base = measured.pop("base")
    return [
        Growth(
            name,
            small.cls,
            along,
            (small.size, large.size),
            (small.change, large.change),
            max(large.size / small.size, large.change / small.change),
        )
        for along, found in measured.items()
        for name, large in found.items()
        if (small := base.get(name))
    ]
