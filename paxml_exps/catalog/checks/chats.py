"""Rules about stores of chats. They read the stores' manifests, and no tokens."""

from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.mesh import accumulation_steps
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.formats.manifest import TRAIN, VALIDATION
from paxml_exps.formats.stored_chats import StoredChats


def _why_never_learned(spec: Spec, store: StoredChats) -> str | None:
    """Says why the run could not teach the model to end its answers, if that is so."""
    end, vocabulary = store.end_tokens[0], spec.attributes.get("VOCAB_SIZE")
    if not end.trained:
        return (
            f"no answer ends with {end.text}, which the template puts only after a conversation's "
            "last message. End each conversation with an answer, and prepare the store again"
        )
    for token in store.end_tokens:
        if vocabulary and token.id >= vocabulary:
            return (
                f"its end token {token.text} has the id {token.id:,}, and VOCAB_SIZE is "
                f"{vocabulary:,}. Prepare it with this model's own tokenizer and template"
            )
    return None


def _of_store(spec: Spec, path: str, store: StoredChats) -> Iterator[Finding]:
    if not store.train.trained_tokens:
        yield error(
            "DATA",
            f"No token of {path} is trained, so the loss would be 0. Prepare it again from rows "
            "that have an assistant's answers.",
        )
    elif why := _why_never_learned(spec, store):
        yield error("DATA", f"The model could never learn to stop from {path}: {why}.")
    validates = spec.attributes.get("EVAL_INTERVAL_STEPS") and not spec.values.EVAL_MIXTURE
    splits = [TRAIN, VALIDATION] if validates else [TRAIN]
    if said := store.too_long(spec.values.MAX_SEQ_LEN, splits, path):
        yield error("MAX_SEQ_LEN", said)


def _templates(spec: Spec, stores: dict[str, StoredChats]) -> Iterator[Finding]:
    (first, model), *others = stores.items()
    for path, store in others:
        if not store.template.renders_as(model.template):
            said = f"{first} and {path} were made with different chat templates."
            yield error("DATA", f"{said} Prepare both with the same one.")
    if spec.values.NEW_CHAT_TEMPLATE or not (own := chats.models_template(spec)):
        return
    template, folder = own
    if not template.renders_as(model.template):
        yield error(
            "DATA",
            f"{first} was made with another chat template than the model's own, in {folder}. "
            f"Prepare it with --tokenizer {folder} and no --chat-template. To teach the model the "
            "other template, set NEW_CHAT_TEMPLATE=True.",
        )


def _pairs(spec: Spec, paths: list[str]) -> Iterator[Finding]:
    get, known = spec.attributes.get, [*paths, *chats.out_of_reach(spec)]
    corpora = inputs.chosen_corpora(spec.values, spec.overrides).values()
    if other := next((path for path in corpora if path not in known), None):
        yield error(
            "DATA",
            f"{paths[0]} holds pairs, which train by DPO, and {other} does not. A run has one "
            "loss, so train on them one after the other.",
        )
    if not spec.has(Trait.TRANSFORMER):
        yield error("DATA", f"{paths[0]} holds pairs, and DPO needs a transformer. Pass chats.")
    if get("TARGET_LOG_PPLX") is not None and not get("EVAL_MIXTURE"):
        yield error(
            "TARGET_LOG_PPLX",
            "Validation on pairs gives no log-perplexity, so the run could never reach "
            "TARGET_LOG_PPLX. Set that to None.",
        )
    if get("Z_LOSS") and accumulation_steps(spec.values) > 1:
        yield error(
            "Z_LOSS",
            "Z_LOSS is a mean over tokens, but DPO weighs the passes of a step by their pairs. Use "
            "Z_LOSS=0, or GRADIENT_ACCUMULATION_STEPS=1.",
        )


def stores(spec: Spec) -> Iterator[Finding]:
    if not (found := chats.stores_of(spec)):
        return
    for path, store in found.items():
        yield from _of_store(spec, path, store)
    yield from _templates(spec, found)
    if paths := [path for path, store in found.items() if store.are_pairs]:
        yield from _pairs(spec, paths)
    if not spec.attributes.get("PACKED_INPUT", True):
        yield error(
            "PACKED_INPUT",
            "With PACKED_INPUT=False, the chats that share a row would see each other. Use "
            "PACKED_INPUT=True.",
        )
