"""`paxml-exps smoke`."""

import click

from paxml_exps.api import smoking
from paxml_exps.catalog import miniature
from paxml_exps.catalog.overrides import Data
from paxml_exps.cli import options, output


def _describe(mini: smoking.Miniature) -> None:
    before, after = mini.original.require_figures(), mini.small.require_figures()
    rows = [(name, str(old), str(new)) for name, (old, new) in mini.changes.items()]
    output.print_table(("Attribute", "Original", "Miniature"), rows)
    print(f"\nParameters go from {output.count(before.params)} to {output.count(after.params)}.")
    if before.global_batch != after.global_batch:
        print(f"The global batch goes from {before.global_batch} to {after.global_batch}.")
    was = before.schedule
    instead = f", not {was.peak:g} after {was.warmup_steps}" if was else ""
    print(
        f"The rate is {miniature.LEARNING_RATE} ({miniature.SGD_RATE} for SGD) after "
        f"{miniature.WARMUP} steps of warm-up{instead}."
        f"\nLooking for leaks, training {miniature.STEPS} steps, then restoring the checkpoint ...",
        flush=True,
    )


def _leaks(found: smoking.Smoke) -> str:
    if found.unchecked is not None:
        return f"\n  {found.unchecked}"
    if not (kinds := " or ".join(found.independent_of or ()).replace("_", " ")):
        return "\n  It declares every kind of dependence, so no leak was looked for."
    but = f", except as declared ({'; '.join(found.declared)})" if found.declared else ""
    return f"\n  No output depends on {kinds}{but}."


def _verdict(found: smoking.Smoke) -> str:
    if not found.passed:
        return f"FAILED {found.name}: {found.error}"
    if found.same_as:
        return f"passed {found.name}: the same miniature as {found.same_as}"
    return (
        f"passed {found.name}: {found.measure} {found.first_loss:.3f} -> {found.last_loss:.3f}, "
        f"saved and restored, on {found.devices} CPU device(s) in {found.seconds:.0f} s"
    ) + _leaks(found)


@click.command("smoke")
@options.name_or_all
@options.data
@options.tokenizer
@options.budget
@options.sets
@options.modules
@options.as_json
def command(
    name: str | None,
    everything: bool,
    data: Data | None,
    tokenizer: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Train a miniature on virtual CPU devices. Exits 1 unless its loss falls and it restores."""
    from paxml_exps.stack.state import require_pax

    require_pax()
    entries = options.chosen_entries(name, everything, modules, sets, data, tokenizer)

    def report(record: smoking.Smoke) -> None:
        if not as_json:
            print(_verdict(record), flush=True)

    if everything:
        records = smoking.smoke_all(entries, report)
    else:
        records = [smoking.smoke(entries[0], (lambda _: None) if as_json else _describe)]
        report(records[0])
    failed = sum(not record.passed for record in records)
    if as_json:
        printed = [record.to_json() for record in records]
        output.print_json(printed if everything else printed[0])
    elif everything:
        print(f"{len(records) - failed} of {len(records)} experiments passed.")
    if failed:
        raise SystemExit(1)
