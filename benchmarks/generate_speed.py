"""Times the 20th and the 200th token of `generate`. With a cache they cost about the same.

    python benchmarks/generate_speed.py runs/gpt2

Each comes from a text of its own that ends soon after it, so the 20th has a small cache too.
"""

import itertools
import statistics
import time
from typing import Any
from unittest import mock

import click

import paxml_exps as px

TOKENS, AROUND = (20, 200), 10


@click.command(help=__doc__)
@click.argument("folder")
@click.option("--rounds", default=3, show_default=True)
def main(folder: str, rounds: int) -> None:
    run = px.open_run(folder)
    import jax

    from paxml_exps.modeling.sampler import Sampler

    times, choose = list[float](), Sampler.__call__

    def timed(*arguments: Any, **named: Any) -> Any:
        chosen = choose(*arguments, **named)
        jax.debug.callback(lambda _: times.append(time.perf_counter()), chosen.new_ids)
        return chosen

    seconds = {token: list[float]() for token in TOKENS}
    with mock.patch.object(Sampler, "__call__", timed):
        for _, token in itertools.product(range(rounds), TOKENS):
            times.clear()
            text = run.generate("The lighthouse keeper", max_tokens=token + AROUND, temperature=0)
            if text.ended_by != "max_tokens":
                raise click.ClickException(
                    f"The text was ended by {text.ended_by}. Try another run."
                )
            seconds[token] += [b - a for a, b in itertools.pairwise(times[token - AROUND :])]
    early, late = (statistics.median(seconds[token]) for token in TOKENS)
    print(f"Token 20: {1000 * early:.1f} ms. Token 200: {1000 * late:.1f} ms.")
    print(f"Ratio: {late / early:.2f}")


if __name__ == "__main__":
    main()
