"""Which data and tokenizer an experiment asks for."""

import dataclasses
import os
from typing import Any

DEMO = "demo"
T5 = "t5"
MLPERF = "mlperf"
PIECES = {T5: 32_000, MLPERF: 50_257, DEMO: 1024}
VARIABLES = {"DATA": "PAXML_EXPS_DATA", "TOKENIZER": "PAXML_EXPS_TOKENIZER"}


@dataclasses.dataclass(frozen=True)
class Inputs:
    data: str | None  # a path, or DEMO
    tokenizer: str  # a path, or a key of PIECES
    vocab_size: int | None


def vocab_size(experiment: Any) -> int | None:
    """An MLP's embedding is square."""
    return getattr(experiment, "VOCAB_SIZE", None) or getattr(experiment, "INPUT_DIM", None)


def chosen_inputs(experiment: Any, overridden: Any = ()) -> Inputs:
    """The command line wins over the environment, and that over the class."""

    def choose(name: str) -> str | None:
        value = None if name in overridden else os.environ.get(VARIABLES[name])
        value = value or getattr(experiment, name)
        return value and os.path.expanduser(value)

    data = choose("DATA")
    default = DEMO if data == DEMO else experiment.DEFAULT_TOKENIZER
    return Inputs(data, choose("TOKENIZER") or default, vocab_size(experiment))


def too_small(vocabulary: int, pieces: int, tokenizer: str) -> str:
    """What to say of a VOCAB_SIZE below the tokenizer's size."""
    return (
        f"VOCAB_SIZE is {vocabulary:,}, but the tokenizer ({tokenizer}) has {pieces:,} pieces. "
        "The others would cost no loss, and it would read too low. "
        f"Use VOCAB_SIZE={-(-pieces // 128) * 128}, or a smaller --tokenizer."
    )


def count_pieces(tokenizer: str) -> int | None:
    """None for a file that is elsewhere or unreadable, which `run` deals with."""
    if tokenizer in PIECES or not os.path.isfile(tokenizer):
        return PIECES.get(tokenizer)
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(model_file=tokenizer).get_piece_size()
    except (OSError, RuntimeError):
        return None
