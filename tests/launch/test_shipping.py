import io
import tarfile
import types

import pytest
from helpers import SPECS

from paxml_exps.errors import InputError
from paxml_exps.launch import shipping


def test_what_the_modules_need_is_shipped_and_nothing_else(tmp_path, monkeypatch):
    files = {
        "here/team/own.py": "import json, click, paxml\nfrom . import sizes\nimport wandb",
        "here/team/sizes.py": "def later():\n    import helper.deep",
        "here/team/broken.py": "def (",
        "here/team/settings.yaml": "",
        "here/team/runs/checkpoint": "",
        "here/team/env/pyvenv.cfg": "",
        "here/team/env/library.py": "",
        "here/click/not_the_library.py": "",
        "here/unrelated.py": "",
        "here/extra/table.csv": "",
        "here/extra/.secret": "",
        "elsewhere/helper/__init__.py": "",
        "elsewhere/helper/deep.py": "",
        "outside.yaml": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "here/extra/loop").symlink_to(tmp_path / "here/extra")
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    read = [str(tmp_path / name) for name in ("here/team/settings.yaml", "outside.yaml")]
    job = types.SimpleNamespace(spec=SPECS["SmolTiny"], modules=["team.own"], files_read=read)
    with pytest.raises(InputError, match=r"Add --include team/settings\.yaml$"):
        shipping.users_files(job, ["extra"])
    named = ["team/settings.yaml"]
    shipped = shipping.users_files(job, ["extra", *named])
    with tarfile.open(fileobj=io.BytesIO(shipping.archive(shipped))) as tar:
        assert tar.getnames() == [
            *("extra/table.csv", "helper/__init__.py", "helper/deep.py", "team/broken.py"),
            *("team/own.py", "team/settings.yaml", "team/sizes.py"),
        ]
    job.modules = ["click"]  # as an installed package of experiments
    assert "click/py.typed" in shipping.users_files(job, named)
    assert list(shipping.users_files(job, named, shares_python=True)) == named
    with pytest.raises(InputError, match="--include"):
        shipping.users_files(job, ["missing"])
