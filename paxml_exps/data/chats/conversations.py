"""The kinds of rows that hold conversations, and the one form that a template is given."""

import dataclasses
import json
import re
from collections.abc import Mapping

from paxml_exps import json_input
from paxml_exps.errors import InputError

Message = dict[str, object]
Fields = Mapping[str, object]

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
KINDS = (
    '"messages", "conversations", "prompt" and "completion", "instruction" and "output", or '
    '"chosen" and "rejected"'
)
_LISTS = ("messages", "conversations", "conversation")
_ANSWER_KEYS = ("completion", "output", "response")
_ROLES = {"human": USER, "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), ASSISTANT)
_KNOWN_ROLES = (SYSTEM, USER, ASSISTANT, "tool", "developer", "ipython", "environment")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


class ChatError(InputError):
    """What is wrong with one conversation. Whoever knows its row adds that to the message."""


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: tuple[int, ...] = ()  # the places of the messages that are trained
    tools: list[object] | None = None
    variables: Mapping[str, object] = dataclasses.field(default_factory=dict)  # for the template

    @property
    def is_empty(self) -> bool:
        """Whether it has no messages, or only blank answers."""
        keys = ("content", "tool_calls", *THINKING_KEYS)
        said = (self.messages[at].get(key) for at in self.answers for key in keys)
        return not any(part.strip() if isinstance(part, str) else part for part in said)


def shared_start(one: str, other: str) -> str:
    unlike = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(unlike, len(other))]


def is_pair(fields: Fields) -> bool:
    return "chosen" in fields and "rejected" in fields


def is_chat(fields: Fields) -> bool:
    """Whether a row has the keys of any kind."""
    has_both = ({"prompt", "completion"}, {"instruction", "output"}, {"chosen", "rejected"})
    return any(key in fields for key in _LISTS) or any(keys <= fields.keys() for keys in has_both)


def is_plain_text(fields: Fields) -> bool:
    """Whether a row gives its prompt and its answers as texts, which need no template."""
    keys = ("chosen", "rejected") if is_pair(fields) else ("prompt", "completion")
    values = [fields.get(key) for key in keys]
    return all(isinstance(each, str) and not _MESSAGES_AS_TEXT.match(each) for each in values)


def _parsed(fields: Fields, key: str) -> object:
    """Tables, and many datasets on the hub, hold lists and objects as JSON in a string."""
    if not isinstance(value := fields.get(key), str):
        return value
    try:
        return json_input.loads(value) if value.strip() else None
    except ValueError:
        raise ChatError(f'its "{key}" is a text that is not JSON. Write it as JSON') from None


def _joined(content: object, role: str) -> object:
    """A list of parts becomes one text, as most templates would print a list as it stands."""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
        return "".join(part["text"] for part in parts)
    if role in (SYSTEM, USER, ASSISTANT) and not isinstance(content, str):
        raise ChatError(f'the "content" of a {role} message must be text, not {content!r:.60}')
    return content


