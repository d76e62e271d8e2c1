"""Rules about a mixture of corpora, and about the boundaries of documents."""

from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora.drawing import phases_of
from paxml_exps.catalog.spec import STEPS, Spec
from paxml_exps.catalog.terms.finding import Finding, either, error, warning
from paxml_exps.formats.manifest import Manifest


def _corpora(spec: Spec) -> dict[str, str]:
    return inputs.chosen_corpora(spec.values, spec.overrides) if spec.is_mixture else {}


def _separators(store: Manifest) -> str:
    added = ["BOS"] * store.bos_before_documents + ["EOS"] * store.eos_after_documents
    return " and ".join(added) or "no separator"


def structure(spec: Spec) -> Iterator[Finding]:
    if len(corpora := _corpora(spec)) < 2:
        return
    a = spec.values
    for step, weights in phases_of(a.DATA_WEIGHTS) if a.DATA_WEIGHTS else ():
        if len(weights) != len(corpora):
            yield error(
                "DATA_WEIGHTS",
                f"DATA_WEIGHTS has {len(weights)} weight(s) from step {step}, but DATA has "
                f"{len(corpora)} corpora: {', '.join(corpora)}. Give one for each, in that order.",
            )
    if a.TARGET_CORPUS not in (None, *corpora):
        yield error(
            "TARGET_CORPUS", f"No corpus is called {a.TARGET_CORPUS}. Use {either(corpora)}."
        )
    if spec.epochs:
        yield error(
            "NUM_TRAIN_EPOCHS",
            f"Each corpus of a mixture has epochs of its own. Use {STEPS}, not NUM_TRAIN_EPOCHS.",
        )
    if inputs.DEMO in corpora.values():
        yield error("DATA", "The demo corpus has a tokenizer of its own, and cannot be mixed.")


def stores(spec: Spec) -> Iterator[Finding]:
    """Of those that are within reach."""
    corpora = _corpora(spec)
    found = {name: store for name, path in corpora.items() if (store := inputs.whole_store(path))}
    if len(corpora) < 2 or not found:
        return
    (first, model), *others = found.items()
    for name, store in others:
        if said := inputs.mixed_tokenizers(first, model, name, store):
            yield error("DATA", said)
        elif store.train.digest == model.train.digest:
            yield warning("DATA", f"{first} and {name} hold the same text, in the same order.")
        elif store.chats or model.chats:
            continue  # a template writes what goes around a chat
        elif (theirs := _separators(store)) != _separators(model):
            yield warning(
                "DATA",
                f"The documents of {first} have {_separators(model)}, but those of {name} have "
                f"{theirs}. Prepare both with the same --bos and --eos.",
            )
    if not spec.attributes.get("EVAL_INTERVAL_STEPS"):
        return
    target = spec.values.TARGET_CORPUS or next(iter(corpora))
    for name in (name for name, store in found.items() if not store.validation.tokens):
        said = f"{name} has no validation data"
        if name == target:
            fix = "Prepare it with --validation-share 0.01, or name another as TARGET_CORPUS."
            yield error("TARGET_CORPUS", f"{said}, and the run is judged on it. {fix}")
        else:
            yield warning("DATA", f"{said}, so it is trained on and never scored.")


def late_weights(spec: Spec) -> Iterator[Finding]:
    if spec.is_mixture and (weights := spec.values.DATA_WEIGHTS):
        last, steps = phases_of(weights)[-1][0], spec.attributes.get(STEPS)
        if last and steps is not None and last >= steps:
            yield warning(
                "DATA_WEIGHTS",
                f"The weights from step {last:,} are never used: the run ends at {steps:,.0f}.",
            )


def boundaries(spec: Spec) -> Iterator[Finding]:
    get = vars(spec.values).get
    if not (spec.reads_data and get("RESET_AT_DOCUMENTS")):
        return
    if not get("PACKED_INPUT", True):
        yield error(
            "RESET_AT_DOCUMENTS",
            "With PACKED_INPUT=False the model ignores the boundaries that RESET_AT_DOCUMENTS "
            "marks. Use PACKED_INPUT=True, or RESET_AT_DOCUMENTS=False.",
        )
    if get("EVAL_MIXTURE"):
        yield warning("RESET_AT_DOCUMENTS", "RESET_AT_DOCUMENTS does not reach EVAL_MIXTURE.")
