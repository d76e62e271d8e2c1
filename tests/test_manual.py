"""The README and the manual: their links, the names that they show, and their commands."""

import contextlib
import json
import pkgutil
import re
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from helpers import ROOT, SPECS, TINY, command, forked, invoke

from paxml_exps.cli.app import app
from paxml_exps.errors import InputError

README = (ROOT / "README.md").read_text()
# In the README's order, in which each example finds what an earlier one has made.
MANUAL = [ROOT / page for page in dict.fromkeys(re.findall(r"\]\((docs/[\w-]+\.md)", README))]
PAGES = [ROOT / "README.md", *MANUAL, ROOT / "CONTRIBUTING.md"]

OTHER_PROGRAMS = r"(make|source|export|pip|pipx|docker|hf|xpk|\.venv/bin/pytest) |.*benchmarks/"
OTHER_PROGRAMS += r"|.*make_references\.py"
# A command that matches one of these is parsed, and not run.
NOT_RUN = {
    "needs a cloud": r"launch gke (status|logs|stop)|(paxml-exps run|paxml\.main) .*gs://",
    "needs C4, or another download": r"\bc4[ /]|C4_S|--tasks|paxml-exps setup",
    "is run by tests/planning/test_real_programs.py": r"paxml-exps compile",
    "is run by tests/exchange/test_walk_through.py": r"tuning/|python captain\.py",
    "is run by tests/modeling/test_own_layers.py": r"gated",
    "is run by tests/modeling/test_parametrization.py": r"paxml-exps coordinates",
    "is run by tests/cli/test_smoke.py": r"paxml-exps smoke C4SpmdPipelineGpt3",
}
# These run in this process. A launcher gets --dry-run, and gs://my-bucket is the stand-in.
LOOKING = r"(?!.*--module)paxml-exps (list|show|diff|check|plan|data|launch|export|.*--dry-run)"
# These need Pax, or a run. Each gets a process, and any that trains gets a tiny model.
WORKING = (
    r"paxml-exps (.*--module|doctor|run|status|report|eval|generate|hf|sweep)"
    r"|python -m paxml(_exps)?\.main"
)
_SMALLEST = TINY | {"NUM_LAYERS": 1, "VOCAB_SIZE": 1024, "EVAL_STEPS": 1, "EVAL_AT_START": False}
SHRUNK = [f"{key}={value}" for key, value in _SMALLEST.items()]
STEPS_SHRINK_BY = 50


class Example(NamedTuple):
    words: list[str]
    output: str | None  # the file after `>`
    variables: dict[str, str]  # that its block has exported

    def __str__(self):
        return " ".join(self.words)

    def fits(self, pattern):
        return bool(re.match(pattern, str(self)))

    @property
    def is_run(self):
        return not any(re.search(pattern, str(self)) for pattern in NOT_RUN.values())


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def examples_in(script):
    variables = {}
    for line in script.replace("\\\n", "").splitlines():
        line, _, output = line.partition(" > ")
        if words := shlex.split(line, comments=True):
            if words[0] == "export":
                variables = variables | dict(word.split("=", 1) for word in words[1:])
            yield Example(words, output or None, variables)


EXAMPLES = [each for page in PAGES for block in blocks(page, "sh") for each in examples_in(block)]
OURS = [each for each in EXAMPLES if not each.fits(OTHER_PROGRAMS)]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_is_short_and_leads_to_every_page():
    assert len(README.split()) < 750
    assert sorted(MANUAL) == sorted((ROOT / "docs").glob("*.md"))


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken, "\n".join(broken)


def exists(name):
    """A module is only looked for, since importing `paxml_exps.main` would define Pax's flags."""
    with contextlib.suppress(ImportError):
        if find_spec(name):
            return True
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(name) is not None
    return False


def test_every_name_that_is_shown_exists():
    text = re.sub(r"\bpx\.", "paxml_exps.", "\n".join(page.read_text() for page in PAGES))
    names = set(re.findall(r"(?<![\w/])paxml_exps(?:\.\w+)+", text))
    for module, imported in re.findall(r"(?m)^from (paxml_exps[\w.]*) import (.*)", text):
        names.update(f"{module}.{name}" for name in imported.split(", "))
    # A row of a table that has classes in one cell, and their modules in the next.
    for classes, modules in re.findall(r"(?m)\| ([^|]*) \| (`paxml_exps[a-z0-9_.`; ]*`) \|$", text):
        for some, module in zip(classes.split(";"), modules.split(";"), strict=True):
            names.update(f"{module.strip(' `')}.{name}" for name in re.findall(r"`(\w+)`", some))
    assert "paxml_exps.recipes.gpt3.MLPerfRules" in names
    assert sorted(name for name in names if not exists(name)) == []


