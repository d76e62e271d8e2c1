"""`paxml-exps setup`: fetch the released wheels, edit them, and install the result."""

import contextlib
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from paxml_exps.errors import InputError
from paxml_exps.stack import installer, repack, state, support
from paxml_exps.stack.edits import EDITS
from paxml_exps.stack.state import State
from paxml_exps.stack.upstream import WHEELS


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    import fcntl  # Windows has none, and must still reach the message that says so.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _drop_interrupted_installs(site: Path) -> None:
    """Installers write RECORD last, and refuse to replace a distribution that has none."""
    for upstream in WHEELS:
        for folder in site.glob(f"{upstream.name.replace('-', '_')}-*+exps*.dist-info"):
            if not ((folder / "RECORD").exists() and (folder / "METADATA").exists()):
                shutil.rmtree(folder)


def _install_ported_wheels(say: Callable[[str], None]) -> None:
    with tempfile.TemporaryDirectory(prefix="paxml-exps-") as scratch:
        pins, root = Path(scratch, "pins.txt"), Path(scratch, "released")
        pins.write_text("\n".join(upstream.requirement for upstream in WHEELS))
        say(f"Fetching {', '.join(upstream.name for upstream in WHEELS)}")
        fetch = ("--require-hashes", "--only-binary", ":all:", "--no-compile", "-r", str(pins))
        installer.install(*fetch, "--target", str(root), doing="fetch Pax's wheels")
        say(f"Applying {len(EDITS)} edits for today's JAX")
        repack.apply_edits(root, EDITS)
        wheels = [str(repack.build_wheel(root, upstream, Path(scratch))) for upstream in WHEELS]
        say("Installing")
        installer.install(
            "--force-reinstall", "--compile", *wheels, doing="install the ported wheels"
        )


def set_up(*, force: bool = False, say: Callable[[str], None] = print) -> None:
    """Makes Pax usable on the running Python. Safe to repeat and to interrupt."""
    support.require_supported_system()
    if support.uses_stock_pax():
        state.require_pax()
        say("Nothing to do: Python 3.10 runs Pax as released.")
        return
    site = Path(sysconfig.get_path("purelib"))
    with _one_at_a_time(site):
        _drop_interrupted_installs(site)
        states = {upstream.name: state.state_of(upstream) for upstream in WHEELS}
        foreign = [name for name, found in states.items() if found is State.FOREIGN]
        if foreign and not force:
            raise InputError(
                f"This environment has its own {', '.join(foreign)}, which setup would replace.\n"
                "Use a new virtual environment, or run: paxml-exps setup --force"
            )
        if not force and set(states.values()) == {State.READY}:
            say("Nothing to do: Pax is ready.")
            return
        _install_ported_wheels(say)
    say("Pax is ready. Try: paxml-exps run C4SpmdGpt3Tiny --data demo --job-dir runs/demo")
