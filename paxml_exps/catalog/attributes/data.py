"""The attributes of the data."""

from paxml_exps.catalog.attributes.value_types import (
    POSITIVE,
    SIZE,
    TEXT,
    WHOLE,
    Type,
    one_of,
)

_BATCH = POSITIVE.up_to(2**20)

GROUPS: dict[str, dict[str, tuple[Type, str]]] = {
    "Data": {
        "PERCORE_BATCH_SIZE": (_BATCH, "Sequences a device and step; may be a fraction."),
        "PERCORE_EVAL_BATCH_SIZE": (_BATCH.or_none(), "The same in validation. None: equal."),
        "MAX_SEQ_LEN": (SIZE, "Tokens a sequence."),
        "DATA": (TEXT.or_none(), "A token store; a corpus, local or gs://; or demo."),
        "TOKENIZER": (TEXT.or_none(), "A SentencePiece model file, or t5. A store has its own."),
        "DEFAULT_TOKENIZER": (one_of("t5", "mlperf"), "What raw data gets if TOKENIZER is None."),
        "TRAIN_MIXTURE": (TEXT.or_none(), "A SeqIO task of your own to train on, not DATA."),
        "TRAIN_SPLIT": (TEXT, "The split of TRAIN_MIXTURE."),
        "EVAL_MIXTURE": (TEXT.or_none(), "A SeqIO task of your own to validate on."),
        "EVAL_SPLIT": (TEXT, "The split of EVAL_MIXTURE."),
        "TRAINING_SEED": (WHOLE.or_none(), "Seed of the data's order."),
        "TRAINING_NUM_BATCHES_TO_SKIP": (WHOLE.or_none(), "Batches dropped from the start."),
    },
}