def parsed(arguments):
    """The parameters that the real command gets from these words. It raises if it takes none."""
    found, context = app, click.Context(app, **app.context_settings)
    while isinstance(found, click.Group):
        name, found, arguments = found.resolve_command(context, arguments)
    return found.make_context(name, list(arguments), context).params


def test_every_command_is_valid_and_has_a_rule():
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    for example in EXAMPLES:
        program, *arguments = example.words
        if program == "make":
            assert {word for word in arguments if "=" not in word} <= set(targets), example
        elif program == "paxml-exps":
            given = parsed(arguments)
            if given.get("name") and arguments[0] != "launch" and not given.get("modules"):
                assert given["name"] in SPECS or re.search("[/.]", given["name"]), example
        for script in re.findall(r"benchmarks/\S+\.py", str(example)):
            assert (ROOT / script).exists(), example
    with_no_rule = [e for e in OURS if e.is_run and not e.fits(LOOKING) and not e.fits(WORKING)]
    assert with_no_rule == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with the files that the manual takes its reader to have."""
    item = {"ctx": "A run resumes", "endings": ["at once", "never", "twice", "badly"], "label": 0}
    files = {
        "texts/manual.txt": "".join(map(prose, MANUAL)),
        "code/test.txt": Path(__file__).read_text(),
        "hellaswag_val.jsonl": json.dumps(item),
        "Qwen3-8B/config.json": json.dumps({"model_type": "qwen3"}),
        "my_experiments.py": blocks(ROOT / "docs/first-experiment.md", "python")[0],
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def look(example, bucket):
    arguments = [word.replace("gs://my-bucket/", bucket / "") for word in example.words[1:]]
    if arguments[0] == "launch":  # the manual's stores stand for real ones, and are tiny here
        arguments += ["--dry-run", *["--set=MAX_EPOCHS=None"] * ("--data" in arguments)]
    status, said = invoke(*arguments)
    assert status == 0, f"{example}\n{said}"
    if example.output:
        Path(example.output).write_text(said)


def test_the_commands_that_need_no_pax_work(folder, bucket, monkeypatch):
    def without_pax():
        raise InputError("Pax is not installed.")

    monkeypatch.setattr("paxml_exps.api.reviewing.coordinates.require_pax", without_pax)
    for example in OURS:
        if example.is_run and example.fits(LOOKING):
            look(example, bucket)


def shrinking(example):
    """The flags that make it train a tiny model for a few steps. The last --steps wins."""
    if example.fits("python"):
        return [f"--fdl.{setting}" for setting in [*SHRUNK, "NUM_TRAIN_STEPS=2"]]
    if not example.fits("paxml-exps (run|sweep)"):
        return []
    given = parsed(example.words[1:])
    steps = max(2, (given["steps"] or 0) // STEPS_SHRINK_BY)
    return [f"--steps={steps}", *(f"--set={setting}" for setting in SHRUNK)]


@pytest.mark.families
def test_the_commands_and_examples_that_need_pax_work(folder, bucket):
    for example in OURS:
        if example.is_run and example.fits(WORKING) and not example.fits(LOOKING):
            start = forked if example.fits("python") else command
            result = start(*example.words[1:], *shrinking(example), cwd=folder, **example.variables)
            assert result.returncode == 0, f"{example}\n{result.stdout}{result.stderr}"
        elif example.fits("paxml-exps data prepare texts --out store") or example.output:
            look(example, bucket)  # for the file that it writes

    pages = [page for page in MANUAL if page.stem not in ("python", "development")]
    code = [block for page in pages for block in blocks(page, "python")]
    (folder / "examples.py").write_text("\n".join(code))  # tests/test_api.py runs python.md's
    result = forked("examples.py", cwd=folder)
    assert result.returncode == 0, result.stderr
