"""Rules about stores of chats. They read the stores' manifests, and no tokens."""

from collections.abc import Iterator

from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.spec import Spec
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
    if store.are_pairs:
        yield error("DATA", f"{path} holds pairs, which only DPO can train on. Pass chats.")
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


def stores(spec: Spec) -> Iterator[Finding]:
    if not (found := chats.stores_of(spec)):
        return
    for path, store in found.items():
        yield from _of_store(spec, path, store)
    yield from _templates(spec, found)
    if not spec.attributes.get("PACKED_INPUT", True):
        yield error(
            "PACKED_INPUT",
            "With PACKED_INPUT=False, the chats that share a row would see each other. Use "
            "PACKED_INPUT=True.",
        )
