"""Importing users' modules, and noting what they were made from."""

import dataclasses
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import TypeVar

from paxml import base_experiment, experiment_registry

from paxml_exps import params, secrecy
from paxml_exps.catalog import source
from paxml_exps.catalog.describe import describe
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.lookup import purity
from paxml_exps.lookup.memo import Sources
from paxml_exps.recipes.variants import protected
from paxml_exps.training.experiment import Experiment

_opened: set[str] = set()
_imported: set[str] = set()
_first_digests: dict[str, str | None] = {}


_Instance = TypeVar("_Instance")


def _note_file(event: str, arguments: tuple[object, ...]) -> None:
    """Records the data files that the user's own code opens, such as a YAML of settings."""
    if event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    if arguments[1] != "r":
        return
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        name = frame.f_globals.get("__name__", "")
        if name.startswith(("importlib", "_frozen_importlib")) or source.is_library(name):
            return
        if name.partition(".")[0] in _imported or not source.is_installed(frame.f_code.co_filename):
            depends_on(os.fsdecode(arguments[0]))
            return


def explain(problem: BaseException) -> str:
    return source.explain(problem, _imported)


def import_module(name: str) -> None:
    """Imports a module of experiments, which may lie in the current folder."""
    params.register_all()
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if not source.is_library(name):
        if not _imported:
            sys.addaudithook(_note_file)
        _imported.add(name.partition(".")[0])
    # Python would trust cached bytecode after an edit of equal length in the same second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        importlib.import_module(name)
    except Exception as problem:
        raise InputError(f"Importing {name} failed. {explain(problem)}") from problem
    finally:
        sys.dont_write_bytecode = before
    for path in list(_opened):
        secrecy.learn_from(Path(path))
    sources()  # notes the files as they are now


def depends_on(path: str) -> None:
    """Notes a file that the user's code reads, or that ours reads for it."""
    _opened.add(os.path.abspath(path))


def sources() -> Sources:
    """Returns all of the user's own that was imported or read so far, as it was then."""
    modules = [
        module
        for module in list(sys.modules.values())
        if type(module) is type(sys)
        and vars(module).get("__file__")
        and source.is_own(module, _imported)
    ]
    found = [purity.dependencies(module, _imported) for module in modules]
    now = Sources.of(
        {str(module.__file__) for module in modules} | _opened,
        {name for each in found for name in each.variables},
    )
    # A file that was edited since is not what this process has in memory.
    files = {path: _first_digests.setdefault(path, digest) for path, digest in now.files.items()}
    unproven = next((each.unproven for each in found if each.unproven), now.unproven)
    return dataclasses.replace(now, files=files, unproven=unproven)


def experiment_class(path: str) -> type:
    return experiment_registry.get_all()[path]


def instantiate(cls: type[_Instance]) -> _Instance:
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise InputError(
            f"{cls.__name__} has no {' or '.join(missing)}(). Its bases need a model, such as "
            "c4.TransformerLmSpmdAdam, and a dataset, such as lm_cloud.SyntheticDataset."
        )
    return cls()


def spec_of(cls: type, runnable: type | None = None) -> Spec:
    """Describes `runnable`, a variant of `cls`. The default is what `run` makes of `cls`."""
    if not issubclass(cls, base_experiment.BaseExperiment):
        raise InputError(f"{cls.__name__} is no experiment. Build it on one of paxml_exps.params.")
    try:
        spec = describe(instantiate(runnable or protected(cls)))
    except InputError:
        raise
    except Exception as problem:
        raise InputError(f"Reading {cls.__name__} failed. {explain(problem)}") from problem
    if issubclass(cls, Experiment):
        return spec
    return dataclasses.replace(spec, traits=spec.traits - {Trait.PROTECTED})


def specs_registered_by(name: str) -> list[Spec]:
    """Describes the experiments of a module, and of the user's modules that it imports."""
    import_module(name)
    reached = {module.__name__ for module in source.reachable_from({name})}
    return [
        spec_of(cls)
        for cls in experiment_registry.get_all().values()
        if cls.__module__ in reached and cls.__module__ not in params.MODULES
    ]
