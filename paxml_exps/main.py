"""`python -m paxml_exps.main`: `paxml.main`, with every flag, and short names for --exp."""

import os
import re
import runpy
import sys

from paxml_exps.catalog import index, names
from paxml_exps.errors import ExpsError
from paxml_exps.planning.compiler_flags import libtpu_variables
from paxml_exps.stack.state import require_pax
from paxml_exps.training.environment import collect_garbage_seldom, keep_off_metadata_server

_NAMING = ("--exp", "-exp", "--fdl_config")


def _full_name(name: str) -> str:
    """A short name means our experiment, even where Pax's own module is loaded too.

    Pax imports any other full name.
    """
    built_in = [spec.path for spec in index.built_in()]
    if "." in name and not any(path.endswith(f".{name}") for path in built_in):
        return name
    return names.resolve(name, users=(), built_in=built_in)


def with_full_name(arguments: list[str]) -> list[str]:
    result = list(arguments)
    for position, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if flag in _NAMING and equals:
            result[position] = f"{flag}={_full_name(value)}"
        elif flag in _NAMING and position + 1 < len(arguments):
            result[position + 1] = _full_name(arguments[position + 1])
    return result


def with_overrides_applied(arguments: list[str]) -> list[str]:
    """Pax reads --fdl.NAME=VALUE only for an experiment that is given as --fdl_config."""
    if not any(argument.startswith(("--fdl.", "--fdl_set")) for argument in arguments):
        return arguments
    if any(argument.startswith("--fdl_config") for argument in arguments):
        return arguments
    return [re.sub(r"^--?exp(?==|$)", "--fdl_config", argument) for argument in arguments]


def main() -> None:
    collect_garbage_seldom()
    try:
        require_pax()
        sys.argv[1:] = with_overrides_applied(with_full_name(sys.argv[1:]))
        keep_off_metadata_server(*sys.argv)
        os.environ.update(libtpu_variables(os.environ))
        from paxml_exps import params
        from paxml_exps.training import hosts, pax_patches

        params.register_all()
        pax_patches.install()
        hosts.limit_the_wait_of_pax()
        runpy.run_module("paxml.main", run_name="__main__", alter_sys=True)
    except ExpsError as problem:
        print(problem.report, file=sys.stderr)
        sys.exit(problem.exit_status)


if __name__ == "__main__":
    main()
