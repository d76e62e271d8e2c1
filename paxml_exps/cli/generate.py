"""`paxml-exps generate`."""

import functools
from collections.abc import Callable, Sequence

import click

from paxml_exps.api import generating
from paxml_exps.cli import options, output
from paxml_exps.cli.progress import Display
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import StoredRun
from paxml_exps.training.evaluation.sampling import Prompt, Sampling


def _ids(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise InputError(f"--ids takes whole numbers, such as 5,17,9, not {text!r}.") from None


def sampling_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets these options as `sampling`. One without a --chat is always a chat."""

    @click.option(
        "--max-tokens", type=int, metavar="N", help="The most new tokens: 64, or in a chat 512."
    )
    @click.option("--temperature", default=Sampling.temperature, metavar="T", help="0 is greedy.")
    @click.option("--top-k", type=int, metavar="K", help="Draw only from the K likeliest tokens.")
    @click.option(
        "--top-p", type=float, metavar="P", help="Draw only from the likeliest that add up to P."
    )
    @click.option("--seed", default=Sampling.seed, metavar="N", help="Another gives other samples.")
    @click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeatable.")
    @functools.wraps(command)
    def gathering(
        *,
        max_tokens: int | None,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int,
        stop: tuple[str, ...],
        **rest: object,
    ) -> None:
        most = Sampling.tokens(max_tokens, chat=bool(rest.get("chat", True)))
        command(sampling=Sampling(most, temperature, top_k, top_p, seed, stop), **rest)

    return gathering


@click.command("generate", context_settings={"show_default": True})
@options.choice_of_run
@click.option("--prompt", "prompts", multiple=True, metavar="TEXT", help="Repeatable.")
@click.option("--ids", multiple=True, metavar="A,B", help="A prompt as token ids. Repeatable.")
@click.option("--chat", is_flag=True, help="Answer each prompt through the run's chat template.")
@click.option("--system", metavar="TEXT", help="A system message, for --chat.")
@sampling_options
@options.as_json
def command(
    prompts: Sequence[str],
    ids: Sequence[str],
    chat: bool,
    system: str | None,
    sampling: Sampling,
    as_json: bool,
    find: Callable[[], StoredRun],
) -> None:
    """Continue prompts with a checkpoint. Without a prompt, it begins a document."""
    given: list[Prompt] = [*prompts, *map(_ids, ids)]
    with Display(quiet=True):
        result = generating.generate(find(), given, sampling, chat=chat, system=system)
    if as_json:
        output.print_json(result.to_json())
        return
    for number, sample in enumerate(result.samples, 1):
        if len(result.samples) > 1:
            click.echo(f"--- {number} ---")
        click.echo(sample.text if chat else sample.prompt + sample.text)
