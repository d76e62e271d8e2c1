"""What `data prepare` does with chats: it knows them, finds their template and encodes them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence

import numpy as np

from paxml_exps import storage
from paxml_exps.data.chats import conversations, endings, raw_files
from paxml_exps.data.chats.chat_format import ChatFormat, Draft, special_tokens
from paxml_exps.data.chats.conversations import ChatError
from paxml_exps.data.readers import documents
from paxml_exps.data.readers.documents import Row
from paxml_exps.data.readers.selection import Source
from paxml_exps.data.store import encoders
from paxml_exps.data.store.framing import Framing
from paxml_exps.errors import InputError
from paxml_exps.formats import chat_template
from paxml_exps.formats.chat_template import Settings
from paxml_exps.formats.stored_chats import DEFAULT, REJECTED, Template

_log = logging.getLogger(__name__)

PLAIN = "plain"
_PLAIN_SOURCE = (
    "{% if messages | length > 2 %}{{ raise_exception('the template plain has no roles, so it "
    "takes one prompt and one answer. Pass a --chat-template') }}{% endif %}"
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)


@dataclasses.dataclass(frozen=True)
class ChatOptions:
    """The user's choices. With any of them, rows that also have the text field count as chats."""

    are_chats: bool = False
    template: str | None = None  # a file, a model's folder, PLAIN, or one of the model's names
    max_length: int | None = None
    skips_refused: bool = False


@dataclasses.dataclass(frozen=True)
class ChatSettings:
    """Everything that decides how a row becomes an example."""

    template: Template
    are_pairs: bool
    max_length: int | None
    skips_refused: bool
    split_tokens: tuple[str, ...]  # that the model's settings declare, but its tokenizer lacks

    def __hash__(self) -> int:
        return hash(self.template.digest)


def first_chat(sources: Sequence[Source], field: str, options: ChatOptions) -> Row | None:
    """Returns the first row if the files hold chats, and None if they hold text."""
    files = [source.path for source in sources if not (source.is_token_file or source.holds_ids)]
    row, is_asked = raw_files.first_chat(files), options != ChatOptions()
    if row is None:
        if is_asked:
            next(documents.read_rows(sources[0].path), None)  # which may say what is wrong
            raise InputError(
                f"{sources[0].path} holds no chats: a row needs {conversations.KINDS}. For text, "
                "leave out --chats, --chat-template, --max-length and --skip-refused."
            )
        return None
    if is_asked or not {field, field.lower()} & row.fields.keys():
        return row
    if field == documents.Reading().field:
        _log.warning(
            'The rows have the field "%s", so that is read, and all of it is trained. To read '
            "them as chats and train only the answers, add --chats.",
            field,
        )
    return None


def _given_sources(given: str, own: dict[str, str]) -> dict[str, str]:
    place = storage.at(os.path.expanduser(given))
    if place.stat() and place.name.endswith(".json"):
        found = Settings({chat_template.SETTINGS: place.read()}, str(place.parent)).sources()
    elif place.stat():
        found = {DEFAULT: chat_template.source_in(place.read(), place)}
    elif given in own:
        found = {DEFAULT: own[given]}
    elif place.is_folder():
        found = Settings.of_job(place).sources()
    else:
        raise InputError(
            f"The chat template {given} does not exist. Pass a file of Jinja, a model's folder, or "
            f"{' or '.join([*own.keys() - {DEFAULT}, PLAIN])}."
        )
    if not found:
        raise InputError(f"{given} holds no chat template. Pass a file of Jinja.")
    return found


def _sources(settings: Settings, given: str | None, row: Row, adds_bos: bool) -> dict[str, str]:
    own = settings.sources()
    if given == PLAIN or (not (given or own) and conversations.is_plain_text(row.fields)):
        _log.info("Each prompt and its answer are joined as they stand, and end with EOS.")
        return {DEFAULT: "{{ bos_token }}" * adds_bos + _PLAIN_SOURCE}
    if not (given or own):
        raise InputError(
            f"{row.path} holds chats, but {settings.folder} has no chat template, as is usual for "
            "a base model. Pass the folder of its instruction-tuned sibling, or a file of Jinja, "
            "as --chat-template."
        )
    return _given_sources(given, own) if given else own


