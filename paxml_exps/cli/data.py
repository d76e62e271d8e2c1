"""`paxml-exps data`."""

import contextlib
import itertools
import logging
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from paxml_exps.api.stores import inspecting, preparing
from paxml_exps.api.stores.inspecting import Store, StoreContents
from paxml_exps.cli import options, output
from paxml_exps.errors import StoppedError

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal to draw a bar in
_AS_ASKED = "Default: as the tokenizer's config asks."


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " * (record.levelno >= logging.WARNING)
        print(f"{prefix}{record.getMessage()}", file=sys.stderr)


@contextlib.contextmanager
def _messages() -> Iterator[None]:
    logger, handler = logging.getLogger("paxml_exps"), _Messages()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # TensorFlow's handler would say it all again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


@contextlib.contextmanager
def _progress(verb: str) -> Iterator[Callable[..., None]]:
    """Yields a function of the bytes done, the bytes in all, and perhaps the tokens so far."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    bar = progress.Progress(
        *(progress.BarColumn(), progress.TaskProgressColumn(), progress.TransferSpeedColumn()),
        *(progress.TimeRemainingColumn(), progress.TextColumn("{task.description}")),
        console=console,
        transient=True,
    )
    task, printed_at = bar.add_task(verb, total=None), time.monotonic()

    def advance(done: int, total: int, tokens: int | None = None) -> None:
        nonlocal printed_at
        text = verb if tokens is None else f"{verb}, {output.count(tokens)} tokens"
        bar.update(task, completed=done, total=total, description=text)
        if not console.is_terminal and time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            print(f"{done / max(total, 1):.0%} {text}", file=sys.stderr)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError("Interrupted. The same command goes on from here.") from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _print_chat_counts(store: Store, chats: inspecting.Chats) -> None:
    kind = "pairs" if chats.are_pairs else "chats"
    ends = ", ".join(f"{end.text} ({end.trained:,} trained)" for end in chats.end_tokens)
    print(f"Token store {store.path}: {store.bytes / 1e6:,.1f} MB of {kind}")
    print(f"Tokenizer: {store.tokenizer.name}, {store.tokenizer.pieces:,} pieces")
    print(f"Template: {chats.template_sha256[:12]}, whose answers end with {ends}\n")
    rows = [
        (name, *(f"{n:,}" for n in counts), f"{trained / max(split.tokens, 1):.1%}")
        for name, split in (("train", store.train), ("validation", store.validation))
        for trained in [split.trained_tokens or 0]
        for counts in [(split.documents, split.empty_texts, split.tokens, trained)]
    ]
    columns = "Split", kind.title(), "Left out", "Tokens", "Trained", "Share trained"
    output.print_table(columns, rows, right=range(1, 6))


def _visible(text: str) -> str:
    """Spells out control characters, with which a row could hide text or command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _print_example(title: str, passages: list[inspecting.Passage]) -> None:
    sides = [[*side] for _, side in itertools.groupby(passages, lambda each: each.is_rejected)]
    for side, name in zip(sides, [", chosen", ", rejected"] if sides[1:] else [""], strict=True):
        print(f"\n{title}{name}. The trained tokens are between [[ and ]]:")
        texts = ((_visible(each.text), each.is_trained) for each in side)
        shown = (click.style(f"[[{text}]]", "green") if trains else text for text, trains in texts)
        click.echo("".join(shown).rstrip("\n"))


def _print_counts(store: Store) -> None:
    if store.chats:
        _print_chat_counts(store, store.chats)
        return
    tokenizer = store.tokenizer
    eos = "no EOS" if tokenizer.eos_id is None else f"EOS {tokenizer.eos_id}"
    added = {"BOS before": store.bos_before_documents, "EOS after": store.eos_after_documents}
    between = " and ".join(said for said, is_added in added.items() if is_added)
    between = f"{between} each document" if between else "no separators added"
    eos = f"BOS {tokenizer.bos_id}, {eos}" if store.bos_before_documents else eos
    print(f"Token store {store.path}: {store.bytes / 1e6:,.1f} MB, {between}")
    print(f"Tokenizer: {tokenizer.name}, {tokenizer.pieces:,} pieces, {eos}\n")
    rows = [
        (name, f"{split.documents:,}", f"{split.tokens:,}", f"{split.empty_texts:,}")
        for name, split in (("train", store.train), ("validation", store.validation))
    ]
    output.print_table(("Split", "Documents", "Tokens", "Empty, left out"), rows, right=(1, 2, 3))


def _print_contents(store: StoreContents) -> None:
    splits = {"train": store.train, "validation": store.validation}
    lengths = {name: split.lengths for name, split in splits.items() if split.lengths}
    rows = [(name, *(f"{n:,}" for n in found.values())) for name, found in lengths.items()]
    print()
    unit = "an example" if store.chats else "a document"
    output.print_table((f"Tokens {unit}", *lengths["train"]), rows, right=range(1, 6))
    for name, split in splits.items():
        for sample in split.samples:
            if sample.passages:
                _print_example(f"{name}, example {sample.document:,}", sample.passages)
            else:
                print(f"\n{name}, document {sample.document:,}: {sample.text!r}")
    if not store.chats:
        _print_window(store.window)
    print(f"\nThe checksums {'hold' if store.verified else 'were not verified'}.")


