"""Build hook. The metadata is in pyproject.toml."""

import sys

from setuptools import setup

if sys.version_info < (3, 10):  # noqa: UP036 - an old Python is just who runs this line
    sys.exit(
        "paxml_exps needs Python 3.10 to 3.13. Install one of those, or use Docker: "
        "docker run -it --platform linux/amd64 python:3.12 bash"
    )

setup()
