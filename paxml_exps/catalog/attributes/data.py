"""The attributes of the data."""

from paxml_exps.catalog.attributes.rows import Fact, row
from paxml_exps.catalog.attributes.value_types import (
    POSITIVE,
    SIZE,
    TEXT,
    WHOLE,
    one_of,
)

_BATCH = POSITIVE.up_to(2**20)


class Data:
    """Data"""

    PERCORE_BATCH_SIZE: float = row(_BATCH, "Sequences a device and step; may be a fraction.")
    PERCORE_EVAL_BATCH_SIZE: float | None = row(
        _BATCH.or_none(),
        "The same in validation. None: equal.",
        needs="EVAL_INTERVAL_STEPS HELLASWAG_INTERVAL_STEPS",
    )
    MAX_SEQ_LEN: int = row(SIZE, "Tokens a sequence.")
    DATA: str | None = row(
        TEXT.or_none(), "A token store; a corpus, local or gs://; or demo.", Fact.PATH
    )
    TOKENIZER: str | None = row(
        TEXT.or_none(), "A SentencePiece model file, or t5. A store has its own.", Fact.PATH
    )
    DEFAULT_TOKENIZER: str = row(one_of("t5", "mlperf"), "What raw data gets if TOKENIZER is None.")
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
