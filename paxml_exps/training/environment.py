"""Environment variables that our entry points set before JAX and TensorFlow load."""

import glob
import os


def on_tpu_vm() -> bool:
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def keep_off_metadata_server(*paths: object) -> None:
    """TensorFlow and libtpu ask it by default, which stalls on any other machine."""
    if on_tpu_vm():
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    given = (*paths, os.environ.get("PAXML_EXPS_DATA"), os.environ.get("PAXML_EXPS_TOKENIZER"))
    if not any("gs://" in str(path) for path in given):
        os.environ.setdefault("NO_GCE_CHECK", "true")
