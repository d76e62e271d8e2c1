"""Where the splits of a corpus are."""

import dataclasses
import os
import re
import shlex

C4_VALIDATION = "C4Validation"
_C4_FILE = re.compile(r"/c4-(train|validation)[^/]*$|/c4/[^/]+/\d[\d.]*(/[^/]+)?$")


def is_of_c4(path: str) -> bool:
    """Says whether a file has the name of a shard of C4, or lies where TFDS puts C4."""
    return bool(_C4_FILE.search(path))


def name_of(location: str) -> str:
    """Returns the last part of a path, even for a path such as `.`."""
    return os.path.basename(os.path.abspath(location)) or location


def prepare_command(data: str, tokenizer: str, *, has_validation: bool = False) -> str:
    """Returns a command that makes a store with validation data, as `run` needs it."""
    words = ["paxml-exps", "data", "prepare", data, "--out", "STORE", "--tokenizer", tokenizer]
    return shlex.join(words if has_validation else [*words, "--validation-share", "0.01"])


PREPARE = f"`{prepare_command('PATH', 'FILE')}`, then --data STORE."


@dataclasses.dataclass(frozen=True)
class FileSplit:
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


@dataclasses.dataclass(frozen=True)
class StoreSplit:
    folder: str
    name: str

    def __str__(self) -> str:
        return f"{self.folder} (token store)"


Split = FileSplit | TfdsSplit | StoreSplit


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: Split
    validation: Split | None
    tokenized_validation: TfdsSplit | None = None

    @property
    def files(self) -> list[str]:
        """Returns the files of both splits. A corpus in TFDS or in a store has none."""
        splits = (self.train, self.validation)
        return [file for split in splits if isinstance(split, FileSplit) for file in split.files]
