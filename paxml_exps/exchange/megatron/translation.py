"""An experiment on its way to Megatron's flags, with an account of what is left behind."""

import dataclasses
from typing import Any

from paxml_exps.catalog import shape
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Setting, Spec


@dataclasses.dataclass(frozen=True)
class Choices:
    """What an experiment does not say. None: derive it."""

    nproc_per_node: int | None = None
    nnodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int = 29500
    script: str = "pretrain_gpt.py"

    tensor_model_parallel_size: int | None = None
    pipeline_model_parallel_size: int | None = None
    micro_batch_size: int | None = None
    sequence_parallel: bool | None = None
    fsdp: bool | None = None
    distributed_backend: str = "nccl"

    lr_warmup_fraction: float | None = None
    fp16: bool = False
    loss_scale: float | None = None
    failslow_aware: bool = False

    data_path: tuple[str, ...] = ()
    mock_data: bool = False
    split: str = "969,30,1"
    vocab_file: str | None = None
    merge_file: str | None = None

    eval_iters: int | None = None
    save: str | None = None
    load: str | None = None
    extra: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Difference:
    attribute: str | None
    message: str
    params: int = 0  # how many more parameters Megatron's model has for it


class Translation:
    """An attribute that nobody has read or accounted for is reported as not expressed."""

    def __init__(self, spec: Spec, figures: Figures, choices: Choices) -> None:
        self.spec, self.figures, self.choices = spec, figures, choices
        self.flags: dict[str, Any] = {}
        self.environment: dict[str, str] = {}
        self.differences: list[Difference] = []
        self._values = vars(spec.values)
        self._unread = set(spec.settings)
        self._exported = spec  # with every replacement so far

    def read(self, name: str, default: object = None) -> Any:
        """The caller expresses the attribute, or says how the result differs."""
        self._unread.discard(name)
        return self._values.get(name, default)

    def read_or(self, name: str, default: object) -> Any:
        """Reads an attribute whose None stands for a default."""
        value = self.read(name)
        return default if value is None else value

    def covered(self, *names: str) -> None:
        """Ticks off attributes that the figures hold, or that do nothing in this experiment."""
        self._unread.difference_update(names)

    def unread(self) -> dict[str, object]:
        return {name: self.spec.attributes[name] for name in sorted(self._unread)}

    def differ(self, attribute: str | None, message: str, params: int = 0) -> None:
        self.differences.append(Difference(attribute, message, params))

    def replace(self, attribute: str, message: str, **values: object) -> None:
        """Megatron gets the model that has these attributes instead."""
        before = self._exported
        changed = {name: Setting(value, "") for name, value in values.items()}
        self._exported = dataclasses.replace(before, settings={**before.settings, **changed})
        more = shape.count_params(self._exported) - shape.count_params(before)
        self.differ(attribute, message, more)
