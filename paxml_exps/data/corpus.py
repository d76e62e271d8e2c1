"""Where the splits of a corpus are."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class JsonSplit:
    files: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        return f"{self.files[0]}{more}"


@dataclasses.dataclass(frozen=True)
class TfdsSplit:
    folder: str  # the one that holds dataset_info.json
    name: str
    feature: str = "text"

    def __str__(self) -> str:
        return f"{self.folder} (TFDS split {self.name})"


Split = JsonSplit | TfdsSplit


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: Split
    validation: Split | None
    tokenized_validation: TfdsSplit | None = None
