import re
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from helpers import invoke

from paxml_exps.errors import ExpsError, InputError
from paxml_exps.stack import edits, installer, port, repack, state, support
from paxml_exps.stack.edits import Edit
from paxml_exps.stack.upstream import WHEELS, Upstream

ported_only = pytest.mark.skipif(support.uses_stock_pax(), reason="Python 3.10 needs no port")
TOY = Upstream("toy-pax", "1.0", ())


def unpacked(root, version="1.0"):
    """A distribution as an installer leaves it."""
    info = f"toy_pax-{version}.dist-info"
    files = {
        "toy/core.py": "x = old(old)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: toy-pax\nVersion: {version}\n"
        "Requires-Dist: jax==0.4.26\n\nRequires-Dist: in the description\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/INSTALLER": "pip\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in files)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty site-packages, for which toy-pax stands in for Pax."""
    folder = tmp_path / "site"
    folder.mkdir()

    def find(name):
        return next(iter(metadata.Distribution.discover(name=name, path=[str(folder)])), None)

    monkeypatch.setattr(state, "find", find)
    monkeypatch.setattr(port.sysconfig, "get_path", lambda _: str(folder))
    for module in (state, port):
        monkeypatch.setattr(module, "WHEELS", (TOY,))
    return folder


def install_toy(tmp_path, site):
    wheel = repack.build_wheel(unpacked(tmp_path / "released"), TOY, tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site / "toy_pax-1.0+exps1.dist-info"


def test_an_edit_applies_everywhere_or_is_an_error(tmp_path):
    unpacked(tmp_path)
    repack.apply_edits(tmp_path, [Edit(("toy/**/*.py",), "old", "new", "")])
    assert (tmp_path / "toy/core.py").read_text() == "x = new(new)\n"
    with pytest.raises(ExpsError, match=r"toy/core\.py does not contain 'old'"):
        repack.apply_edits(tmp_path, [Edit(("toy/core.py",), "old", "new", "")])


def test_a_ported_wheel_has_a_local_version_and_no_pins(tmp_path, site):
    info = install_toy(tmp_path, site)
    dist = metadata.Distribution.at(info)
    assert (dist.version, dist.requires) == ("1.0+exps1", None)
    assert not (info / "INSTALLER").exists()
    assert state.state_of(TOY) is state.State.READY


@ported_only
def test_a_missing_pax_gets_the_one_command(site):
    with pytest.raises(InputError, match=r"Run: paxml-exps setup$"):
        state.require_pax()


@ported_only
def test_a_pax_of_someone_elses_is_replaced_only_by_force(site, monkeypatch):
    installs = []
    monkeypatch.setattr(port, "_install_ported_wheels", installs.append)
    unpacked(site)
    status, said = invoke("setup")
    assert (status, installs) == (2, [])
    assert "--force" in said
    assert invoke("setup", "--force")[0] == 0
    assert len(installs) == 1


@ported_only
@pytest.mark.parametrize("lost", ["RECORD", "METADATA", edits.STAMP_FILE, "../toy/core.py"])
def test_an_interrupted_install_is_done_again(tmp_path, site, monkeypatch, lost):
    installs = []
    monkeypatch.setattr(port, "_install_ported_wheels", installs.append)
    (install_toy(tmp_path, site) / lost).unlink()
    with pytest.raises(InputError, match=r"incomplete\. Run: paxml-exps setup$"):
        state.require_pax()
    assert invoke("setup")[0] == 0
    assert len(installs) == 1


@pytest.mark.short
def test_setup_has_nothing_to_do_the_second_time():
    status, said = invoke("setup")
    assert (status, said[:13]) == (0, "Nothing to do")


@pytest.mark.parametrize(
    ("system", "machine", "version", "named"),
    [
        ("Darwin", "arm64", (3, 12), "macOS"),
        ("Windows", "AMD64", (3, 12), "Windows"),
        ("Linux", "aarch64", (3, 12), "aarch64"),
        ("Linux", "x86_64", (3, 14), "Python 3.14"),
    ],
)
def test_other_systems_are_pointed_to_docker(monkeypatch, system, machine, version, named):
    monkeypatch.setattr(support.platform, "system", lambda: system)
    monkeypatch.setattr(support.platform, "machine", lambda: machine)
    monkeypatch.setattr(support, "python_version", lambda: version)
    for arguments in (("setup",), ("run", "LmCloudSpmdTest", "--job-dir", "unused")):
        status, said = invoke(*arguments)
        assert status == 2
        assert re.search(f"(?s){named}.*docker run", said)


def test_uv_is_used_where_there_is_no_pip(monkeypatch):
    monkeypatch.setattr(installer.importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(installer.shutil, "which", lambda *_, **__: "/bin/uv")
    assert installer.install_command() == ["/bin/uv", "pip", "install", "--python", sys.executable]
    monkeypatch.setattr(installer.shutil, "which", lambda *_, **__: None)
    with pytest.raises(InputError, match="no pip"):
        installer.install_command()


@ported_only
def test_what_was_edited_for_start_up_still_works():
    from paxml import tasks_lib
    from praxis import optimizers, pax_fiddle
    from praxis.layers import ngrammer
    from t5.evaluation import metrics

    mutable = pax_fiddle.Config(tasks_lib.SingleTask).train.apply_mutable_list
    assert mutable == tasks_lib.TRAIN_DEFAULT_MUTABLE_LIST
    assert mutable is not tasks_lib.TRAIN_DEFAULT_MUTABLE_LIST
    assert pax_fiddle.Config(optimizers.DistributedShampoo).tensor_split_dims_mapping == [-1, 1, -1]
    assert ngrammer.sympy.prime(3) == 5
    assert metrics.rouge_scorer.RougeScorer(["rouge1"]).score("a b", "a c")["rouge1"].recall == 0.5


@ported_only
def test_the_environment_is_consistent():
    assert {state.state_of(upstream) for upstream in WHEELS} == {state.State.READY}
    result = subprocess.run([sys.executable, "-m", "pip", "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
