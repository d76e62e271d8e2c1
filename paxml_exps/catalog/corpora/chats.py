"""The stores of chats that an experiment trains on, and the template that its model brings."""

import contextlib
import os

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import ExpsError
from paxml_exps.formats.stored_chats import StoredChats, Template


def stores_of(spec: Spec) -> dict[str, StoredChats]:
    """Returns the corpora that are stores of chats or pairs, and within reach, by their paths."""
    paths = inputs.chosen_corpora(spec.values, spec.overrides).values() if spec.reads_data else ()
    return {p: store.chats for p in paths if (store := inputs.whole_store(p)) and store.chats}


def has_pairs(spec: Spec) -> bool:
    """Tells whether the experiment trains on a store of pairs, and so by DPO."""
    return any(store.are_pairs for store in stores_of(spec).values())


def out_of_reach(spec: Spec) -> list[str]:
    """Returns the corpora that may be stores of any kind, for all that this machine can see."""
    paths = inputs.chosen_corpora(spec.values, spec.overrides).values() if spec.reads_data else ()
    unread = (path for path in paths if path != inputs.DEMO and not inputs.whole_store(path))
    return [path for path in unread if "://" in path or not os.path.exists(path)]


def models_template(spec: Spec) -> tuple[Template, str] | None:
    """Returns the template of the first weights, or else of TOKENIZER, with its folder."""
    # A command that meets no chats does without these.
    from paxml_exps.formats import chat_template
    from paxml_exps.formats.checkpoint_files import find_checkpoint

    found = []
    with contextlib.suppress(ExpsError), storage.briefly():  # the run reports what it cannot read
        if weights := source_of_weights(spec.attributes):
            found.append(chat_template.Settings.of_job(find_checkpoint(weights)[1].parent.parent))
        tokenizer = inputs.chosen_inputs(spec.values, spec.overrides).tokenizer
        found.append(chat_template.Settings.beside(tokenizer))
        return next(((own, each.folder) for each in found if (own := each.template())), None)
    return None
