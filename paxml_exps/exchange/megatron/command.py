"""An experiment as a `torchrun ... pretrain_gpt.py` command, for the Megatron-LM of VERSION."""

import dataclasses
import textwrap
from collections.abc import Mapping

from paxml_exps.catalog.attributes import ATTRIBUTES, Fact, is_left_alone, names_with
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import STEPS, SWEEP, Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron import model, optimizer, run
from paxml_exps.exchange.megatron.layout import Cluster, add_layout
from paxml_exps.exchange.megatron.translation import Choices, Difference, Translation
from paxml_exps.launch import shell

VERSION = "0.21"  # of megatron-core
# Each of our own sequences is a single segment, so PACKED_INPUT changes nothing either.
_PAX_ONLY = (*names_with(Fact.ARRANGEMENT), "PACKED_INPUT", SWEEP)
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class FromEnvironment:
    """A value that differs from node to node."""

    variable: str
    default: str

    def __str__(self) -> str:
        return self.default


Word = str | FromEnvironment


def _options(fields: Mapping[str, object]) -> list[list[Word]]:
    """`a_b` is `--a-b VALUE`. True is a bare flag, and False and None are left out."""
    lines: list[list[Word]] = []
    for name, value in fields.items():
        flag = f"--{name.replace('_', '-')}"
        if value is None or value is False:
            continue
        if value is True:
            lines.append([flag])
        elif isinstance(value, list | FromEnvironment):
            lines.append([flag, *(value if isinstance(value, list) else [value])])
        else:
            lines.append([f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)])
    return lines


def _in_shell(word: Word) -> str:
    if isinstance(word, FromEnvironment):
        return f'"${{{word.variable}:-{word.default}}}"'
    return shell.quote(word)


def _comment(text: str, first: str = "# ", rest: str = "# ") -> list[str]:
    return textwrap.wrap(
        " ".join(text.split()),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


@dataclasses.dataclass(frozen=True)
class Export:
    name: str
    torchrun: Mapping[str, object]
    program: str
    flags: Mapping[str, object]
    extra: tuple[str, ...]
    environment: Mapping[str, str]
    params: int
    megatron_params: int
    differences: list[Difference]
    not_expressed: Mapping[str, object]
    pax_only: Mapping[str, object]

    def _lines(self) -> list[list[Word]]:
        extra: list[list[Word]] = [[*self.extra]] if self.extra else []
        return [*_options(self.torchrun), [self.program], *_options(self.flags), *extra]

    @property
    def command(self) -> list[str]:
        """The command's words. If the environment names the node, they are those of node 0."""
        return ["torchrun", *(str(word) for line in self._lines() for word in line)]

    @property
    def summary(self) -> str:
        """The comment at the top of the script."""
        lines = _comment(
            f"{self.name} for Megatron-LM (megatron-core {VERSION}): {self.megatron_params:,} "
            f"parameters, against {self.params:,} in Pax."
        )
        per_node = [v.variable for v in self.torchrun.values() if isinstance(v, FromEnvironment)]
        where = f" on each of {self.torchrun['nnodes']} nodes" if per_node else ""
        variables = f", with {' and '.join(per_node)} set" if per_node else ""
        lines += _comment(f"Run it{where} in a checkout of Megatron-LM{variables}.")
        lines += ["#", "# What differs from Pax:"]
        for difference in self.differences:
            name = f"{difference.attribute}: " if difference.attribute else ""
            params = f" ({difference.params:+,} parameters)" if difference.params else ""
            lines += _comment(f"{name}{difference.message}{params}", "# - ", "#   ")
        for title, values in (
            ("Not expressed", self.not_expressed),
            ("Not expressed, and of no effect on the results", self.pax_only),
        ):
            lines += ["#", *_comment(f"{title}: {_listed(values)}.", rest="#   ")] if values else []
        return "\n".join(lines)

    @property
    def script(self) -> str:
        variables = [f"export {assignment}" for assignment in shell.assignments(self.environment)]
        words = (" ".join(map(_in_shell, line)) for line in self._lines())
        command = " \\\n  ".join(["exec torchrun", *words])
        return "\n".join(["#!/usr/bin/env bash", self.summary, "", *variables, command, ""])

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "command": self.command,
            "environment": self.environment,
            "params": self.params,
            "megatron_params": self.megatron_params,
            "differences": [dataclasses.asdict(difference) for difference in self.differences],
            "not_expressed": self.not_expressed,
            "pax_only": self.pax_only,
        }


