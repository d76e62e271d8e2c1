"""The conditions on a run's tokenizer."""

import contextlib

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest


def require_usable(spec: Spec) -> None:
    """Refuses a user's tokenizer file that does not fit. `check` knows the others by name."""
    if not spec.reads_data:
        return
    chosen = inputs.chosen_inputs(spec.values, spec.overrides)
    known = (*inputs.PIECES, inputs.tokenizer_in_store(chosen.data))
    if not chosen.data or chosen.tokenizer in known:
        return
    from paxml_exps.data import tokenizers  # whose libraries most launches do not need
    from paxml_exps.data.store import encoders, reading

    if inputs.whole_store(chosen.data):
        tokenizers.check_against_store(reading.TokenStore(chosen.data), chosen)
        return
    pieces = encoders.load_encoder(file := tokenizers.locate(chosen)).pieces
    if chosen.vocab_size and pieces > chosen.vocab_size:
        raise InputError(inputs.too_small(chosen.vocab_size, pieces, file))


def digest_of(spec: Spec) -> str | None:
    """Returns the digest as run.json has it, or None if that takes a download or an absent file."""
    chosen = inputs.chosen_inputs(spec.values, spec.overrides)
    if inputs.problem_in_bucket(chosen.data):
        return None
    if stored := inputs.stored_tokenizer(chosen.data):
        return stored.sha256
    from paxml_exps.data import tokenizers

    is_here = chosen.data and (chosen.data == inputs.DEMO or storage.at(chosen.data).exists())
    with contextlib.suppress(InputError):
        if is_here and chosen.tokenizer != inputs.T5:
            return manifest.sha256_of(tokenizers.locate(chosen))
    return None
