"""Turning released wheels, unpacked in a folder, into ported ones."""

import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from paxml_exps.errors import ExpsError
from paxml_exps.stack.edits import STAMP_FILE, Edit, stamp
from paxml_exps.stack.upstream import Upstream

# Installers add the others. Entry points go too: t5's need packages that are not installed.
_KEPT_METADATA = re.compile(r"WHEEL|top_level\.txt|(licenses/.*)|LICENSE.*|AUTHORS.*")


def apply_edits(root: Path, edits: Iterable[Edit]) -> None:
    """Edits the files under `root`. An edit that finds nothing to change is an error."""
    for edit in edits:
        for pattern in edit.files:
            sources = {path: path.read_text(encoding="utf-8") for path in root.glob(pattern)}
            matches = {path: text for path, text in sources.items() if edit.old in text}
            if not matches:
                raise ExpsError(
                    f"{pattern} does not contain {edit.old!r}, so it cannot be ported. "
                    "Nothing was installed. This is a fault in paxml_exps: please report it."
                )
            for path, text in matches.items():
                path.unlink()  # uv may have hard-linked it to its cache
                path.write_text(text.replace(edit.old, edit.new), encoding="utf-8")


def _ported_metadata(text: str, upstream: Upstream) -> str:
    """Sets the local version, and drops the requirements: paxml_exps declares the real ones."""
    header, gap, description = text.partition("\n\n")
    lines = [
        f"Version: {upstream.ported_version}" if line.startswith("Version:") else line
        for line in header.split("\n")
        if upstream.is_dependency or not line.startswith(("Requires-Dist:", "Provides-Extra:"))
    ]
    return "\n".join(lines) + gap + description


def build_wheel(root: Path, upstream: Upstream, out: Path) -> Path:
    """Packs the files of one distribution under `root` as a wheel with a local version."""
    (dist,) = metadata.distributions(name=upstream.name, path=[str(root)])
    stem = f"{upstream.name.replace('-', '_')}-{upstream.ported_version}"
    tag = re.findall(r"^Tag: (\S+)", dist.read_text("WHEEL") or "", re.MULTILINE)[-1]
    path = out / f"{stem}-{tag}.whl"
    with WheelFile(path, "w") as wheel:
        for file in dist.files or ():
            top, _, rest = file.as_posix().partition("/")
            if top.endswith(".dist-info"):
                if _KEPT_METADATA.fullmatch(rest):
                    wheel.write(str(root / file), f"{stem}.dist-info/{rest}")
            elif top not in ("..", "bin") and file.suffix != ".pyc":
                wheel.write(str(root / file), file.as_posix())
        text = _ported_metadata(dist.read_text("METADATA") or "", upstream)
        wheel.writestr(f"{stem}.dist-info/METADATA", text)
        wheel.writestr(f"{stem}.dist-info/{STAMP_FILE}", stamp())
    return path