def _print_window(window: inspecting.Window) -> None:
    print("\nTraining tokens as the model sees them. Each document begins a line:")
    edges = sorted({0, *window.document_starts, len(window.ids)})
    for start, stop in itertools.pairwise(edges):
        pairs = zip(window.ids[start:stop], window.tokens[start:stop], strict=True)
        begun = "" if start in window.document_starts else "... "
        print(f"  {begun}" + " ".join(f"{number}:{token!r}" for number, token in pairs))


@click.group("data")
def command() -> None:
    """Build and describe a token store."""


@command.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", required=True, metavar="DIR", help="The store's folder, local or gs://.")
@click.option(
    "--tokenizer",
    metavar="FILE",
    help="A SentencePiece model, a tokenizer.json, a model's folder, or t5.",
)
@click.option(
    "--train-tokenizer",
    type=click.IntRange(min=1),
    metavar="PIECES",
    help="Train a SentencePiece tokenizer on the corpus instead.",
)
@click.option("--validation", multiple=True, metavar="PATH", help="Validation data. Repeatable.")
@click.option(
    "--validation-share",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.0,
    metavar="FRACTION",
    help="Hold out this share of the documents instead.",
)
@click.option("--bos/--no-bos", default=None, help=f"Put BOS before each document. {_AS_ASKED}")
@click.option("--eos/--no-eos", default=None, help=f"Put EOS after each document. {_AS_ASKED}")
@click.option("--bos-token", metavar="TOKEN", help="Which token is BOS, if that is not plain.")
@click.option("--eos-token", metavar="TOKEN", help="Which token is EOS, if that is not plain.")
@click.option("--text-field", default="text", show_default=True, metavar="NAME")
@click.option(
    "--text-unit",
    type=click.Choice(preparing.TEXT_UNITS),
    default="line",
    show_default=True,
    help="What one document is in plain text.",
)
@click.option(
    "--token-type",
    type=click.Choice(preparing.TOKEN_TYPES),
    metavar="TYPE",
    help="Of the ids in token files without a header or index: uint8, uint16, int32 and so on.",
)
@click.option("--chats", is_flag=True, help="Read rows as chats, even if they have the text field.")
@click.option(
    "--chat-template",
    metavar="FILE",
    help="In place of the model's own: a file of Jinja, a model's folder, or plain.",
)
@click.option(
    "--max-length",
    type=click.IntRange(min=1),
    metavar="TOKENS",
    help="Leave out longer chats, and count them. None is ever cut.",
)
@click.option(
    "--skip-refused", is_flag=True, help="Leave out chats that would be refused, and count them."
)
@click.option(
    "--workers",
    type=click.IntRange(1, preparing.MOST_WORKERS),
    metavar="N",
    help="Processes that tokenize. Default: one for each core.",
)
@click.option(
    "--threads",
    type=click.IntRange(1, preparing.MOST_THREADS),
    metavar="N",
    help="For each worker. Without --workers, there is then one worker.",
)
@click.option("--ray", metavar="ADDRESS", help="Work on this Ray cluster: HOST:PORT, or auto.")
@click.option(
    "--overwrite", is_flag=True, help="Replace a store in DIR, once the new one is whole."
)
@options.as_json
def prepare(paths: tuple[str, ...], out: str, as_json: bool, **flags: Any) -> None:
    """Tokenize text or chats, in files or hf:// datasets, for --data. Run it again to resume."""
    with _resumable(), _messages(), _progress("tokenizing") as progress:
        store = preparing.prepare_data(*paths, out=out, progress=progress, **flags)
    if as_json:
        output.print_json(store.to_json())
    else:
        _print_counts(store)
        print(f"\nTo train on it, pass --data {shlex.quote(out)}")


@command.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--samples",
    type=click.IntRange(min=0),
    default=2,
    show_default=True,
    metavar="N",
    help="Documents to decode from each split.",
)
@click.option(
    "--window",
    type=click.IntRange(1, inspecting.LONGEST_WINDOW),
    default=32,
    show_default=True,
    metavar="N",
    help="Training tokens to show as the model sees them.",
)
@click.option("--verify/--no-verify", default=True, help="Read all of it for its checksums.")
@options.as_json
def inspect(folder: str, samples: int, window: int, verify: bool, as_json: bool) -> None:
    """Show a store's counts, lengths and samples. Exits 1 if a checksum fails."""
    with _progress("verifying") as progress:
        store = inspecting.inspect_data(
            folder, samples=samples, window=window, verify=verify, progress=progress
        )
    if as_json:
        output.print_json(store.to_json())
    else:
        _print_counts(store)
        _print_contents(store)
        for text in store.notes:
            output.note(text)


@command.command("add-checksums")
@click.argument("folder", metavar="DIR")
def add_checksums(folder: str) -> None:
    """Add block checksums to a store of an earlier release, so that runs start sooner on it."""
    with _resumable(), _progress("reading") as progress:
        size = inspecting.add_checksums(folder, progress=progress)
    print(f"Every shard of {folder} has block checksums. {size / 1e6:,.1f} MB were read for them.")
