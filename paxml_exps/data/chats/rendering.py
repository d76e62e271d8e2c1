"""Rendering a conversation with a chat template, to the text that transformers gives.

A template is code from a stranger, so it runs in Jinja's sandbox and sees only plain data.
"""

import datetime
import functools
import json
from collections.abc import Sequence
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from paxml_exps.data.chats.conversations import ChatError, Conversation, Message
from paxml_exps.errors import InputError
from paxml_exps.formats.stored_chats import DEFAULT, TOOL_USE, Template

# Some templates print today's date. With this one, the same rows give the same store on any day.
TODAY = datetime.datetime(2024, 7, 26)


class _GenerationTags(jinja2.ext.Extension):
    """Accepts {% generation %}, and ignores it: templates often put the header inside it."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _as_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would sort the keys and escape the text for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: object) -> NoReturn:
    raise ChatError(f"the template refuses it: {str(reason).rstrip('.!')}")


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _as_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: TODAY.strftime(form))
    try:
        return sandbox.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as problem:
        raise InputError(
            f"The chat template is not valid Jinja, at its line {getattr(problem, 'lineno', 1)}: "
            f"{str(problem).rstrip('.')}. Repair it, or pass another as --chat-template."
        ) from None


def source_for(template: Template, conversation: Conversation) -> str:
    name = TOOL_USE if conversation.tools and TOOL_USE in template.sources else DEFAULT
    if name not in template.sources:
        raise InputError(
            f"The model has the chat templates {sorted(template.sources)}, and none is called "
            f"{DEFAULT}. Pass the name of one as --chat-template."
        )
    return template.sources[name]


def render(
    template: Template,
    conversation: Conversation,
    messages: Sequence[Message] | None = None,
    *,
    for_answer: bool = False,
) -> str:
    """The text of the conversation, or of other `messages` with its tools and variables.

    With `for_answer`, it ends with the generation prompt, after which the assistant writes.
    """
    compiled = _compiled(source_for(template, conversation))
    variables = {"documents": None, **template.tokens, **conversation.variables}
    try:
        return compiled.render(
            variables,
            messages=[*(conversation.messages if messages is None else messages)],
            tools=conversation.tools,
            add_generation_prompt=for_answer,
        )
    except ChatError:
        raise
    except Exception as problem:  # a template can fail in any way that Python can
        raise ChatError(f"the template fails on it ({type(problem).__name__}: {problem})") from None