def message_of(given: object) -> Message:
    """Takes OpenAI's form or ShareGPT's, and gives what transformers hands to a template."""
    if not isinstance(given, dict):
        raise ChatError(f'each message must be an object with a "role", not {given!r:.60}')
    message = {key: value for key, value in given.items() if value is not None}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    if "role" not in message:
        raise ChatError(f'a message has no "role", but only {[*message]}')
    role = str(message["role"]).strip().lower()
    message["role"] = role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise ChatError(f"a message has the role {role!r}. Use system, user, assistant or tool")
    if message.get("function_call"):
        raise ChatError('a message has a "function_call", which templates drop. Use "tool_calls"')
    if "content" in message:
        message["content"] = _joined(message["content"], role)
    elif role != ASSISTANT or not ("content" in given or "tool_calls" in message):
        raise ChatError(f'a {role} message has no "content", but only {[*given]}')
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = _parsed(message, "tool_calls")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # some templates ask only whether the key is there
    # Templates differ in the key that they read the thinking from.
    if (key := next((key for key in THINKING_KEYS if key in message), None)) is not None:
        message = {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _turns(fields: Fields, key: str, role: str) -> list[Message]:
    """The messages under a key. A text there is one message of `role`."""
    value = fields.get(key)
    if key in _LISTS or (isinstance(value, str) and _MESSAGES_AS_TEXT.match(value)):
        value = _parsed(fields, key) or []
    if isinstance(value, str | None):
        return [{"role": role, "content": value or ""}]
    if not isinstance(value, list | dict):
        raise ChatError(f'its "{key}" must be a text or a list of messages, not {value!r:.60}')
    return [*map(message_of, value if isinstance(value, list) else [value])]


def _text(fields: Fields, key: str) -> str:
    if not isinstance(value := fields.get(key), str | None):
        raise ChatError(f'its "{key}" must be a text, not {value!r:.60}')
    return value or ""


def _instruction(fields: Fields) -> list[Message]:
    """Alpaca's prompt, after any earlier turns in "history"."""
    history = _parsed(fields, "history") or []
    if not (isinstance(history, list) and all(type(h) is list and len(h) == 2 for h in history)):
        raise ChatError('its "history" must be a list of [question, answer]')
    earlier = [
        message_of({"role": role, "content": content})
        for exchange in history
        for role, content in zip((USER, ASSISTANT), exchange, strict=True)
    ]
    parts = (_text(fields, key) for key in ("instruction", "input"))
    return [*earlier, {"role": USER, "content": "\n\n".join(filter(str.strip, parts))}]


def _is_trained(message: Message) -> bool:
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise ChatError(f'a message has the "weight" {weight!r}. Use 1 to train it, or 0')
    return message["role"] == ASSISTANT and bool(weight)


def _conversation(fields: Fields, prompt: list[Message], rest: list[Message]) -> Conversation:
    """Only the answers among the `rest` are trained."""
    system, messages = _text(fields, "system"), [*prompt, *rest]
    if system.strip() and messages and messages[0]["role"] != SYSTEM:
        messages.insert(0, {"role": SYSTEM, "content": system})
    first = len(messages) - len(rest)
    answers = tuple(at for at in range(first, len(messages)) if _is_trained(messages[at]))
    if rest and not answers:
        raise ChatError("it has no assistant's message to train on. Add one, or remove the row")
    tools, variables = _parsed(fields, "tools") or None, _parsed(fields, "chat_template_kwargs")
    if not (isinstance(tools, list | None) and isinstance(variables, dict | None)):
        raise ChatError('its "tools" must be a list, and its "chat_template_kwargs" an object')
    return Conversation(messages, answers, tools, variables or {})


def _from_transcript(text: str) -> list[Message]:
    """Anthropic's pairs hold each conversation as one text, with a name before each turn."""
    _, *parts = _SPEAKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [message_of({"role": name, "content": content}) for name, content in turns]


def _prompt_of_pair(fields: Fields) -> list[Message]:
    for key in ("prompt", *_LISTS, "instruction", "question"):
        if fields.get(key):
            return _instruction(fields) if key == "instruction" else _turns(fields, key, USER)
    return []


def _pair(fields: Fields) -> list[Conversation]:
    sides = [_turns(fields, key, ASSISTANT) for key in ("chosen", "rejected")]
    are_whole = all(side and side[0]["role"] != ASSISTANT for side in sides)
    if not are_whole and (prompt := _prompt_of_pair(fields)):
        return [_conversation(fields, prompt, side) for side in sides]
    if is_plain_text(fields):
        texts = [_text(fields, key) for key in ("chosen", "rejected")]
        if all(map(_SPEAKER.match, texts)):
            sides = [*map(_from_transcript, texts)]
        elif words := re.match(r"(?s).*\S(?=\s)", shared_start(*texts)):
            asked: Message = {"role": USER, "content": words[0]}
            sides = [[asked, {"role": ASSISTANT, "content": t[words.end() :]}] for t in texts]
    both = enumerate(zip(sides[0][:-1], sides[1][:-1], strict=False))
    shared = next((at for at, (a, b) in both if a != b), min(map(len, sides)) - 1)
    if shared < 1 or any(side[shared]["role"] != ASSISTANT for side in sides):
        raise ChatError('"chosen" and "rejected" must answer the same prompt. Give it as "prompt"')
    return [_conversation(fields, side[:shared], side[shared:]) for side in sides]


def conversations_in(fields: Fields) -> list[Conversation]:
    """The one conversation of a row, or the chosen and the rejected one of a pair."""
    if is_pair(fields):
        return _pair(fields)
    if "completion" in fields and str(fields.get("label")).lower() in ("false", "0"):
        raise ChatError(
            'its "label" marks the completion as a bad one, which training would teach. Remove the '
            'row, or make it the "rejected" side of a pair'
        )
    if key := next((key for key in _LISTS if fields.get(key)), None):
        messages = _turns(fields, key, USER)
        is_open = messages and messages[-1]["role"] != ASSISTANT
        if is_open and (apart := next(filter(fields.get, _ANSWER_KEYS), None)):
            raise ChatError(
                f'its last answer is in "{apart}", outside its "{key}", and would be lost. Call '
                'the two fields "prompt" and "completion"'
            )
        return [_conversation(fields, [], messages)]
    if "prompt" in fields and "completion" in fields:
        prompt, rest = _turns(fields, "prompt", USER), _turns(fields, "completion", ASSISTANT)
        return [_conversation(fields, prompt, rest)]
    if "instruction" in fields and "output" in fields:
        *earlier, last = _instruction(fields)
        return [_conversation(fields, [], [*earlier, last, *_turns(fields, "output", ASSISTANT)])]
    if is_chat(fields):
        return [Conversation([])]
    raise ChatError(f"it has the fields {json.dumps([*fields][:12])}, and a chat needs {KINDS}")
