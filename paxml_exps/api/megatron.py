"""Writing an experiment as a script for Megatron-LM."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from paxml_exps import notes
from paxml_exps.api import checking
from paxml_exps.api.arguments import require_choice, require_on_disk, require_range
from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog import names
from paxml_exps.catalog.checks import precision
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron.command import Export, export
from paxml_exps.exchange.megatron.translation import Choices
from paxml_exps.lookup.entries import Entry

BACKENDS = ("nccl", "gloo")
_COUNTS = (
    *("nproc_per_node", "nnodes", "micro_batch_size"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MegatronExport(Result, Export):
    """Its `script` is what the command prints."""

    def to_json(self) -> dict[str, object]:
        return Export.to_json(self)


def _choices(given: Mapping[str, object]) -> Choices:
    known = [field.name for field in dataclasses.fields(Choices)]
    for name in sorted(given.keys() - known):
        raise InputError(f"The export has no option {name}.{names.did_you_mean(name, known)}")
    try:
        choices = msgspec.convert(given, Choices)
    except msgspec.ValidationError as problem:
        raise InputError(f"An option of the export has the wrong type: {problem}") from None
    for name in _COUNTS:
        require_range(name, getattr(choices, name), 1)
    require_range("node_rank", choices.node_rank, 0)
    require_range("eval_iters", choices.eval_iters, 0)
    require_range("master_port", choices.master_port, 1, 65535)
    require_choice("distributed_backend", choices.distributed_backend, BACKENDS)
    if not 0 <= (choices.lr_warmup_fraction or 0) < 1:
        raise InputError("lr_warmup_fraction is from 0 to below 1.")
    if choices.loss_scale is not None and not 0 < choices.loss_scale < math.inf:
        raise InputError("loss_scale is a finite number above 0.")
    if choices.extra and not choices.extra[0].startswith("--"):
        raise InputError(f"Give one NAME. Megatron's own flags follow --, not {choices.extra[0]}.")
    return choices


def _write(script: str, out: str) -> None:
    path = Path(os.path.expanduser(out))
    try:
        with path.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(script)
        path.chmod(path.stat().st_mode | 0o111)
    except FileExistsError:
        raise InputError(f"{out} exists already. Remove it, or name another --out.") from None
    except OSError as problem:
        raise InputError(f"Cannot write {out}: {problem.strerror}.") from None


@with_notes
def export_megatron(entry: Entry, out: str | None, options: Mapping[str, object]) -> MegatronExport:
    """Writes the script to the new file `out`, if one is named."""
    require_on_disk("--out", out)
    choices, examined = _choices(options), entry.examine()
    only_in_pax = list(precision.activations(examined.spec))  # Megatron scales a float16 loss
    checking.report(each for each in examined.findings if each not in only_in_pax)
    for change in entry.consequences():
        notes.note(change)
    exported = export(examined, choices)
    if out is not None:
        _write(exported.script, out)
    return MegatronExport(**vars(exported))
