"""`paxml-exps export`."""

from collections.abc import Callable

import click

from paxml_exps.api.megatron import BACKENDS, export_megatron
from paxml_exps.cli import buckets, launch_job, options, output
from paxml_exps.exchange.megatron.translation import Choices
from paxml_exps.lookup.entries import Catalog

_COUNT = click.IntRange(min=1)
_WHOLE = click.IntRange(min=0)


def _word(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is not None and (not value.strip() or value.startswith("-")):
        raise click.BadParameter(f"{value!r} is empty, or would be taken for a flag.")
    if value and "://" in value:
        raise click.BadParameter(f"Megatron takes no URL here, and {value} is one.")
    return value


def _choice(flag: str, text: str, **settings: object) -> options.Decorator:
    """Returns an option for the field of Choices that has its name, and with its default."""
    default = getattr(Choices, flag.partition("/")[0][2:].replace("-", "_"))
    if settings.get("type") in (_COUNT, _WHOLE):
        settings["metavar"] = "N"
    option: Callable[..., options.Decorator] = click.option
    return option(flag, help=text, default=default, show_default=bool(default), **settings)


@click.group("export")
def command() -> None:
    """Write an experiment for another trainer."""


@command.command("megatron")
@click.argument("name")
@click.argument("extra", nargs=-1, metavar="[-- MEGATRON_ARGUMENT...]")
@options.budget
@options.sets
@options.modules
@click.option("--steps", type=_COUNT, metavar="N", help="Stop at step N.")
@click.option(
    "--out",
    metavar="FILE",
    callback=buckets.only_on_disk,
    help="Write the script to this new file.",
)
@click.option(
    "--dry-run", is_flag=True, help="Print the script and write nothing, even with --out."
)
@options.as_json
@_choice("--nproc-per-node", "GPUs a node. By default, up to 8.", type=_COUNT)
@_choice("--nnodes", "With --nproc-per-node, any number; else the mesh's.", type=_COUNT)
@_choice("--node-rank", "By default, $NODE_RANK on several nodes.", type=_WHOLE)
@_choice("--master-addr", "By default, $MASTER_ADDR likewise.", metavar="HOST", callback=_word)
@_choice("--master-port", "Its port.", type=click.IntRange(1, 65535), metavar="PORT")
@_choice("--script", "Megatron's entry point.", metavar="FILE", callback=_word)
@_choice("--tensor-model-parallel-size", "In place of the mdl axis.", type=_COUNT)
@_choice("--pipeline-model-parallel-size", "In place of the stage axis.", type=_COUNT)
@_choice("--micro-batch-size", "Sequences that a replica takes at once.", type=_COUNT)
@_choice("--sequence-parallel/--no-sequence-parallel", "In place of TRAINING_OPTIMIZED_SHARDING.")
@_choice("--fsdp/--no-fsdp", "Shard weights. By default, with a data axis and one stage.")
@_choice("--distributed-backend", "PyTorch's.", type=click.Choice(BACKENDS))
@_choice(
    "--lr-warmup-fraction",
    "Warm up for this share of the schedule instead.",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="SHARE",
    callback=launch_job.finite,
)
@_choice("--fp16", "float16, in place of FPROP_DTYPE.", is_flag=True)
@_choice(
    "--loss-scale",
    "A fixed scale for float16. By default it adapts.",
    type=click.FloatRange(0, min_open=True),
    metavar="SCALE",
    callback=launch_job.finite,
)
@_choice(
    "--failslow-aware",
    "Detect slow ranks; only in Greyhound's fork. Turns FSDP off, which --fsdp restores.",
    is_flag=True,
)
@_choice("--data-path", "Megatron's .bin and .idx. Repeatable.", metavar="PREFIX", multiple=True)
@_choice("--mock-data", "Generated data, as without --data-path.", is_flag=True)
@_choice("--split", "Shares of training, validation and test.", metavar="A,B,C")
@_choice("--vocab-file", "A GPT-2 tokenizer's vocab.json.", metavar="FILE")
@_choice("--merge-file", "Its merges.txt.", metavar="FILE")
@_choice("--eval-iters", "Batches a validation, in place of EVAL_STEPS.", type=_WHOLE)
@_choice("--save", "For checkpoints. By default, checkpoints/NAME.", metavar="DIR")
@_choice("--load", "To resume from. By default, the same.", metavar="DIR")
def megatron(
    name: str,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    steps: int | None,
    out: str | None,
    dry_run: bool,
    as_json: bool,
    **choices: object,
) -> None:
    """Print a script that trains the same model with Megatron-LM, and what differs there."""
    entry = Catalog(modules).find(name).with_options(sets, steps=steps)
    prints = out is None or dry_run
    exported = export_megatron(entry, None if prints else out, choices)
    if as_json:
        output.print_json(exported.to_json())
    else:
        print(exported.script if prints else f"{exported.summary}\n\nWrote {out}\n", end="")
