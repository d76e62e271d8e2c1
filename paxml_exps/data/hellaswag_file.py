"""Reading HellaSwag's items, and fetching the validation set."""

import dataclasses
import io
import json
import logging
import re
from collections.abc import Iterator
from typing import TypeGuard

from paxml_exps import json_input, storage
from paxml_exps.data.readers import documents, text_files
from paxml_exps.data.readers.text_files import BadRecordError
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

ENDINGS = 4
_DATASET, _FILE = "Rowan/hellaswag", "data/validation-00000-of-00001.parquet"
_REVISION = "218ec52e09a7e7462a5400043bb9a69a41d06b76"
_HOW_TO_GET = (
    f"Get {_FILE} from the Hugging Face dataset {_DATASET}, or a copy of hellaswag_val.jsonl. "
    "Name it with HELLASWAG_FILE in a run, or with `eval --hellaswag FILE`."
)
_AN_ITEM = '{"ctx": "...", "endings": [four texts], "label": 0}'
_HALF_A_PAIR = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, and UTF-8 cannot


@dataclasses.dataclass(frozen=True)
class Item:
    context: str
    endings: tuple[str, ...]
    label: int


def _fetch() -> str:
    import huggingface_hub

    where = {"repo_type": "dataset", "revision": _REVISION}
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(_DATASET, _FILE, **where), str):
        return cached
    _log.info("Downloading HellaSwag from the Hugging Face dataset %s.", _DATASET)
    try:
        return huggingface_hub.hf_hub_download(_DATASET, _FILE, **where)
    except Exception as problem:  # the kinds depend on the hub's HTTP client
        raise InputError(
            f"Could not download HellaSwag ({type(problem).__name__}). {_HOW_TO_GET} "
            "HELLASWAG_INTERVAL_STEPS=None trains without it."
        ) from None


def _is_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip()) and not _HALF_A_PAIR.search(value)


def _item(record: object, place: str) -> Item:
    if not (isinstance(record, dict) and {"ctx", "endings"} <= set(record)):
        raise BadRecordError(place, f"it is no HellaSwag item. Each must be like {_AN_ITEM}")
    context, endings, label = record["ctx"], record["endings"], record.get("label")
    if not _is_text(context):
        raise BadRecordError(place, 'its "ctx" must be text')
    if not (isinstance(endings, list) and len(endings) == ENDINGS and all(map(_is_text, endings))):
        raise BadRecordError(place, f'its "endings" must be a list of {ENDINGS} texts')
    if label in (None, ""):
        raise BadRecordError(place, 'it has no "label", as in the test set. Use the validation set')
    # Hugging Face's copy has its labels as text.
    if (digit := str(label).strip().removesuffix(".0")) not in map(str, range(ENDINGS)):
        raise BadRecordError(place, f'its "label" is {label!r}, and must be 0, 1, 2 or 3')
    return Item(context, tuple(endings), int(digit))


def _parsed(text: str, first_line: int) -> object:
    if "\0" in text:
        raise BadRecordError(f"line {first_line}", "it holds a NUL. Save the file as UTF-8")
    try:
        return json_input.loads(text)
    except json.JSONDecodeError as problem:
        raise BadRecordError(
            f"line {first_line + problem.lineno - 1}",
            f"it is not JSON, or is cut short. Each line must be one whole item, like {_AN_ITEM}",
        ) from None
    except ValueError as problem:
        raise BadRecordError(f"line {first_line}", f"{problem}. Get the file again") from None


def _records(stream: io.BufferedReader) -> Iterator[tuple[object, str]]:
    """Yields each record, with its place in the file for messages."""
    if stream.peek(4).startswith(b"PAR1"):
        from pyarrow import ArrowException, parquet

        try:
            rows = parquet.ParquetFile(io.BytesIO(stream.read())).read().to_pylist()
        except ArrowException as problem:
            raise EOFError(str(problem)) from None
    elif (text := "".join(text_files.TextReader(stream).lines())).lstrip().startswith("["):
        rows = _parsed(text, 1)
        assert isinstance(rows, list)  # since it begins with a bracket
    else:
        lines = enumerate(text.split("\n"), 1)
        yield from ((_parsed(line, n), f"line {n}") for n, line in lines if line.strip())
        return
    yield from ((row, f"item {n}") for n, row in enumerate(rows, 1))


def read_items(location: str | None) -> list[Item]:
    """Reads JSON lines, a JSON array or Parquet, packed or not.

    Without a `location`, it reads the public validation set.
    """
    path = storage.at(location or _fetch())
    if not path.exists():
        raise InputError(f"The HellaSwag file {path} does not exist. {_HOW_TO_GET}")
    if not path.stat():
        found = sorted(filter(documents.format_by_name, path.children()))
        example = f", such as {path / found[-1]}" if found else ""
        raise InputError(f"{path} is a folder. Name the HellaSwag file itself{example}.")
    with documents.naming(str(path)), path.open() as file:
        try:
            items = [_item(*record) for record in _records(text_files.unpacked(file))]
        except text_files.DAMAGE as problem:
            raise InputError(f"{path} is cut short or damaged ({problem}). Get it again.") from None
    if not items:
        raise InputError(f"{path} holds no HellaSwag item. {_HOW_TO_GET}")
    return items