def settings_for(
    row: Row, options: ChatOptions, encoder: encoders.Encoder, file: str, framing: Framing
) -> ChatSettings:
    """`row` is the first, `file` is the encoder's, and `framing` is what a text would get."""
    special, settings = special_tokens(encoder), Settings.beside(file)
    tokens = settings.tokens()
    texts = {number: text for text, number in special.items()}
    for name, number in (("bos_token", framing.bos.id), ("eos_token", framing.eos.id)):
        if name not in tokens and number in texts:
            tokens[name] = texts[number]
    template = Template(_sources(settings, options.template, row, framing.bos.is_added), tokens)
    ends = ChatFormat(template, encoder).end_ids
    are_pairs = conversations.is_pair(row.fields)
    kind = "pairs" if are_pairs else "chats"
    _log.info("The rows are %s, whose answers end with %s.", kind, " or ".join(ends))
    split_tokens = tuple(sorted(settings.whole_tokens() - special.keys()))
    return ChatSettings(
        template, are_pairs, options.max_length, options.skips_refused, split_tokens
    )


class RowEncoder:
    """Turns rows into examples. Each worker has one."""

    def __init__(self, settings: ChatSettings, encoder: encoders.Encoder) -> None:
        self.settings, self._format = settings, ChatFormat(settings.template, encoder)
        self._split_tokens, self._said = endings.any_of(settings.split_tokens), set[str]()

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            _log.warning("%s", message)

    @contextlib.contextmanager
    def _refusing(self, row: Row) -> Iterator[None]:
        try:
            yield
        except (ChatError, RecursionError) as problem:
            why = problem if isinstance(problem, ChatError) else "its values are nested too deeply"
            said = f"{row.path}, {row.place}: {why}."
            if not self.settings.skips_refused:
                raise InputError(f"{said} --skip-refused leaves such rows out.") from None
            self._warn_once("refused", f"Left out, with any other refused rows: {said}")

    def _drafts(self, row: Row) -> list[Draft]:
        """There is one for each conversation of the row, and none if an answer is blank."""
        found = conversations.conversations_in(row.fields)
        if conversations.is_pair(row.fields) != self.settings.are_pairs:
            raise ChatError("some rows are pairs and others are not. Give each kind its own store")
        if any(conversation.is_empty for conversation in found):
            return []
        drafts = [*map(self._format.draft, found)]
        for transcript in (draft.transcript for draft in drafts):
            if split := self._split_tokens.search(transcript.text):
                raise ChatError(
                    f"it has {split[0]}, which the model's settings declare as one token and its "
                    "tokenizer.json does not. Save the tokenizer again with transformers"
                )
            for note in sorted(transcript.notes):
                self._warn_once(note, f"The template {note}, as in {row.path}, {row.place}.")
        return drafts

    def examples(self, rows: Sequence[Row], threads: int) -> list[np.ndarray]:
        """Returns the tokens of the rows that are not left out, with their flags."""
        drafted, examples = list[tuple[Row, list[Draft]]](), list[np.ndarray]()
        for row in rows:
            with self._refusing(row):
                drafted.append((row, self._drafts(row)))
        texts = [text for _, drafts in drafted for draft in drafts for text in draft.texts]
        encoded = self._format.encode(texts, threads)
        for row, drafts in drafted:
            parts = [[*itertools.islice(encoded, len(draft.texts))] for draft in drafts]
            with self._refusing(row):
                sides = [*map(self._format.flagged, drafts, parts)]
                if len(sides) == 2 and np.array_equal(sides[0], sides[1]):
                    raise ChatError('"chosen" and "rejected" are the same, so it prefers neither')
                if sides and sum(map(len, sides)) <= (self.settings.max_length or np.inf):
                    examples.append(np.concatenate([sides[0], *(s | REJECTED for s in sides[1:])]))
        return examples


row_encoder = functools.lru_cache(1)(RowEncoder)  # a worker keeps it from task to task
