"""A model's chat template, as the files beside its tokenizer hold it. Nothing here renders one."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError
from paxml_exps.formats import kept_tokenizer, manifest
from paxml_exps.formats.kept_tokenizer import GENERATION, SPECIAL_IDS, TEMPLATES
from paxml_exps.formats.stored_chats import DEFAULT, StoredChats, Template

FILE, SETTINGS = "chat_template.jinja", "tokenizer_config.json"
_SPECIAL, _OF_A_PROCESSOR = "special_tokens_map.json", "chat_template.json"
_ADDED = "added_tokens.json"
_NAMED = re.compile(rf"{TEMPLATES}/(.+)\.jinja")


def source_in(content: bytes, file: object) -> str:
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise InputError(f"The chat template {file} is not UTF-8. Save it as UTF-8.") from None


def _text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The files that say how a model uses its tokenizer, each by its name."""

    files: Mapping[str, bytes]
    folder: str

    @classmethod
    def in_folder(cls, folder: storage.Location) -> "Settings":
        names = kept_tokenizer.names_in(folder)
        wanted = (n for n in names if kept_tokenizer.SETTINGS.fullmatch(n) or n == _ADDED)
        return cls({name: (folder / name).read() for name in wanted}, str(folder))

    @classmethod
    def beside(cls, tokenizer: storage.Address) -> "Settings":
        """Among many files in one folder, only a tokenizer of the usual name has settings."""
        file = storage.at(tokenizer)
        is_usual = file.name in (manifest.SENTENCEPIECE_FILE, manifest.HUGGING_FACE_FILE)
        return cls.in_folder(file.parent) if is_usual else cls({}, str(file.parent))

    @classmethod
    def of_job(cls, job_dir: storage.Address) -> "Settings":
        """Takes an import's folder or a run's. A run on chats has the template of its store."""
        kept = kept_tokenizer.noted(job_dir)
        return cls.in_folder(kept.file.parent if kept else storage.at(job_dir))

    def _record(self, name: str) -> dict[str, object]:
        return json_input.object_in(self.files.get(name, b"{}"), f"{self.folder}/{name}")

    def sources(self) -> dict[str, str]:
        """Returns the templates by name. As in transformers, their files win over the config."""
        names = {file: named[1] for file in self.files if (named := _NAMED.fullmatch(file))}
        names |= {FILE: DEFAULT} if FILE in self.files else {}
        if names:
            return {n: source_in(self.files[f], f"{self.folder}/{f}") for f, n in names.items()}
        given = (self._record(name).get("chat_template") for name in (SETTINGS, _OF_A_PROCESSOR))
        found = next(filter(None, given), {})
        if isinstance(found, list) and all(isinstance(each, dict) for each in found):
            found = {each.get("name"): each.get("template") for each in found}
        found = {DEFAULT: found} if isinstance(found, str) else found
        if isinstance(found, dict) and all(type(x) is str for x in (*found, *found.values())):
            return {name: source.replace("\r\n", "\n") for name, source in found.items()}
        raise InputError(
            f"The chat_template in {self.folder}/{SETTINGS} is neither a text nor a list of named "
            "templates. Get that file again."
        )

    def tokens(self) -> dict[str, str]:
        """Returns the special tokens that a template may print, such as `bos_token`."""
        settings = self._record(_SPECIAL) | self._record(SETTINGS)
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            settings |= more if isinstance(more := settings.get(key), dict) else {}
        named = {key: _text_of(token) for key, token in settings.items() if key.endswith("_token")}
        return {key: text for key, text in sorted(named.items()) if text}

    def whole_tokens(self) -> set[str]:
        """Returns the texts that transformers never splits, whatever tokenizer.json says."""
        added = self._record(SETTINGS).get("added_tokens_decoder")
        declared = map(_text_of, added.values()) if isinstance(added, dict) else ()
        return {*filter(None, declared), *self._record(_ADDED), *self.tokens().values()}

    def template(self) -> Template | None:
        return Template(sources, self.tokens()) if (sources := self.sources()) else None

    def with_template(self, template: Template, stop_ids: Sequence[int]) -> dict[str, bytes]:
        """Returns the files of this model once it has learnt `template` and these end tokens."""
        files = dict(self.files)
        own = self.template()
        if not (own and own.renders_as(template) and template.tokens.items() <= own.tokens.items()):
            files = {n: content for n, content in files.items() if "chat_template" not in n}
            for name, source in template.sources.items():
                files[FILE if name == DEFAULT else f"{TEMPLATES}/{name}.jinja"] = source.encode()
            settings = self._record(SETTINGS) | template.tokens
            settings.pop("chat_template", None)
            files[SETTINGS] = _written(settings)
            if _SPECIAL in files:
                files[_SPECIAL] = _written(self._record(_SPECIAL) | template.tokens)
        generation = self._record(GENERATION)
        ends = generation.get("eos_token_id", self._record(SPECIAL_IDS).get("eos_token_id"))
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        if missing := [number for number in stop_ids if number not in ends]:
            files[GENERATION] = _written(generation | {"eos_token_id": [*missing, *ends]})
        return files


def _written(record: Mapping[str, object]) -> bytes:
    return json.dumps(record, indent=2, ensure_ascii=False).encode() + b"\n"


def keep(job_dir: storage.Location, chats: StoredChats) -> None:
    """Gives the tokenizer that a run has kept the template and the end tokens of its store."""
    before = Settings.of_job(job_dir)
    folder, after = storage.at(before.folder), before.with_template(chats.template, chats.stop_ids)
    for name in before.files.keys() - after.keys():
        (folder / name).delete()
    for name, content in after.items() - before.files.items():
        (folder / name).write(content)
