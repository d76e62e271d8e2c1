"""Whether a model can cheat, by reading a later token, another document or another row.

The model runs on two batches that differ only in tokens which certain outputs must not see. Unlike
a gradient, this also finds what passes through a sort, an index or `stop_gradient`.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from fiddle import selectors
from flax import linen as nn
from jax import numpy as jnp
from paxml import base_experiment
from praxis import base_hyperparams, base_layer, layers, pax_fiddle, py_utils, pytypes

from paxml_exps.catalog import inputs, miniature, source
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.describe import describe
from paxml_exps.errors import InputError
from paxml_exps.modeling.mlp import NextTokenMlp
from paxml_exps.training.configs import config_parts
from paxml_exps.training.evaluation import own_layers

ROWS, LATER, DOCUMENTS = KINDS = "other_rows", "later_tokens", "other_documents"
_WORDS = {ROWS: "another row of the batch", LATER: "a later token", DOCUMENTS: "another document"}
_BATCH = 4
_VOCABULARY = 256
_SYMBOLS = 64
_MOST_CUTS = 32
_SPREAD = 0.2  # of the random weights
_ROUNDING = 3e-5  # of an array's largest value. Sums in another order differ by less


@dataclasses.dataclass(frozen=True)
class Verdict:
    independent_of: Sequence[str] = ()  # the kinds of dependence that were looked for in vain
    declared: Sequence[str] = ()  # the layers that were passed over, each with its kinds
    leak: str | None = None
    unchecked: str | None = None  # why nothing is known; for a user's layers, it is the leak too


class _Probe(NamedTuple):
    kind: str
    held: np.ndarray  # [rows, length]: the tokens that stay, and whose outputs must stay
    scored: np.ndarray  # those of them whose labels stay too


class _Call(NamedTuple):
    """Describes a call of a layer's method while it is traced."""

    title: str
    is_own: bool
    meant: frozenset[str]


class _UncheckableError(Exception):
    pass


class _NotFiniteError(_UncheckableError):
    pass


def _moved(before: np.ndarray, after: np.ndarray, where: np.ndarray) -> bool:
    before, after = (np.asarray(array, np.float64)[where] for array in (before, after))
    scale = np.abs(before[np.isfinite(before)]).max(initial=0)
    return not np.allclose(before, after, rtol=0, atol=_ROUNDING * scale, equal_nan=True)


def small_model(experiment: base_experiment.BaseExperiment) -> pax_fiddle.Config:
    """Returns the model's config in float32, whose rounding cannot pass for a leak.

    One stage stands for a whole pipeline.
    """
    task_p = experiment.task().clone()
    if (pipeline := config_parts.stack_of(task_p)[0]) is not None:
        task_p.model.lm_tpl.stacked_transformer_tpl = pipeline.pipeline_stage
    selectors.select(task_p.model, base_layer.BaseLayer).set(fprop_dtype=jnp.float32)
    return task_p.model


def _keeps_documents_apart(
    experiment: base_experiment.BaseExperiment, model_p: pax_fiddle.Config
) -> bool:
    is_marked = any(getattr(experiment, n, None) for n in ("RESET_AT_DOCUMENTS", "TRAIN_MIXTURE"))
    is_marked = is_marked or bool(chats.stores_of(describe(experiment)))
    return is_marked and getattr(getattr(model_p, "lm_tpl", None), "packed_input", False)


