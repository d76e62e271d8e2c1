"""The attributes of the data."""

import re

from paxml_exps.catalog.attributes.tokenizers import MLPERF, PUBLISHED, T5
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import (
    BOOL,
    NON_NEGATIVE,
    POSITIVE,
    SIZE,
    TEXT,
    WHOLE,
    Type,
    one_of,
)

_BATCH = POSITIVE.up_to(2**20)
_MOST_CORPORA = 256


def _are_corpora(value: object) -> bool:
    if not isinstance(value, list | dict):
        return TEXT.accepts(value)
    texts = [*value, *value.values()] if isinstance(value, dict) else value
    return 0 < len(value) <= _MOST_CORPORA and all(map(TEXT.accepts, texts))


def _are_weights(value: object) -> bool:
    if isinstance(value, dict):
        has_steps = "0" in value and all(re.fullmatch(r"0|[1-9]\d{0,17}", key) for key in value)
        return has_steps and all(isinstance(v, list) and _are_weights(v) for v in value.values())
    return isinstance(value, list) and all(map(NON_NEGATIVE.accepts, value)) and any(value)


_CORPORA = Type(
    f"a path, or up to {_MOST_CORPORA} in a list or by name", _are_corpora, is_text=True
)
_WEIGHTS = Type(
    "numbers from 0 up, not all 0, such as [3, 1], or such lists by step from 0, as in "
    "{0: [3, 1], 900: [1, 1]}",
    _are_weights,
)


class Data:
    """Data"""

    PERCORE_BATCH_SIZE: float = row(_BATCH, "Sequences a device and step; may be a fraction.")
    PERCORE_EVAL_BATCH_SIZE: float | None = row(
        _BATCH.or_none(),
        "The same in validation. None: equal.",
        Fact.FREE,
        needs="EVAL_INTERVAL_STEPS HELLASWAG_INTERVAL_STEPS SAMPLE_INTERVAL_STEPS",
    )
    MAX_SEQ_LEN: int = row(SIZE, "Tokens a sequence.")
    DATA: str | list[str] | dict[str, str] | None = row(
        _CORPORA.or_none(),
        "A token store; a corpus, local or gs://; or demo. Several are a mixture.",
        Fact.PATH,
    )
    DATA_WEIGHTS: list[float] | dict[str, list[float]] | None = row(
        _WEIGHTS.or_none(),
        "Each corpus's share of a mixture's rows. None: by their sizes.",
        family=Trait.C4,
    )
    TARGET_CORPUS: str | None = row(
        TEXT.or_none(),
        "The corpus of a mixture that the target reads. None: the first.",
        Fact.FREE,
        family=Trait.C4,
    )
    MAX_EPOCHS: float | None = row(
        POSITIVE.or_none(),
        "How often a launcher lets a run read a corpus. None: any number of times.",
        Fact.FREE,
        family=Trait.C4,
        default=4,  # Muennighoff et al. (2023) found later epochs worth ever less
    )
    RESET_AT_DOCUMENTS: bool = row(
        BOOL,
        "Start attention and positions anew at each document.",
        family=Trait.C4,
        default=False,
        formerly=False,
    )
    NEW_CHAT_TEMPLATE: bool = row(
        BOOL,
        "Let a store of chats teach the model another chat template than its own.",
        Fact.FREE,
        family=Trait.C4,
        default=False,
    )
    DPO_BETA: float = row(
        POSITIVE,
        "On a store of pairs, how firmly DPO holds the model to its first weights.",
        Fact.SAME_SCORES,
        family=Trait.C4,
        default=0.1,
    )
    TOKENIZER: str | None = row(
        TEXT.or_none(),
        "A tokenizer's file, or a name that DEFAULT_TOKENIZER takes. A store has its own.",
        Fact.PATH,
    )
    DEFAULT_TOKENIZER: str | None = row(
        one_of(T5, MLPERF, *PUBLISHED).or_none(),
        "What raw data gets if TOKENIZER is None. None: it must be given one.",
        formerly=T5,
    )
    MLPERF_REFERENCE: bool = row(
        BOOL,
        "Follow MLPerf's reference code: no BOS or EOS in raw data, its first weights, and decay "
        "of the embeddings.",
        family=Trait.MLPERF_LLAMA,
        default=True,
        formerly=False,
    )
    TRAIN_MIXTURE: str | None = row(
        TEXT.or_none(), "A SeqIO task of your own to train on, not DATA."
    )
    TRAIN_SPLIT: str = row(TEXT, "The split of TRAIN_MIXTURE.", needs="TRAIN_MIXTURE")
    EVAL_MIXTURE: str | None = row(TEXT.or_none(), "A SeqIO task of your own to validate on.")
    EVAL_SPLIT: str = row(TEXT, "The split of EVAL_MIXTURE.", needs="EVAL_MIXTURE")
    TRAINING_SEED: int | None = row(WHOLE.or_none(), "Seed of the data's order.")
    TRAINING_NUM_BATCHES_TO_SKIP: int | None = row(
        WHOLE.or_none(), "Batches dropped from the start."
    )
