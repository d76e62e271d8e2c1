"""Every command has a Python form, which the manual names and which takes its flags."""

import dataclasses
import inspect
import re

import click
import pytest
from helpers import ROOT, invoke, invoke_json
from launching import dry_run, write_program

import paxml_exps as px
from paxml_exps.api.launching.flags import launcher_from
from paxml_exps.api.sweeping.options import TrialOptions
from paxml_exps.cli.app import app
from paxml_exps.exchange.megatron.translation import Choices

PAGE = (ROOT / "docs/python.md").read_text()
TABLE = PAGE.partition("## Commands and their Python forms")[2].partition("\n## ")[0]
FORMS = dict(re.findall(r"^\| `([a-z -]+)` \| (.*?) \|", TABLE, re.MULTILINE))
OWNERS = {"px": px, "one": px.FoundExperiment, "run": px.Run}
# `px.find` and `px.open_run` take these, or they only choose what is printed.
OF_ALL = {"--json", "--set", "--module", "--all", "--weights", "--experiment", "--accept-changes"}
OF_ALL |= {"--tokens", "--batch-tokens"}
RENAMED = {"--from": "branch_from", "--tunnel-through-iap": "iap", "--prompt": "prompts"}
# These choose among a command's forms, or stand for an attribute or for printing.
WITHOUT_AN_ARGUMENT = {
    "show": {"--fiddle", "--model", "--plot", "--data"},
    "check": {"--data", "--tokenizer", "--from"},
    "plan": {"--search", "--emit", "--data"},
    "compile": {"--data"},
    "eval": {"--hellaswag"},
    "generate": {"--ids"},
    "sweep": {"--from"},
    "export megatron": {"--dry-run"},
}
AS_KEYWORDS = {"sweep": TrialOptions, "ladder": TrialOptions, "export megatron": Choices}


def commands(group, words=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


COMMANDS = dict(commands(app))


def arguments_of(cell):
    found = set()
    for form in re.findall(r"`(.*?)`", cell):
        owner, *names = re.sub(r"\(.*?\)", "", form).split(".")
        member = OWNERS[owner]
        for name in names:
            found.update(inspect.signature(member := getattr(member, name)).parameters)
    return found


def test_the_manual_lists_exactly_the_commands():
    assert sorted(FORMS) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_python_form_takes_its_commands_flags(name):
    taken = arguments_of(FORMS[name])
    if name in AS_KEYWORDS:
        taken.update(field.name for field in dataclasses.fields(AS_KEYWORDS[name]))
    flags = {each.opts[0] for each in COMMANDS[name].params if isinstance(each, click.Option)}
    flags -= OF_ALL | WITHOUT_AN_ARGUMENT.get(name, set())
    assert {f for f in flags if RENAMED.get(f, f[2:].replace("-", "_")) not in taken} == set()


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        (px.Local(processes=1, env="A=1"), "local --processes 1 --env A=1"),
        (px.Slurm(gpus_per_node=0, sbatch="--mem=0"), "slurm --gpus-per-node 0 --sbatch=--mem=0"),
        (
            px.Tpu(target="v5e-1", zone="us-east5-a", iap=True, poll=5, it_fits=True),
            "tpu --target v5e-1 --zone us-east5-a --iap --poll 5 --it-fits",
        ),
        (
            px.Gke(target="v5e-1", image="i", node_selector=["a=b"], it_fits=True),
            "gke --target v5e-1 --image i --node-selector a=b --it-fits",
        ),
    ],
)
def test_a_launcher_gives_its_commands_script(launcher, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert launcher_from(words.split()) == launcher
    folder = "job" if launcher.runs_here else str(tmp_path / "shared/job")
    if not launcher.runs_here:
        mount = str(tmp_path / "shared") + "=claim" * isinstance(launcher, px.Gke)
        launcher, words = dataclasses.replace(launcher, mount=mount), f"{words} --mount {mount}"
    one = px.find("C4SpmdGpt3Tiny", NUM_LAYERS=1)
    launched = one.launch(launcher, folder, data="demo", dry_run=True)
    assert capsys.readouterr() == ("", "")
    run = ("C4SpmdGpt3Tiny", f"--job-dir={folder}", "--set=NUM_LAYERS=1", "--set=DATA='demo'")
    assert launched.script == dry_run(*words.split(), *run)


@pytest.mark.parametrize(
    ("status", "error"), [(0, None), (2, px.InputError), (75, px.StoppedError), (1, px.ExpsError)]
)
def test_a_script_runs_as_a_child_and_its_status_is_raised(status, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_program(tmp_path / "python", f'[[ $1 == -c ]] && exit; echo "$@" >got; exit {status}')
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    raised = None
    try:
        px.find("C4SpmdGpt3Tiny").launch(px.Local(processes=1), "job", data="demo")
    except px.ExpsError as problem:
        raised = type(problem)
    assert raised is error and "--hosts=1" in (tmp_path / "got").read_text()


def test_a_diff_and_an_export_are_their_commands_json(tmp_path):
    one, other = px.find("SmolTiny"), px.find("SmolTiny", NUM_LAYERS=7)
    found = one.diff(other)
    assert found.attributes["NUM_LAYERS"]["b"] == 7
    assert found.to_json() == invoke_json("diff", "SmolTiny", "SmolTiny", "--set=NUM_LAYERS=7")
    exported = px.find("C4SpmdGpt3Tiny").export_megatron(tmp_path / "a.sh", master_port=5)
    assert (tmp_path / "a.sh").read_text() == exported.script
    assert exported.script in invoke("export", "megatron", "C4SpmdGpt3Tiny", "--master-port=5")[1]


def test_a_store_is_prepared_and_inspected(tmp_path, capsys):
    lines = (f"line {number} of a small corpus" for number in range(200))
    (tmp_path / "a.txt").write_text("\n".join(lines))
    store = px.prepare_data(tmp_path / "a.txt", out=tmp_path / "store", train_tokenizer=300)
    assert store.train.documents == 200 and "no validation data" in store.notes[-1]
    assert capsys.readouterr().out == ""
    assert px.inspect_data(store.path).to_json() == invoke_json("data", "inspect", store.path)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: px.Local(processes=0), "from 1 to 64"),
        (lambda: px.Slurm(nodes=1.5), "whole number"),
        (lambda: px.find("SmolTiny").launch("slurm"), "px.Slurm"),
        (lambda: px.find("C4SpmdGpt3Tiny").export_megatron(nnode=2), "nnodes"),
        (lambda: px.find("C4SpmdGpt3Tiny").export_megatron(nnodes="2"), "wrong type"),
        (lambda: px.prepare_data("a", out="b", text_unit="word"), "line, paragraph"),
        (lambda: px.golden(dir="gs://bucket"), "on a disk"),
        (lambda: launcher_from(["slurm", "--nodes=0"]), "--nodes"),
    ],
)
def test_bad_arguments_are_refused(call, said):
    with pytest.raises(px.InputError, match=said):
        call()
