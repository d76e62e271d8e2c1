"""`paxml-exps hf`."""

import shlex
from collections.abc import Callable

import click

from paxml_exps.api import stored
from paxml_exps.cli import options, output
from paxml_exps.cli.progress import Display
from paxml_exps.data.readers.corpus import prepare_command
from paxml_exps.exchange.hf import export_options, new_folder
from paxml_exps.formats import imported
from paxml_exps.lookup.stored_run import StoredRun

_out = click.option(
    "--out", required=True, metavar="DIR", help="A new or empty folder, local or gs://."
)


@click.group("hf")
def command() -> None:
    """Exchange weights with Hugging Face. Neither way needs PyTorch."""


@command.command("import")
@click.argument("model")
@_out
@click.option("--adapter", metavar="DIR", help="A LoRA adapter for it, as PEFT saves one.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit on the hub.")
@click.option("--tokenizer", metavar="FILE", help="In place of the model's own.")
@click.option("--unrolled", is_flag=True, help="Lay it out for USE_REPEATED_LAYER=False.")
@options.as_json
def import_(model: str, out: str, unrolled: bool, as_json: bool, **choices: str | None) -> None:
    """Make a job folder from a model. MODEL is a folder, local or gs://, or a hub name."""
    with Display(quiet=as_json):
        about = stored.import_hf(model, out, unrolled=unrolled, **choices)
    if as_json:
        output.print_json(about)
        return
    folder, tokenizer = shlex.quote(out), f"{out.rstrip('/')}/{about['tokenizer']}"
    what = f"{model} with {about['adapter']}" if "adapter" in about else model
    print(
        f"Imported {what} ({about['model_type']}, {about['params']:,} parameters) into {out}.\n"
        f"  To score it:    paxml-exps eval {folder} --hellaswag\n"
        f"  To train on it: {prepare_command('PATH', tokenizer)}\n"
        f"                  {imported.how_to_train(folder)}"
    )


@command.command("export")
@options.choice_of_run
@_out
@click.option("--adapter", is_flag=True, help="Write LoRA's adapters for PEFT, unmerged.")
@click.option(
    "--dtype",
    type=click.Choice(export_options.DTYPES),
    default=export_options.DTYPE,
    help="Of the tensors. By default float32, or without LoRA that of the imported model.",
)
@click.option(
    "--max-shard-size",
    default=export_options.SHARD_SIZE,
    metavar="SIZE",
    help=f"Of each file of tensors. By default, {export_options.SHARD_SIZE}.",
)
@options.as_json
def export(
    out: str,
    adapter: bool,
    dtype: str,
    max_shard_size: str,
    as_json: bool,
    find: Callable[[], StoredRun],
) -> None:
    """Write a checkpoint as the safetensors, config and tokenizer that transformers loads."""
    new_folder.free_place(out)
    run = find()
    with Display(quiet=as_json):
        done = stored.export_hf(run, out, dtype, max_shard_size, adapter=adapter)
    if as_json:
        output.print_json(done.to_json())
    else:
        what = f"{done.model_type}, {done.params:,} parameters"
        print(f"Exported {'the adapter of ' * adapter}step {done.step:,} ({what}) to {out}.")
