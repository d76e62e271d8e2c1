"""An experiment as a sorted text, so that a change to it shows in review."""

from pathlib import Path

from paxml_exps.catalog.attributes import Fact, is_left_alone, names_with
from paxml_exps.lookup.entries import Entry
from paxml_exps.storage.file_kind import FileKind

# The first line may be the mark of a merge's conflict.
KIND = FileKind("a golden file", rb"\A(<{7}.*\n)?attributes\.\w+: ")


def text_of(entry: Entry) -> str:
    """Config fields that are None are left out: they are most of them, and say nothing."""
    examined = entry.examine()
    unlisted = names_with(Fact.NEVER_GOLDEN)
    sections = {
        "attributes": {
            k: v
            for k, v in examined.spec.attributes.items()
            if not (k in unlisted or is_left_alone(k, v))
        },
        "figures": examined.require_figures().flat(),
    }
    fields = {f"{part}.{k}": v for part, values in sections.items() for k, v in values.items()}
    fields |= {path: value for path, value in entry.config_fields().items() if value != "None"}
    return "".join(f"{path}: {value}\n" for path, value in sorted(fields.items()))


def orphans(folder: Path, wanted: dict[Path, str]) -> list[Path]:
    """Lists the golden files of the same modules whose experiments are gone."""
    modules = {path.stem.rpartition(".")[0] for path in wanted}
    return [
        path
        for path in sorted(folder.glob("*.txt"))
        if path not in wanted and path.stem.rpartition(".")[0] in modules and KIND.describes(path)
    ]
