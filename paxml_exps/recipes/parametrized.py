"""Puts PARAMETRIZATION into a finished task: its multipliers, first weights and rates."""

import collections
import functools
import operator

from praxis import pax_fiddle

from paxml_exps.catalog.parametrization import STANDARD, Parametrization
from paxml_exps.errors import InputError
from paxml_exps.modeling.optimizers.layerwise import AdamW
from paxml_exps.modeling.optimizers.muon import Muon
from paxml_exps.modeling.parametrization import factors, scaled_layers
from paxml_exps.modeling.parametrization.factors import Factors
from paxml_exps.training.configs.built_attributes import model_attributes
from paxml_exps.training.configs.config_parts import is_a
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.subclasses import derived

_EMBEDDINGS = {False: "softmax.logits_ffn.linear.w", True: "embedding_lookup.emb_var"}
_RELIED_ON = ("MODEL_DIMS", "NUM_LAYERS", "NUM_HEADS", "SCALE_EMBEDDING", "SEPARATE_EMBEDDING")


def _standard_model(cls: type, sizes: dict[str, object]) -> pax_fiddle.Config:
    """The class's whole task is built, so that the user's own edits are in it."""
    task_p = (experiment := derived(cls, (cls,), STANDARD | sizes)()).task()
    built = model_attributes(task_p)
    for name in _RELIED_ON:
        if getattr(experiment, name, None) not in (None, built.get(name)):
            raise InputError(
                f"PARAMETRIZATION follows {name}, but task() builds a model with another value. "
                f"Set {name} itself, or use PARAMETRIZATION=None."
            )
    return task_p.model


@functools.lru_cache(maxsize=16)
def _factors(cls: type) -> dict[str, Factors]:
    """A model widens by more heads and by wider ones, and a weight may grow with only one."""
    a, found = Parametrization(experiment := cls()), collections.defaultdict[str, Factors](Factors)
    own = _standard_model(cls, {})
    ratios = {"heads": a.width_ratio / a.head_ratio, "head_width": a.head_ratio}
    ratios = {way: ratio for way, ratio in ratios.items() if ratio != 1}
    narrow = factors.traced(own, experiment.MAX_SEQ_LEN) if ratios else []
    for way, ratio in ratios.items():
        wide = factors.traced(_standard_model(cls, a.enlarged(**{way: 2})), experiment.MAX_SEQ_LEN)
        for name, each in factors.of_growth(narrow, wide, ratio).items():
            found[name] = Factors(*map(operator.mul, found[name], each))
    table = _EMBEDDINGS[bool(a.SEPARATE_EMBEDDING)]
    found[table] = Factors(*(each * a.embedding_factor for each in found[table]))
    return dict(found)


def _rounded(values: dict[str, float]) -> dict[str, float]:
    """Leaves out the factors that change nothing, and digits that could differ between hosts."""
    rounded = {name: float(f"{value:.12g}") for name, value in values.items()}
    return {name: value for name, value in rounded.items() if value != 1}


def parametrize(experiment: Experiment, task_p: pax_fiddle.Config) -> None:
    if not (a := Parametrization(experiment)).PARAMETRIZATION:
        return
    if not is_a(optimizer := task_p.train.learner.optimizer, AdamW):  # of which Muon is one
        raise InputError("PARAMETRIZATION needs the optimizer that OPTIMIZER=adamw or muon builds.")
    cls: type = type(experiment)
    found = _factors(cls)
    first = _rounded({name: each.init for name, each in found.items()})
    scaled_layers.scale(task_p.model.lm_tpl, a.multipliers, first)
    optimizer.adam_factors = _rounded({name: each.adam for name, each in found.items()})
    optimizer.epsilon_factor = a.epsilon_factor
    if is_a(optimizer, Muon):
        optimizer.muon_factors = _rounded({name: each.muon for name, each in found.items()})
