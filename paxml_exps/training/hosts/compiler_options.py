"""Choosing the compiler's options for the attached TPUs, on all hosts alike."""

import inspect
import logging
import os
from collections.abc import Mapping

import jax
import numpy as np

from paxml_exps import secrecy
from paxml_exps.catalog.attributes.run import SPLIT_GENERATOR
from paxml_exps.catalog.spec import Spec
from paxml_exps.modeling.target_chip import GENERATIONS
from paxml_exps.planning import compiler_flags
from paxml_exps.training import hosts
from paxml_exps.training.tracking import hardware_facts

_log = logging.getLogger(__name__)


def device_kind() -> str:
    return str(jax.devices()[0].device_kind)


def on_tpu() -> bool:
    return device_kind().startswith("TPU")


def _refusal(options: Mapping[str, str], device: jax.Device) -> str | None:
    """Compiles a trivial program with these options, and returns the compiler's objection."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    shape = jax.ShapeDtypeStruct((), np.float32, sharding=sharding)
    lowered = jax.jit(lambda x: x + 1).lower(shape)
    try:
        lowered.compile(dict(options))
    except (RuntimeError, ValueError) as problem:
        return str(problem).partition("\n")[0][:300]
    return None


def refusals(options: Mapping[str, str], device: jax.Device) -> dict[str, str]:
    """Returns the options that this device's compiler refuses, each with its reason."""
    if not options or _refusal(options, device) is None:
        return {}
    if _refusal({}, device):  # then no option is to blame
        return {}
    taken, refused = dict[str, str](), {}
    for name, value in options.items():
        if (said := _refusal(taken | {name: value}, device)) is None:
            taken[name] = value
        else:
            refused[name] = said
    return refused


def _taken_by_all(options: Mapping[str, str]) -> dict[str, str]:
    """Hosts that compiled a step with different options could wait for each other for ever."""
    refused, taken = refusals(options, jax.local_devices()[0]), {}
    by_option = hosts.gather([name in refused for name in options]).T
    for (name, value), by_host in zip(options.items(), by_option, strict=True):
        if by_host.any():
            why = refused.get(name) or f"The compiler of host {by_host.argmax()} refuses it."
            _log.warning("The compiler option %s=%s is left out. %s", name, value, why)
        else:
            taken[name] = value
    return taken


def _jit_takes_options() -> bool:
    return "compiler_options" in inspect.signature(jax.jit).parameters


def _choose(spec: Spec) -> dict[str, str]:
    if not _jit_takes_options():
        _log.warning(
            "JAX %s takes no compiler options, so steps may be much slower. Use Python 3.11 or "
            "later, or put the options into %s.",
            jax.__version__,
            compiler_flags.VARIABLE,
        )
        return {}
    where = GENERATIONS.get(device_kind()), hardware_facts.slices(jax.devices())
    wanted = hosts.from_first(lambda: compiler_flags.options_on(*where, spec))
    return _taken_by_all(wanted) if wanted else {}


def for_attached_tpus(spec: Spec) -> dict[str, str]:
    """Returns the options that all hosts' compilers take. All must call this at the same point."""
    given = compiler_flags.flags_in(os.environ)
    for name in sorted(given.keys() & (spec.values.TPU_COMPILER_OPTIONS or {})):
        _log.warning("%s overrules TPU_COMPILER_OPTIONS on %s.", compiler_flags.VARIABLE, name)
    options = _choose(spec)
    _log.info("The compiler's options are %s.", found := in_effect(options))
    if SPLIT_GENERATOR not in found:  # plain `paxml.main` starts libtpu before it imports a class
        _log.warning(
            "%s lacks %s, so making the first weights may need more memory than `compile` found. "
            "Export it before the start, or use `python -m paxml_exps.main`.",
            compiler_flags.VARIABLE,
            compiler_flags.GENERATOR_FLAG,
        )
    return options


def in_effect(options: Mapping[str, str]) -> dict[str, str]:
    """Adds the options that libtpu read as it loaded, for the run's record."""
    together = compiler_flags.flags_in(os.environ) | dict(options)
    return {name: secrecy.scrubbed(value) for name, value in sorted(together.items())}