class _Subject:
    """Holds a model with random weights, and the batches to try on it."""

    def __init__(self, experiment: base_experiment.BaseExperiment, length: int) -> None:
        model_p = small_model(experiment)
        self.model, self.shape = base_layer.instantiate(model_p), (_BATCH, length)
        self.has_own_layers = bool(own_layers.layers_in(model_p))
        self.declared: dict[str, frozenset[str]] = {}
        self._is_lm = hasattr(model_p, "lm_tpl") or config_parts.is_a(model_p, NextTokenMlp)
        sight = getattr(model_p, "model_type", None)
        self._prefix = length // 4 if sight == layers.LanguageModelType.PREFIX else 0
        self.kinds = {ROWS}
        if self._is_lm and sight != layers.LanguageModelType.BIDIRECTIONAL:
            self.kinds.add(LATER)
        self._documents = np.zeros(self.shape, np.int32)
        if _keeps_documents_apart(experiment, model_p):
            self.kinds.add(DOCUMENTS)
            for row in range(_BATCH):  # each has three, which end at other places
                for start in (length // 3 + row, 2 * length // 3 + row):
                    self._documents[row, start:] += 1
        self.kinds -= self._meant_by(self.model)
        self._random = np.random.default_rng(0)
        symbols = min(inputs.vocab_size(experiment) or _SYMBOLS, _SYMBOLS)
        self._tokens = self._random.integers(symbols, size=(_BATCH, length + 1), dtype=np.int32)
        shifts = self._random.integers(1, symbols, self._tokens.shape)
        self._others = (self._tokens + shifts) % symbols

    def _meant_by(self, layer: nn.Module) -> frozenset[str]:
        stated = getattr(layer, "DEPENDS_ON", ())
        if isinstance(layer, layers.TransformerFeedForwardMoe):
            stated = KINDS  # tokens compete for an expert's capacity
        elif isinstance(layer, layers.BatchNorm) and not self._is_lm:
            stated = KINDS
        stated = stated if isinstance(stated, list | tuple | set | frozenset) else [stated]
        if any(kind not in KINDS for kind in stated):
            raise InputError(
                f"{type(layer).__name__}.DEPENDS_ON is {layer.DEPENDS_ON!r}. It takes any of "
                f"{', '.join(map(repr, KINDS))}."
            )
        if stated:
            self.declared[type(layer).__name__] = frozenset(stated)
        return frozenset(stated)

    def batch(self, probe: _Probe | None = None) -> py_utils.NestedMap:
        """Returns the batch, with other tokens and labels wherever the probe does not hold them."""
        ids, labels = self._tokens[:, :-1], self._tokens[:, 1:]
        if probe:
            ids = np.where(probe.held, ids, self._others[:, :-1]).astype(np.int32)
            labels = np.where(probe.scored, labels, self._others[:, 1:]).astype(np.int32)
        places = np.broadcast_to(np.arange(self.shape[1], dtype=np.int32), self.shape)
        starts = np.array([np.searchsorted(row, row) for row in self._documents], np.int32)
        return py_utils.NestedMap(
            ids=ids,
            labels=labels,
            paddings=np.zeros(self.shape, np.float32),
            weights=np.ones(self.shape, np.float32),
            segment_ids=self._documents + 1,
            segment_pos=places - starts,
            inputs_indicator=(places < self._prefix).astype(np.int32),
            eval_sample_weights=np.ones(_BATCH, np.float32),
        )

    def probes(self) -> Iterator[_Probe]:
        """Rows come first, since a layer that mixes them would fail the other probes too."""
        rows, places = np.indices(self.shape)
        for row in range(_BATCH):
            yield _Probe(ROWS, rows == row, rows == row)
        first, length = max(self._prefix, 1), self.shape[1]
        for cut in np.unique(np.linspace(first, length, _MOST_CUTS).round()):
            yield _Probe(LATER, places < cut, places < cut - 1)
        for document in range(3):
            yield _Probe(DOCUMENTS, self._documents == document, self._documents == document)

    def weights(self, spread: float) -> pytypes.NestedNpTensor:
        """Draws weights, none of them zero, since a closed gate would hide what lies behind it."""

        def drawn(weight: base_layer.WeightHParams) -> np.ndarray:
            shape = (*(weight.repeat_prefix or ()), *weight.shape)
            is_constant = weight.init is not None and weight.init.method == "constant"
            start = np.asarray(weight.init.scale) if is_constant else 0
            if not jnp.issubdtype(weight.dtype, jnp.floating):
                return np.full(shape, start, weight.dtype)
            noise = self._random.normal(0, spread, shape)
            return np.asarray(start + (np.abs(noise) if is_constant else noise), np.float32)

        described = self.model.abstract_init_with_metadata(self.batch())
        count = sum(math.prod(weight.shape) for weight in jax.tree.leaves(described))
        if count > miniature.MOST_PARAMS:
            raise _UncheckableError("Its own code sets sizes, so its miniature is too large.")
        return jax.tree.map(drawn, described)

    def _by_token(self, tree: object) -> list[jax.Array]:
        arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
        return [array for array in arrays if array.shape[:2] == self.shape]

    def _passed_over(
        self, given: jax.Array, result: pytypes.NestedJTensor, where: jax.Array
    ) -> pytypes.NestedJTensor:
        """Puts a layer's input in those places of its result, so that other layers' leaks show."""

        def replaced(array: jax.Array) -> jax.Array:
            if not self._by_token(array):
                return array
            features = given.reshape(*self.shape, -1)
            columns = np.arange(math.prod(array.shape[2:])) % features.shape[-1]
            instead = features[..., columns].reshape(array.shape).astype(array.dtype)
            return jnp.where(where.reshape(self.shape + (1,) * (array.ndim - 2)), instead, array)

        return jax.tree.map(replaced, result)

    def program(
        self,
        weights: pytypes.NestedNpTensor,
        do_eval: bool,
        watch: Callable[..., None] | None = None,
    ) -> Callable[[_Probe, py_utils.NestedMap], dict[str, jax.Array]]:
        """`watch` gets each call of a layer: a number, its callers, and what went in and out."""

        def forward(
            weights: pytypes.NestedNpTensor, held: dict[str, jax.Array], batch: py_utils.NestedMap
        ) -> dict[str, jax.Array]:
            calls, numbers = list[_Call](), itertools.count()

            def intercept(
                method: Callable[..., object],
                args: Sequence[object],
                kwargs: Mapping[str, object],
                context: nn.module.InterceptorContext,
            ) -> object:
                if (layer := context.module).scope is None:  # it is still being configured
                    return method(*args, **kwargs)
                meant = self._meant_by(layer)
                title = f"{type(layer).__name__} ({'.'.join(layer.path) or 'the model'})"
                calls.append(_Call(title, bool(own_layers.own_classes(type(layer))), meant))
                try:
                    result, stack = method(*args, **kwargs), tuple(calls)
                finally:
                    calls.pop()
                given, made = self._by_token((args, kwargs)), self._by_token(result)
                is_entry = not calls or calls[-1].title != title
                if meant and is_entry and given and made:
                    where = functools.reduce(jnp.logical_or, (held[k] for k in sorted(meant)))
                    return self._passed_over(given[0], result, where)
                if meant and is_entry and context.method_name == "__call__":
                    self.kinds -= meant  # its tokens are in an order that only it knows
                if watch and given and made:
                    jax.debug.callback(functools.partial(watch, next(numbers), stack), given, made)
                return result

            streams = base_layer.PARAMS, base_layer.RANDOM, base_layer.NON_PAX_RNG_KEY
            context = base_layer.JaxContext.HParams(do_eval=do_eval, summary_verbosity=0)
            with (
                base_layer.JaxContext.new_context(hparams=context),
                nn.intercept_methods(intercept),
            ):
                found, _ = self.model.apply(
                    weights,
                    batch,
                    method=self.model.compute_predictions,
                    mutable=[base_layer.AUX_LOSS, base_layer.SUMMARIES, base_layer.NON_TRAINABLE],
                    rngs=dict.fromkeys(streams, jax.random.PRNGKey(0)),  # so, the same dropout
                )
            names = "logits", "per_example_argmax", "per_example_xent"
            outputs = {name: found[name] for name in names if self._by_token(found.get(name))}
            if not outputs:
                raise _UncheckableError(f"Its predictions have none of {', '.join(names)}.")
            return outputs

        compiled = jax.jit(forward)
        return lambda probe, batch: compiled(
            weights, {kind: probe.held & (kind == probe.kind) for kind in KINDS}, batch
        )


def _culprit(
    subject: _Subject, weights: pytypes.NestedNpTensor, do_eval: bool, probe: _Probe
) -> str:
    """Names the first and innermost layer whose outputs moved although its inputs did not."""
    seen: dict[int, list[Any]] = collections.defaultdict(list)  # a scanned layer comes many times

    def watch(number: int, stack: Sequence[_Call], *arrays: list[jax.Array]) -> None:
        seen[number].append((stack, *jax.tree.map(np.array, arrays)))

    program = subject.program(weights, do_eval, watch)
    for batch in (subject.batch(), subject.batch(probe)):
        jax.block_until_ready(program(probe, batch))
        jax.effects_barrier()
    suspects = []
    for number, runs in seen.items():
        half = len(runs) // 2
        for turn, ((stack, *one), (_, *two)) in enumerate(zip(runs, runs[half:], strict=False)):
            came, left = (
                any(_moved(a, b, probe.held) for a, b in zip(*pair, strict=True))
                for pair in zip(one, two, strict=True)
            )
            if left and not came and not any(probe.kind in call.meant for call in stack):
                suspects.append((turn, number, stack))
    if not suspects:
        return f"The model {type(subject.model).__name__}"
    *callers, layer = min(suspects)[-1]
    own = [call.title for call in callers if call.is_own and not layer.is_own]
    return f"The layer {layer.title}" + (f", within {own[-1]}," if own else "")


def _examine(subject: _Subject, spread: float) -> Verdict:
    weights, plain = subject.weights(spread), subject.batch()
    for do_eval in (False, True)[: 1 + subject.has_own_layers]:  # which may differ between the two
        program = subject.program(weights, do_eval)
        for probe in subject.probes():
            before = program(probe, plain)
            if probe.kind not in subject.kinds:
                continue
            if not all(np.isfinite(array).all() for array in before.values()):
                raise _NotFiniteError("With random weights, its outputs are not finite.")
            after = program(probe, subject.batch(probe))
            places = dict.fromkeys(before, probe.held) | {"per_example_xent": probe.scored}
            if any(_moved(before[name], after[name], places[name]) for name in before):
                return Verdict(
                    leak=f"{_culprit(subject, weights, do_eval, probe)} lets an output depend on "
                    f"{_WORDS[probe.kind]}{' in evaluation' * do_eval}, so the model can cheat and "
                    "its losses cannot be trusted. Mend that. If it is meant, give the layer the "
                    f'class attribute DEPENDS_ON = ("{probe.kind}",).'
                )
    return Verdict(
        [kind for kind in KINDS if kind in subject.kinds],
        [f"{name}: {', '.join(sorted(kinds))}" for name, kinds in subject.declared.items()],
    )


@contextlib.contextmanager
def on_one_device(axes: Sequence[str] | None) -> Iterator[None]:
    device = jax.local_devices()[0]
    mesh = axes and jax.sharding.Mesh(np.reshape([device], [1] * len(axes)), tuple(axes))
    with mesh or contextlib.nullcontext(), jax.default_matmul_precision("highest"):
        yield


def _unchecked(said: str, own: Sequence[type]) -> Verdict:
    """A user's layer in a model of tokens counts as leaking until it is checked or declared."""
    doubted = [cls.__name__ for cls in own if not set(KINDS) <= set(getattr(cls, "DEPENDS_ON", ()))]
    leak = (
        f"{said}\nSo nothing shows that {' or '.join(doubted)} cannot cheat. Make the model work "
        "in miniature, in float32 and on one device. To do without the check, give the layer the "
        f"class attribute DEPENDS_ON = {KINDS}."
    )
    return Verdict(leak=leak if doubted else None, unchecked=said)


def check(load: Callable[..., base_experiment.BaseExperiment]) -> Verdict:
    """`load(**attributes)` makes a miniature. A model that this cannot run is `unchecked`."""
    experiment = load()
    modules = [cls.__module__ for cls in type(experiment).__mro__]
    own = list[type]()
    try:
        provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
        ids = provider.get_input_specs().get("ids")
        if ids is None or len(ids.shape) != 2:
            raise _UncheckableError("Its batches have no `ids` of [rows, length].")
        own = own_layers.layers_in(experiment.task().model)
        if (getattr(experiment, "VOCAB_SIZE", None) or 0) > _VOCABULARY:
            experiment = load(VOCAB_SIZE=_VOCABULARY)
        subject = _Subject(experiment, ids.shape[1])
        with on_one_device(subject.model.mesh_axis_names):
            with contextlib.suppress(_NotFiniteError):  # as from a layer with an exponential
                return _examine(subject, _SPREAD)
            return _examine(subject, _SPREAD / 10)
    except InputError:
        raise
    except Exception as problem:  # a model of any other form may still train as it should
        is_ours = isinstance(problem, _UncheckableError)
        reason = str(problem) if is_ours else source.explain(problem, modules)
        return _unchecked(f"The model was not checked for leaks. {reason}", own)
