"""No attribute is accepted and then does nothing, or keeps a model from learning."""

import ast
import contextlib
import copy
import dataclasses
import functools
import importlib
import itertools
import statistics

import fiddle as fdl
import jax
import numpy as np
import pytest
import seqio
from attribute_changes import CONTROLS, FAMILIES, Case, covering, kinds
from helpers import ROOT, SPECS, train
from paxml import trainer_lib
from praxis import base_layer, pax_fiddle, schedules, trees
from praxis.base_hyperparams import instantiate

from paxml_exps.catalog import miniature
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Trait
from paxml_exps.recipes.variants import variant
from paxml_exps.training.configs.config_facts import real_mesh
from paxml_exps.training.tracking.trackers import Tracker

SEED = 0


def real(case, **methods):
    module, _, name = SPECS[case.name].path.rpartition(".")
    return variant(getattr(importlib.import_module(module), name), case.overrides, **methods)()


@functools.cache
def read_while_running():
    """The controls of a run, which are in no config: those that the run's own code asks for."""
    files = [*ROOT.glob("paxml_exps/training/**/*.py"), ROOT / "paxml_exps/api/training.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    read |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    return {name for name, row in ATTRIBUTES.items() if row.group in CONTROLS and name in read}


def fields(value):
    """What a config holds. Fiddle's own comparison takes ten times as long as building it."""
    if isinstance(value, fdl.Buildable):
        return fdl.get_callable(value), fields(value.__arguments__)
    if isinstance(value, dict):
        return {key: fields(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(fields, value))
    if isinstance(value, seqio.FeatureConverter) or dataclasses.is_dataclass(type(value)):
        return type(value), fields(vars(value))
    return value


def built(case, **methods):
    experiment = real(case, **methods)
    return fields([experiment.task(), *experiment.datasets()]), case.spec.epochs


def architecture_of(case):
    """Which is nearly all of the time that a config takes, and the attributes that it reads."""
    read = set()

    def noting(self, name):
        read.add(name)
        return object.__getattribute__(self, name)

    return real(case, __getattribute__=noting).architecture(), read


def silently_idle(case, turn=None):
    """With a `turn`, an attribute of the architecture gets only the kind whose turn it is."""
    before = built(case)
    exempt = {*read_while_running(), "MAX_EPOCHS", "ACCEPT_CHANGES"}  # only checks read those two
    exempt.add("NEW_CHAT_TEMPLATE")  # and this one
    task_p, costly = architecture_of(case)
    reused = {"architecture": lambda _: copy.deepcopy(task_p)}
    assert built(case, **reused) == before

    def has_effect(name, changes):
        methods = {} if name in costly else reused
        return any(name in each.idle or built(each, **methods) != before for each in changes)

    for name, present in case.spec.attributes.items():
        if present is None and name in case.changes:  # None may stand for the class's own value
            present = SPECS[case.name].attributes.get(name)
        if present is None and name == "LR_COS_DECAY_START":  # which then follows the warm-up
            present = (case.spec.attributes["LR_COS_WARMUP"] or 0) + 1
        accepted = {
            kind: changes
            for kind, values in ({} if name in exempt else kinds(name, present)).items()
            if (changes := [c for v in values if not (c := case.changed(name, v)).is_refused])
        }
        accepted.pop("None", None)  # which stands for a value, perhaps the present one
        chosen = list(accepted)
        if chosen and name in costly and turn is not None:
            chosen = [chosen[turn % len(chosen)]]
        yield from (f"{name}: {kind}" for kind in chosen if not has_effect(name, accepted[kind]))


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_an_attribute_changes_the_config_or_check_says_that_it_has_no_effect(family):
    assert list(silently_idle(Case.of(family), FAMILIES.index(family))) == []


@pytest.mark.slow
def test_the_same_for_every_kind_and_among_other_changes():
    cases = [*map(Case.of, FAMILIES), *itertools.islice(covering(SEED), 0, None, 4)]
    assert [(case, idle) for case in cases if (idle := list(silently_idle(case)))] == []


class Losses(Tracker, list):
    def step(self, step, loss, *_):
        self.append(loss)


def stepped(experiment):
    """Pax's own initialisation and step, without the trainer, which would take thrice as long."""
    task_p, input_p = experiment.task(), experiment.train_datasets()[0]
    task_p.model.fprop_dtype = dtype = jax.numpy.dtype(task_p.model.fprop_dtype)
    task, key, mesh = instantiate(task_p), jax.random.PRNGKey(0), contextlib.nullcontext()
    if declared := real_mesh(task_p.model):
        devices = np.reshape(jax.devices()[: declared.devices], list(declared.sizes.values()))
        mesh = jax.sharding.Mesh(devices, declared.axes)
    pipeline = instantiate(input_p.set(num_infeed_hosts=1))
    batches = [pipeline.get_next() for _ in range(miniature.STEPS)]
    with mesh, base_layer.JaxContext.new_context():
        shapes = trees.get_shape_dtype(batches[0])
        weights_p = task.model.abstract_init_with_metadata(shapes)

        def step(state, batch):
            state, output = trainer_lib.train_step_single_learner(
                task, state, key, batch, dtype, weights_p
            )
            return state, output.loss

        @jax.jit
        def run(batches):
            state, _ = trainer_lib.initialize_model_state(
                task, key, shapes, do_init_checkpoint_rules=False, var_weight_hparams=weights_p
            )
            return jax.lax.scan(step, state, batches)[1]

        return run(jax.tree.map(lambda *rows: np.stack(rows), *batches)).tolist()


def losses_of(case, store, folder):
    losses = Losses()
    if case.spec.has(Trait.C4):  # a store starts sooner than the demo's raw files
        case = case.changed("DATA", store)

    def task(self):
        task_p = super(type(self), self).task()
        if not case.spec.has(Trait.CHOSEN_SCHEDULE):  # whose warm-up is fixed, and long
            constant = pax_fiddle.Config(schedules.Constant, value=1.0)
            task_p.train.learner.optimizer.lr_schedule = constant
        return task_p

    if not case.spec.has(Trait.MLP):
        return stepped(real(case, task=task))
    train(real(case, task=task, trackers=lambda *_: [losses]), folder)
    return losses


def failures(cases, store, folder):
    for number, case in enumerate(cases):
        try:
            losses = losses_of(case, store, folder / str(number))
            assert len(losses) == miniature.STEPS
            # A smaller scale shortens Kron's first steps, and a miniature takes no others.
            fall = 0.01 * min(1, case.changes.get("KRON_INITIAL_SCALE", 1))
            assert statistics.mean(losses[-3:]) < (1 - fall) * losses[0], losses
        except Exception as problem:
            yield f"{case.name} with {case.changes}: {problem!r}"


@pytest.mark.families
def test_a_miniature_learns_with_many_attributes_changed(corpus, tmp_path):
    cases = itertools.islice(covering(SEED), 1, 3)  # the first takes minutes, in emulated FP8
    assert list(failures(cases, str(corpus.store), tmp_path)) == []


@pytest.mark.slow
def test_a_miniature_learns_with_each_kind_of_value_of_each_attribute(corpus, tmp_path):
    assert list(failures(covering(SEED), str(corpus.store), tmp_path)) == []
