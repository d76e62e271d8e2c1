"""`python -m tools.command_reference` rewrites docs/commands.md from the commands themselves."""

import inspect
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from paxml_exps.cli.app import app

PAGE = Path("docs/commands.md")
_SHARED_BY = 3  # an option that so many commands have is described once
_IN_COMMON = 2  # so many options of an earlier command are not described again
_LONG_LIST = 9  # an earlier command's list of so many shared options is not given again
_INTRODUCTION = """\
# Commands

`paxml-exps COMMAND --help` prints the same. `make generated` writes this page from the commands.

NAME is an experiment's short or full name. The exit status is 0 when done, 1 if a check or a run
failed, 2 for bad usage or input, and 75 for a run that was stopped and is safe to resume.

## Shared options

Several commands have these options. Each command's section says which of them it takes."""


def _commands(context: click.Context) -> Iterator[click.Context]:
    """Those that do something, in the order of `--help`."""
    group = context.command
    if not isinstance(group, click.Group) or group.invoke_without_command:
        yield context
    if isinstance(group, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield from _commands(click.Context(command, context, name))


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _record(option: click.Option) -> tuple[str, str]:
    """Its usage and meaning. Click's own help record changes its wording between versions."""
    usage = ", ".join((*option.opts, *option.secondary_opts))
    if not option.is_flag:
        choices = "|".join(map(str, getattr(option.type, "choices", ())))
        usage += f" {option.metavar or choices or option.type.name.split()[0].upper()}"
    notes = [option.help or ("Required." if option.required else "")]
    if option.show_default:
        shown = option.show_default if isinstance(option.show_default, str) else option.default
        notes.append(f"Default: `{shown}`.")
    return f"`{usage}`", " ".join(notes)


def _row(option: click.Option) -> str:
    return "| {} | {} |".format(*map(_cell, _record(option)))


def _argument(argument: click.Argument) -> str:
    if argument.metavar:
        return argument.metavar
    name = str(argument.name).upper()
    return (name if argument.required else f"[{name}]") + ("..." if argument.nargs != 1 else "")


def _name(context: click.Context) -> str:
    return context.command_path.partition(" ")[2]


def _options(context: click.Context) -> list[click.Option]:
    return [p for p in context.command.params if isinstance(p, click.Option) and not p.hidden]


def _shared_rows(commands: list[click.Context]) -> list[str]:
    """At most one for a flag. A command that gives it another meaning states that itself."""
    counts = Counter((option.opts[0], _row(option)) for c in commands for option in _options(c))
    rows: dict[str, str] = {}
    for (flag, row), count in counts.most_common():
        if count >= _SHARED_BY:
            rows.setdefault(flag, row)
    return [row for flag, row in counts if rows.get(flag) == row]


def _sentence(start: str, options: Iterable[click.Option]) -> str:
    flags = [f"`{option.opts[0]}`" for option in options]
    listed = " and ".join(filter(None, [", ".join(flags[:-1]), *flags[-1:]]))
    return f"{start} {listed}." if flags else ""


def _table(rows: list[str]) -> list[str]:
    return ["", "| Option | Meaning |", "|---|---|", *rows] if rows else []


def _in_common(options: list[click.Option], other: click.Context) -> list[click.Option]:
    """Those that the other command has too, if they are enough to send the reader there."""
    rows = set(map(_row, _options(other)))
    same = [option for option in options if _row(option) in rows]
    return same if len(same) >= _IN_COMMON else []


def _takes(options: list[click.Option], shared: list[str], earlier: list[click.Context]) -> str:
    """The sentence that names a command's shared options."""
    ours = {_row(option): option for option in options if _row(option) in shared}
    for other in earlier:
        theirs = set(map(_row, _options(other))).intersection(shared)
        if len(theirs) >= _LONG_LIST and theirs <= ours.keys():
            start = f"It takes the shared options of `{_name(other)}`"
            more = (option for row, option in ours.items() if row not in theirs)
            return _sentence(f"{start}, and also", more) or f"{start}."
    return _sentence("It takes the shared", ours.values())


def _description(
    context: click.Context, shared: list[str], earlier: list[click.Context]
) -> list[str]:
    options = _options(context)
    own = [option for option in options if _row(option) not in shared]
    arguments = [_argument(p) for p in context.command.params if isinstance(p, click.Argument)]
    sentences = [
        f"`{' '.join([context.command_path, *arguments])}`:",
        inspect.cleandoc(context.command.help or "").partition("\f")[0].replace("\b", ""),
        _takes(options, shared, earlier),
    ]
    for other in earlier:
        same = _in_common(own, other)
        sentences.append(_sentence(f"Like `{_name(other)}`, it takes", same))
        own = [option for option in own if option not in same]
    if len(own) == 1:
        usage, meaning = _record(own.pop())
        sentences.append(f"Its own option is {usage}: {meaning[:1].lower()}{meaning[1:]}")
    sentences.append(_sentence("It needs", (option for option in options if option.required)))
    text = textwrap.fill(" ".join(" ".join(sentences).split()), 100, break_on_hyphens=False)
    return ["", text, *_table(list(map(_row, own)))]


def command_reference() -> str:
    commands = list(_commands(click.Context(app, info_name="paxml-exps")))
    shared = _shared_rows(commands)
    lines = [_INTRODUCTION, *_table(shared)]
    names = [_name(context) for context in commands]
    sections: dict[str, list[str]] = {}
    for place, context in enumerate(commands):
        # `launch gke stop` goes in the section of `launch gke`.
        heading = next(name for name in names if f"{names[place]} ".startswith(f"{name} "))
        sections.setdefault(heading, []).extend(_description(context, shared, commands[:place]))
    for heading, section in sections.items():
        lines += ["", f"## {heading}", *section]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(command_reference(), encoding="utf-8")
