"""Findings about the files and buckets that an experiment names."""

import os
from collections.abc import Iterator

from paxml_exps import notes, storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import ATTRIBUTES, SOURCES_OF_WEIGHTS, Fact, names_with
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks.data import from_environment
from paxml_exps.catalog.checks.run import steps_left
from paxml_exps.catalog.inputs import DEMO, problem_in_bucket
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup.entries import Entry

_ELSEWHERE = "The run's machines must have it."
_FILES = [name for name in names_with(Fact.PATH) if name not in inputs.VARIABLES]


def finding_for(name: str, problem: ExpsError) -> Finding:
    """A bucket that does not answer shows no mistake."""
    if isinstance(problem, InputError):
        return error(name, str(problem))
    return warning(name, f"{name} was not checked. {problem}")


def url_findings(name: str, path: str | None, *, writes: bool = False) -> Iterator[Finding]:
    """Reports a URL that cannot be used."""
    if path and "://" in path:
        try:
            storage.at(path).require_usable(writes=writes)
        except ExpsError as problem:
            yield finding_for(name, problem)


def require_inputs(spec: Spec) -> None:
    """Refuses data or a tokenizer that a bucket will not give, before Pax's slow import."""
    if not spec.reads_data:
        return
    chosen = inputs.chosen_inputs(spec.values, spec.overrides)
    corpora = inputs.chosen_corpora(spec.values, spec.overrides).values()
    if problem := next(filter(None, map(problem_in_bucket, corpora)), None):
        raise problem
    for path in (*corpora, chosen.tokenizer):
        if path and "://" in path and not inputs.is_on_the_hub(path):
            storage.at(path).require_usable()


def data_findings(entry: Entry, *, opens_tokenizer: bool = True) -> Iterator[Finding]:
    """Checks the data given to this command. A path in a class may well be the pod's."""
    if opens_tokenizer:
        yield from url_findings("TOKENIZER", entry.overrides.get("TOKENIZER"))
    for data in inputs.corpora_in(entry.overrides.get("DATA")).values():
        yield from _corpus_findings(entry, data)


def _require_store(folder: str, validates: bool) -> None:
    """A store needs none of the readers of raw files, which are slow to import."""
    from paxml_exps.data.store.reading import TokenStore, no_validation

    store = TokenStore(folder)
    store.check()
    if validates and not store.manifest.validation.tokens:
        raise no_validation(folder)


def _require_raw_data(spec: Spec, data: str, validates: bool) -> None:
    from paxml_exps.data.chats import raw_files
    from paxml_exps.data.readers import discovery, token_files

    if os.path.isfile(path := os.path.expanduser(data)):  # which need not be named for a split
        raw_files.require_text(data, [path])
    corpus = discovery.find_corpus(path)
    raw_files.require_text(data, corpus.files)
    if spec.reads_data and not inputs.names_tokenizer(spec.values, spec.overrides):
        default = inputs.chosen_inputs(spec.values, spec.overrides).tokenizer
        token_files.require_made_with(corpus.files, default)
    if validates and not corpus.tokenized_validation:
        discovery.require_validation(corpus)


def _corpus_findings(entry: Entry, data: str) -> Iterator[Finding]:
    if inputs.is_on_the_hub(data):
        notes.note(f"DATA ({data}) is not looked at until the run fetches it.")
    if data == DEMO or inputs.is_on_the_hub(data):
        return
    if unknown := problem_in_bucket(data):
        yield finding_for("DATA", unknown)
        return
    spec = entry.spec
    validates = bool(spec.attributes.get("EVAL_INTERVAL_STEPS")) and not spec.is_mixture
    try:
        if store := inputs.store_of(data):
            _require_store(str(store), validates)
        else:
            _require_raw_data(spec, data, validates)
    except ExpsError as problem:
        yield finding_for("DATA", problem)


def data_in_effect(entry: Entry) -> Iterator[Finding]:
    """Also checks the environment's or the class's data, which may be only on other machines."""
    spec = entry.spec
    data = from_environment(spec).get("DATA", spec.attributes.get("DATA"))
    is_known = spec.reads_data and ATTRIBUTES["DATA"].type.accepts(data)
    yield from data_findings(entry)
    for path in (
        inputs.corpora_in(data).values() if is_known and "DATA" not in entry.overrides else ()
    ):
        if isinstance(problem := problem_in_bucket(path), storage.ForbiddenError):
            yield warning("DATA", f"DATA was not checked. {problem} {_ELSEWHERE}")
        elif path == DEMO or "://" in path or os.path.exists(path):
            yield from _corpus_findings(entry, path)
        else:
            yield warning("DATA", f"DATA: {path} does not exist. {_ELSEWHERE}")


def _problems_at(name: str, path: str, examined: CheckedExperiment) -> Iterator[Finding]:
    """Raises InputError if `path` does not hold what the attribute needs."""
    if name not in SOURCES_OF_WEIGHTS:
        if not os.path.exists(os.path.expanduser(path)):
            raise InputError(f"{path} does not exist.")
        return
    from paxml_exps.formats.checkpoint_files import find_checkpoint

    spec, (step, _) = examined.spec, find_checkpoint(path)
    sets_step = spec.attributes.get("INITIAL_STEP") is not None or spec.has(Trait.MLPERF)
    if name == "BRANCH_FROM" or (name == "INITIAL_CHECKPOINT" and not sets_step):
        yield from steps_left(name, step, examined.require_figures().steps)


def path_findings(examined: CheckedExperiment) -> Iterator[Finding]:
    """These do not stop a run, which needs no initial checkpoint once it has one of its own."""
    spec = examined.spec
    paths = {name: vars(spec.values).get(name) for name in _FILES}
    for name, path in paths.items():
        if path and "://" in path:
            notes.note(f"{name} ({path}) is not looked at until the run starts.")
        elif path:
            try:
                yield from _problems_at(name, path, examined)
            except InputError as problem:
                if name in spec.overrides:
                    yield error(name, f"{name}: {problem}")
                else:
                    yield warning(name, f"{name}: {problem} {_ELSEWHERE}")
