"""`python -m tools.command_reference` rewrites docs/commands.md from the commands themselves."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import click

from paxml_exps.cli.app import app

PAGE = Path("docs/commands.md")
_INTRODUCTION = """\
# Commands

`paxml-exps COMMAND --help` prints the same. `make generated` writes this page from the commands.

NAME is an experiment's short or full name. The exit status is 0 when done, 1 if a check or a run
failed, 2 for bad usage or input, and 75 for a run that was stopped and is safe to resume.
"""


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


def _row(option: click.Option) -> str:
    """Not click's own help record, whose wording changes between its versions."""
    usage = ", ".join((*option.opts, *option.secondary_opts))
    if not option.is_flag:
        choices = "|".join(map(str, getattr(option.type, "choices", ())))
        usage += f" {option.metavar or choices or option.type.name.split()[0].upper()}"
    notes = [option.help or "", "Required." if option.required else ""]
    if option.show_default:
        shown = option.show_default if isinstance(option.show_default, str) else option.default
        notes.append(f"Default: `{shown}`.")
    return f"| `{_cell(usage)}` | {_cell(' '.join(notes))} |"


def _argument(argument: click.Argument) -> str:
    if argument.metavar:
        return argument.metavar
    name = str(argument.name).upper()
    return (name if argument.required else f"[{name}]") + ("..." if argument.nargs != 1 else "")


def _name(context: click.Context) -> str:
    return context.command_path.partition(" ")[2]


def _paragraphs(context: click.Context) -> list[str]:
    text = inspect.cleandoc(context.command.help or "").partition("\f")[0]
    return text.replace("\b\n", "").split("\n\n")


def _section(context: click.Context) -> list[str]:
    parameters = context.command.params
    options = [p for p in parameters if isinstance(p, click.Option) and not p.hidden]
    arguments = [_argument(p) for p in parameters if isinstance(p, click.Argument)]
    usage = " ".join([context.command_path, *(["[OPTIONS]"] if options else []), *arguments])
    lines = [
        "",
        f"## {_name(context)}",
        "",
        "```",
        usage,
        "```",
        "",
        "\n\n".join(_paragraphs(context)),
    ]
    if options:
        lines += ["", "| Option | Meaning |", "|---|---|", *map(_row, options)]
    return lines


def command_reference() -> str:
    commands = list(_commands(click.Context(app, info_name="paxml-exps")))
    lines = [_INTRODUCTION, "| Command | Does |", "|---|---|"]
    for context in commands:
        name, summary = _name(context), _cell(_paragraphs(context)[0])
        lines.append(f"| [`{name}`](#{name.replace(' ', '-')}) | {summary} |")
    for context in commands:
        lines += _section(context)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(command_reference(), encoding="utf-8")