def _require_exportable(spec: Spec, seq_len: int | None) -> None:
    if not spec.has(Trait.TRANSFORMER):
        raise InputError(
            f"{spec.name} is not one of the transformers, and pretrain_gpt.py trains nothing else. "
            "Try C4SpmdGpt3Tiny."
        )
    if spec.epochs:
        raise InputError(
            f"The steps of NUM_TRAIN_EPOCHS depend on the data. Add --set {STEPS}=N for Megatron."
        )
    if not seq_len:
        raise InputError(f"{spec.name} has input of an unknown length. Set MAX_SEQ_LEN.")


def _torchrun(cluster: Cluster, choices: Choices) -> dict[str, object]:
    if (choices.node_rank or 0) >= cluster.nodes:
        raise InputError(f"--node-rank counts from 0, and there are {cluster.nodes} node(s).")

    def chosen(value: object, variable: str, default: str) -> object:
        if value is not None:
            return value
        return default if cluster.nodes == 1 else FromEnvironment(variable, default)

    return {
        "nproc_per_node": cluster.per_node,
        "nnodes": cluster.nodes,
        "node_rank": chosen(choices.node_rank, "NODE_RANK", "0"),
        "master_addr": chosen(choices.master_addr, "MASTER_ADDR", "localhost"),
        "master_port": choices.master_port,
    }


def _add_the_rest(t: Translation) -> int:
    """What no single flag shows. Returns Megatron's count of parameters."""
    get = t.spec.attributes.get
    if (t.spec.has(Trait.OWN_INPUT) or get("TRAIN_MIXTURE")) and t.read("PACKED_INPUT"):
        t.differ("PACKED_INPUT", "Attention crosses the documents of a sequence.")
    params = model.implied_params(t.flags)
    unexplained = params - t.figures.params - sum(d.params for d in t.differences)
    if t.spec.has(Trait.CUSTOM):
        why = (
            "It is built on Pax's classes or has code of its own. Its mesh, batch and schedule "
            "come from its real config, and the rest from its attributes alone."
        )
        if t.spec.built and t.spec.built.unmodelled:
            why += f" The script leaves out that it has {t.spec.built.unmodelled}."
        t.differ(None, why, unexplained)
    elif unexplained:
        t.differ(None, "The attributes that are not expressed change the model.", unexplained)
    if t.choices.failslow_aware:
        t.differ(None, "Only Greyhound's fork has --failslow-aware. It may lack newer flags here.")
    if t.choices.extra:
        t.differ(None, "The arguments after -- come last and win. Nothing here allows for them.")
    return params


def _refuse_other_models(spec: Spec, figures: Figures) -> None:
    """Refuses a model's optional attributes and the named axes, for which no flag is written."""
    rows = {n: row for n, row in ATTRIBUTES.items() if row.is_optional and row.group == "Model"}
    lost = {n: v for n, v in vars(spec.values).items() if n in rows and not is_left_alone(n, v)}
    if lost:
        raise InputError(
            f"The script for Megatron cannot express {_listed(lost)}, so it would train another "
            f"model than {spec.name}. To export that one, add "
            + " ".join(f"--set {name}={rows[name].default}" for name in lost)
        )
    if figures.mesh and (axes := [a for a in ("expert", "sequence") if a in figures.mesh.axes]):
        raise InputError(
            f"The script for Megatron cannot express the {axes[0]} axis of ICI_MESH_SHAPE. "
            "Move its devices to the data axis."
        )


def export(examined: CheckedExperiment, choices: Choices) -> Export:
    """Translates an experiment in which `check` finds no error."""
    spec, figures = examined.spec, examined.require_figures()
    _require_exportable(spec, figures.seq_len)
    _refuse_other_models(spec, figures)
    t = Translation(spec, figures, choices)
    model.add_dimensions(t)
    cluster, replicas = add_layout(t)
    model.add_layers(t)
    optimizer.add_schedule(t)
    optimizer.add_optimizer(t)
    run.add_data(t)
    run.add_validation(t, replicas)
    run.add_run(t)
    params = _add_the_rest(t)
    unread = {name: value for name, value in t.unread().items() if not is_left_alone(name, value)}
    return Export(
        name=spec.name,
        torchrun=_torchrun(cluster, choices),
        program=choices.script,
        flags=t.flags,
        extra=choices.extra,
        environment=t.environment,
        params=figures.params,
        megatron_params=params,
        differences=t.differences,
        not_expressed={name: value for name, value in unread.items() if name not in _PAX_ONLY},
        pax_only={name: value for name, value in unread.items() if name in _PAX_ONLY},
    )
