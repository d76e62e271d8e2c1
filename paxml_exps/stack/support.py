"""Which systems can run Pax."""

import platform
import sys

from paxml_exps.errors import InputError

STOCK_PYTHON = (3, 10)
PORTED_PYTHONS = ((3, 11), (3, 12), (3, 13))


def python_version() -> tuple[int, int]:
    return sys.version_info[:2]


def uses_stock_pax() -> bool:
    """Says whether Pax's released wheels install here as ordinary dependencies."""
    return python_version() == STOCK_PYTHON


def require_supported_system() -> None:
    system, machine, python = platform.system(), platform.machine(), python_version()
    if (system, machine) == ("Linux", "x86_64") and python in (STOCK_PYTHON, *PORTED_PYTHONS):
        return
    name = "macOS" if system == "Darwin" else system
    raise InputError(
        "Pax runs on x86-64 Linux with Python 3.10 to 3.13, and this is "
        f"{name} ({machine}) with Python {python[0]}.{python[1]}.\n"
        "Use Docker, and install this package inside it:\n"
        '  docker run -it --platform linux/amd64 -v "$PWD:/src" -w /src python:3.12 bash'
    )
