"""Preparing chats in tests, and reading back what a store trains."""

import itertools

from chat_cases import write_rows

import paxml_exps as px
from paxml_exps.data.store import encoders
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.formats.stored_chats import ID_BITS, TRAINED

_numbers = itertools.count()


def prepared(model, rows, validation=(), **options):
    """A new store beside the model's folder, of rows or of a file that holds them."""
    out = model.with_name(f"store-{next(_numbers)}")
    file = write_rows(out.with_suffix(".jsonl"), rows) if isinstance(rows, list) else rows
    if validation:
        options["validation"] = write_rows(out.with_suffix(".held.jsonl"), validation)
    px.prepare_data(file, out=out, tokenizer=model, **options)
    return out


def examples(store, split="train"):
    """The tokens of each example, with their flags."""
    tokens = TokenStore(store).split(split)
    return [tokens.document(number) for number in range(tokens.documents)]


def passages(store):
    """For each example, its texts in turn: untrained, trained, untrained and so on."""
    encoder = encoders.load_encoder(str(TokenStore(store).tokenizer_file))
    return [
        [
            encoder.decode(token & ID_BITS for token in run)
            for _, run in itertools.groupby(tokens, lambda token: token & TRAINED)
        ]
        for tokens in examples(store)
    ]


def trained(store):
    return [texts[1::2] for texts in passages(store)]
