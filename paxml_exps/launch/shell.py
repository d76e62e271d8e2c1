"""Bash scripts from templates. A launcher runs the very script that `--dry-run` prints."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import jinja2

from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.launch import statuses

_PLAIN = re.compile(r"[A-Za-z0-9_@%+=:./-]+")
_FLAG = re.compile(r"(--[a-z-]+=)(.+)", re.DOTALL)


class Code(str):
    """Text that is shell code already, and is not quoted again."""


def _escaped(byte: int) -> str:
    if chr(byte) in "\\'":
        return f"\\{chr(byte)}"
    return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"


def quote(word: str) -> str:
    """Writes one word on one ASCII line, so it cannot end a here-document or be an #SBATCH line."""
    if _PLAIN.fullmatch(word):
        return word
    if "\0" in word:
        raise InputError(f"{word!r} has a null character, which no command can be given.")
    if flag := _FLAG.fullmatch(word):
        return flag[1] + quote(flag[2])
    if word.isascii() and word.isprintable() and not set(word) & set("$`\\~"):
        if "'" not in word:
            return f"'{word}'"
        if not set(word) & set('"!'):
            return f'"{word}"'
    return "$'" + "".join(map(_escaped, os.fsencode(word))) + "'"


def _as_words(value: object) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, list | tuple):
        return " ".join(map(_as_words, value))
    return quote(str(value))


def _either(numbers: Iterable[int], before: str = "", between: str = "|") -> Code:
    return Code(between.join(f"{before}{number}" for number in sorted(numbers)))


def render(template: str, **values: object) -> Code:
    """Every `{{ value }}` is quoted. A list becomes several words."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(list(Path(__file__).parent.glob("**/templates"))),
        undefined=jinja2.StrictUndefined,
        finalize=_as_words,
        comment_start_string="{##",  # bash has ${#array[@]}
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(statuses=statuses, either=_either)
    return Code(templates.get_template(f"{template}.sh.jinja").render(values))


def assignments(variables: Mapping[str, str]) -> list[Code]:
    return [Code(f"{name}={quote(value)}") for name, value in variables.items()]


def require_program(name: str, advice: str) -> str:
    if found := shutil.which(name):
        return found
    raise InputError(f"{name} is not on PATH. {advice}")


def _command(script: str) -> tuple[str, list[str]]:
    bash = require_program("bash", "Install it; on Windows, use WSL.")
    sys.stdout.flush()
    return bash, ["bash", "-c", script, "paxml-exps launch"]


def become(script: str, environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process, so that the script gets its signals and its terminal."""
    os.execve(*_command(script), environment)


def run(script: str, environment: Mapping[str, str]) -> None:
    """Runs the script as a child, and raises the error that its exit status stands for."""
    bash, words = _command(script)
    process = subprocess.Popen(words, executable=bash, env=environment)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.terminate()
        process.wait()
        raise StoppedError("Interrupted.") from None
    if status:
        kinds = {kind.exit_status: kind for kind in (InputError, StoppedError)}
        raise kinds.get(status, ExpsError)(
            f"The launcher's script exited with status {status}. Its output says why."
        )
