"""What our entry points set before JAX and TensorFlow load."""

import atexit
import functools
import gc
import glob
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paxml_exps.catalog import inputs
from paxml_exps.storage import retrying
from paxml_exps.storage.cloud import credentials
from paxml_exps.storage.cloud.credentials import CHECK_OFF_BY_US

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def collect_garbage_seldom() -> None:
    """Pax's libraries make millions of objects, which Python would search again and again."""
    gc.set_threshold(100_000, 20, 100)


def with_roomy_stack(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Speeds up a function that traces a model, whose calls are hundreds of frames deep.

    Python maps memory for frames in pieces of 16 KiB, and unmaps each as soon as it is empty. For
    one huge frame it maps a piece of 1 MiB, in whose other half all deeper frames then fit.
    """

    @functools.wraps(function)
    def roomy(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        return function(*arguments, **named)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=1 << 16)  # type: ignore[attr-defined]
    return roomy


def exit_without_collecting() -> None:
    """Python's last search for garbage takes a fifth of the time of a command that only looks."""
    atexit.register(gc.freeze)


def flags_for_tiny_models(devices: int) -> str:
    """Returns XLA_FLAGS for that many virtual CPU devices, with compilation made quick."""
    flags = [
        f"--xla_force_host_platform_device_count={devices}",
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
    ]
    if sys.version_info[:2] == (3, 11):  # the other versions' JAX would end at an unknown flag
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    return " ".join(flags)


def let_tensorstore_notice_stalls() -> None:
    """TensorStore would wait for ever on a silent connection.

    It reads these variables at its first request.
    """
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
    os.environ.setdefault(
        "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(retrying.SECONDS_OF_SILENCE)
    )


def on_tpu_vm() -> bool:
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def allow_credentials_for(*values: object) -> None:
    """On a cloud VM, the metadata server is what grants access to a bucket that the user names."""
    given = (*values, *map(os.environ.get, inputs.VARIABLES.values()))
    is_needed = CHECK_OFF_BY_US in os.environ and any("gs://" in str(value) for value in given)
    if is_needed and credentials.may_have_metadata_server():
        del os.environ[CHECK_OFF_BY_US]
        os.environ.pop("NO_GCE_CHECK", None)


def keep_off_metadata_server(*paths: object) -> None:
    """TensorFlow and libtpu ask Google Cloud's metadata server, which stalls on other machines."""
    if on_tpu_vm():
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if "NO_GCE_CHECK" not in os.environ:
        os.environ.update({"NO_GCE_CHECK": "true", CHECK_OFF_BY_US: "1"})
    allow_credentials_for(*paths)
