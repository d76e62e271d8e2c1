"""Deriving a runnable class from any experiment: our hooks, and overridden attributes."""

from collections.abc import Callable, Mapping

from praxis import pax_fiddle

from paxml_exps.catalog import inputs, mlperf
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.spec import STEPS
from paxml_exps.recipes.datasets import C4UnsupervisedDataset, SyntheticDataset
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.subclasses import derived, realize

_UPSTREAM = "paxml.tasks.lm.params"
_OUR_DATASETS = {
    f"{_UPSTREAM}.c4.C4UnsupervisedDataset": C4UnsupervisedDataset,
    f"{_UPSTREAM}.lm_cloud.SyntheticDataset": SyntheticDataset,
}
_DATA_HOOKS = ("datasets", "_dataset_common", "TRAIN_MIXTURE", "EVAL_MIXTURE")


def _replacement_dataset(cls: type) -> type[Experiment] | None:
    """Our dataset, if the class reads its data just as one of Pax's own experiments does."""
    for base in cls.__mro__:
        if ours := _OUR_DATASETS.get(f"{base.__module__}.{base.__name__}"):
            same = all(
                getattr(cls, hook, None) == getattr(base, hook, None) for hook in _DATA_HOOKS
            )
            return ours if same else None
    return None


def _mlperf_figures(cls: type) -> dict[str, property]:
    """MLPerf's rates for the declared mesh. Pax would take them from the attached devices."""

    def from_batch(rule: Callable[[int], float]) -> property:
        return property(lambda self: (batch := global_batch(self)) and rule(batch))

    if not (hasattr(cls, "LR_SCHEDULE") and hasattr(cls, "PERCORE_BATCH_SIZE")):
        return {}
    rules = {
        "LEARNING_RATE": mlperf.learning_rate,
        "LR_COS_WARMUP": mlperf.warmup_steps,
        "LR_COS_DECAY_END": mlperf.decay_end,
    }
    return {name: from_batch(rule) for name, rule in rules.items() if getattr(cls, name, 0) is None}


def protected(cls: type) -> type[Experiment]:
    """`cls` with our hooks, if it was built on Pax's classes."""
    if issubclass(cls, Experiment):
        return cls
    dataset = _replacement_dataset(cls)
    namespace: dict[str, object] = {"datasets": dataset.datasets} if dataset else {}
    if dataset is C4UnsupervisedDataset:
        holds_mlperf = (inputs.vocab_size(cls) or 0) >= inputs.PIECES[inputs.MLPERF]
        default = inputs.MLPERF if holds_mlperf else inputs.T5
        namespace.update(TRAIN_MIXTURE=None, EVAL_MIXTURE=None, DEFAULT_TOKENIZER=default)
    is_of_pax = any(base.__module__.startswith(_UPSTREAM) for base in cls.__mro__)
    if is_of_pax and not hasattr(cls, "SPIKE_RECOVERY"):  # whose losses stay Pax's own
        namespace["SPIKE_RECOVERY"] = False
    return derived(cls, (cls, dataset or Experiment), namespace | _mlperf_figures(cls))


def variant(cls: type, overrides: Mapping[str, object], **methods: object) -> type[Experiment]:
    """A protected subclass with the plain values in `overrides`, and any `methods`."""
    base = protected(cls)
    namespace = {name: realize(name, value) for name, value in overrides.items()}
    if STEPS in overrides:

        def task(self: Experiment) -> pax_fiddle.Config:
            task_p = base.task(self)  # which may set the steps itself
            task_p.train.num_train_steps = self.NUM_TRAIN_STEPS
            return task_p

        namespace["task"] = task
    return derived(base, (base,), {**namespace, **methods}, overrides)
