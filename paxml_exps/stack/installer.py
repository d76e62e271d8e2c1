"""The environment's own installer, so that its index and certificates apply."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from paxml_exps.errors import ExpsError, InputError


def _made_by_uv() -> bool:
    config = Path(sys.prefix, "pyvenv.cfg")
    return config.exists() and "\nuv = " in config.read_text(encoding="utf-8")


def install_command() -> list[str]:
    """Returns `pip install` or `uv pip install`, aimed at the running Python."""
    has_pip = importlib.util.find_spec("pip") is not None
    uv = shutil.which(os.environ.get("UV", "uv")) or shutil.which("uv", path=f"{sys.prefix}/bin")
    if uv and (_made_by_uv() or not has_pip):
        return [uv, "pip", "install", "--python", sys.executable]
    if has_pip:
        return [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    raise InputError(
        "This environment has no pip, and uv is not on PATH. "
        f"Put uv on PATH, or run: {sys.executable} -m ensurepip"
    )


def install(*arguments: str, doing: str) -> None:
    """Installs without dependencies. `doing` completes "Could not ..." if that fails."""
    command = [*install_command(), "--no-deps", *arguments]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if result.returncode:
        said = "\n".join(f"  {line}" for line in result.stdout.strip().splitlines()[-6:])
        raise ExpsError(
            f"Could not {doing}. The installer said:\n{said}\n"
            "Mend that and run `paxml-exps setup` again."
        )
