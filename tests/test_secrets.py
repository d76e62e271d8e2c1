"""A secret reaches the run, and nothing that is written or printed."""

import base64
import dataclasses
import io
import json
import os
import re
import subprocess
import tarfile
import types
from pathlib import Path

import pytest
from helpers import ONE_LAYER, ROOT, SPECS, command, forked, invoke, run_record
from launching import GKE, ZONE, Cloud, dry_run, shellcheck, write_program

from paxml_exps import secrecy
from paxml_exps.api.launching import vetting as launching
from paxml_exps.api.sweeping.launched import TrialLauncher
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Setting
from paxml_exps.errors import InputError
from paxml_exps.formats import job_folder
from paxml_exps.launch import shipping
from paxml_exps.lookup.entries import Catalog
from paxml_exps.provenance.comparison import changed_attributes
from paxml_exps.secrecy import WITHHELD
from paxml_exps.sweeps.space import space_of

MARK = "made-up"  # in every secret here
ENV = f"--env=WANDB_API_KEY={MARK}-for-wandb"
TPU = ("tpu", "--target=v5e-1", "--job-dir=gs://bucket/job", ZONE, "--tpu=pod", "--poll=0.1")
MODULE = """
import os, pathlib
from paxml import experiment_registry
from paxml_exps.params import lm_cloud

FROM_FILE = pathlib.Path(__file__).with_name(".env").read_text().split("=")[1].strip()

@experiment_registry.register
class Own(lm_cloud.LmCloudSpmdTest):
    HF_TOKEN = os.environ["HF_TOKEN"]
    HEADER = f"Bearer {FROM_FILE}"
    _PASSWORD = "made" + "-up"

    def task(self):
        task_p = super().task()
        task_p.name = f"{self.HF_TOKEN} {self.HEADER}".replace(" ", "_")
        if os.environ.get("TELL"):
            pathlib.Path("got").write_text(task_p.name)
        return task_p
"""


@pytest.fixture(autouse=True)
def nothing_is_known(monkeypatch):
    monkeypatch.setattr(secrecy, "_learned", set())


def leaks(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if MARK.encode() in path.read_bytes()]


def unpack(archive, folder):
    subprocess.run(["tar", "xz", "-C", folder], input=archive, check=True)
    return folder


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        *((name, "abc", WITHHELD) for name in ("HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD")),
        ("AWS_SECRET_ACCESS_KEY", "a/b", WITHHELD),
        ("SLACK_TOKEN", "xoxb-made-up", WITHHELD),
        ("OPENAI_KEY", "a1" * 10, WITHHELD),
        ("HUB", "hf_" + "a" * 34, WITHHELD),
        ("DATABASE", "postgres://me:pw@db/runs", f"postgres://me:{WITHHELD}@db/runs"),
        ("URL", "https://a/b?api_key=made-up-1&c=2", f"https://a/b?api_key={WITHHELD}&c=2"),
        ("LOGIN", {"user": "me", "password": "pw"}, {"user": "me", "password": WITHHELD}),
        *((name, "some_plain_text", None) for name in ("EOS_TOKEN", "TEXT_KEY", "API_KEY_FILE")),
        ("THINK_TOKEN", "<|think|>", None),
        ("METRIC_KEY", "eval_test_c4/metrics/log_pplx", None),
        ("HF_TOKEN", "", None),
    ],
)
def test_what_is_a_secret(name, value, shown):
    assert secrecy.withheld({name: value}) == {name: shown or value}


def test_nothing_of_ours_is_taken_for_a_secret():
    assert [name for name in ATTRIBUTES if secrecy.is_secret(name, "a1" * 10)] == []
    text = (ROOT / "tests/golden/paxml_exps.params.c4.C4SpmdGpt3Tiny.txt").read_text()
    assert secrecy.scrubbed_dump(text) == text


def test_a_withheld_value_is_neither_a_change_nor_a_value():
    before = {"A": WITHHELD, "B": f"a?{WITHHELD}", "C": {"key": WITHHELD, "n": 1}}
    same = {"A": None, "B": "a?new", "C": {"key": "new", "n": 1}}
    assert changed_attributes(before, same) == {}
    other = {"A": WITHHELD, "B": f"b?{WITHHELD}", "C": {"key": WITHHELD, "n": 2}}
    assert list(changed_attributes(before, other)) == ["B", "C"]


def test_a_run_gets_its_secrets_and_nothing_shows_them(tmp_path):
    (tmp_path / "keyed.py").write_text(MODULE)
    (tmp_path / ".env").write_text(f"MY_API_KEY={MARK}-in-a-file\n")
    variables = {"HF_TOKEN": f"{MARK}-for-the-hub", "PAXML_EXPS_CACHE": str(tmp_path / "cache")}
    sets = [f"--set={name}={value}" for name, value in ONE_LAYER.items()]

    def said(*arguments, **more):
        done = command(*arguments, cwd=tmp_path, **variables | more)
        assert done.returncode == 0, done.stderr
        assert MARK not in done.stdout + done.stderr
        return done.stdout

    said("run", "keyed.Own", "--job-dir=job", "--steps=1", *sets, TELL="1")
    assert (tmp_path / "got").read_text() == f"{MARK}-for-the-hub_Bearer_{MARK}-in-a-file"
    attributes = run_record(tmp_path / "job")["attributes"]
    assert (attributes["HF_TOKEN"], attributes["HEADER"]) == (WITHHELD, f"Bearer {WITHHELD}")
    for name in ("model_params.txt", "experiment_cls_vars.txt", "train.log"):
        assert WITHHELD in (tmp_path / "job" / name).read_text()
    shown = said("diff", "keyed.Own", "keyed.Own", "--fiddle", f"--set=HF_TOKEN={MARK}-by-hand")
    assert "No difference" in shown

    # As `eval` and `generate` find it, with a new token.
    script = "from paxml_exps.lookup.stored_run import find_run\n"
    script += "print(sorted(find_run('job', None, None, None, [], []).entry.overrides))"
    (tmp_path / "find.py").write_text(script)
    found = forked("find.py", cwd=tmp_path, **variables | {"HF_TOKEN": f"{MARK}-renewed"})
    assert "NUM_LAYERS" in found.stdout and not re.search("HF_TOKEN|HEADER", found.stdout)

    # Slurm's job reads the file where it is. A pod could not.
    script = said("launch", "slurm", "keyed.Own", "--gpus-per-node=0", ENV, "--dry-run")
    code = base64.b64decode(script.split("END_OF_CODE")[1].partition("\n")[2])
    with tarfile.open(fileobj=io.BytesIO(code)) as tar:
        assert tar.getmember(".env").linkname == str(tmp_path / ".env")
    assert {path.name for path in leaks(tmp_path)} == {".env", "got"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", ""),
        ("settings.yaml", f"rate: 0.1\napi_key: {MARK}-1\n"),
        ("keys.py", f'HF_TOKEN = "{MARK}-1"\n'),
    ],
)
def test_a_file_with_a_secret_is_not_shipped_even_by_name(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    job = types.SimpleNamespace(
        spec=SPECS["SmolTiny"], modules=[], files_read=[str(tmp_path / name)]
    )
    for includes in ([], [name]):
        with pytest.raises(InputError, match=f"{name} holds a secret"):
            shipping.users_files(job, includes)


def test_the_record_of_an_earlier_release_is_read_without_its_secrets(tmp_path):
    job = unpack((ROOT / "tests/training/fixtures/job-v1.tar.gz").read_bytes(), tmp_path)
    file = next(job.rglob("run.json"))
    record = json.loads(file.read_text())
    assert job_folder.read_record(file.parent) == record
    record["attributes"] |= {"HF_TOKEN": f"{MARK}-new", "HEADER": f"Bearer {MARK}-new"}
    start = {"time": "2026-01-01T00:00:00+00:00", "step": 1, "after": None}
    record["starts"] = [start | {"changed": {"HF_TOKEN": [f"{MARK}-old", f"{MARK}-new"]}}] * 2
    record["notices"] = [{"step": 1, "text": f"HF_TOKEN was {MARK}-old."}]
    file.write_text(json.dumps(record))
    assert invoke("report", file.parent, "--out", tmp_path / "report.html")[0] == 0
    assert "HF_TOKEN" in (tmp_path / "report.html").read_text() and leaks(tmp_path) == [file]


def test_a_tpu_gets_a_secret_beside_its_bundle(tmp_path):
    arguments = (*TPU, "LmCloudSpmdTest", ENV, "--env=key=public", "--env=tpu", "--yes")
    with Cloud(tmp_path, workers=1) as cloud:
        assert MARK not in cloud.launch(*arguments, tpu="it's ~").ends_with(0)
        [run] = cloud.wait_for_runs(1)
        got = [run["variables"][name] for name in ("WANDB_API_KEY", "tpu")]
        assert got == [f"{MARK}-for-wandb", "it's ~"]
        assert MARK not in str([cloud.noted("gcloud"), run["arguments"]])
        home = cloud.folder / "vms/pod/0"
        assert {path.name for path in leaks(home)} == {"private.sh", "exports.sh"}
        assert (home / ".paxml-exps").stat().st_mode & 0o077 == 0


def test_no_script_or_manifest_states_a_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for launcher in ((*GKE, "--target=v5e-1"), ("slurm",), ("local", "--processes=1"), TPU):
        status, said = invoke("launch", *launcher, "LmCloudSpmdTest", ENV, "--dry-run")
        assert status == 0 and "WANDB_API_KEY" in said and MARK not in said
    shellcheck(dry_run(*TPU, "LmCloudSpmdTest", ENV))


def test_sbatch_gets_a_secret_in_its_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    write_program(tmp_path / "sbatch", 'cat >script; echo "$WANDB_API_KEY" >got; echo 7')
    assert invoke("launch", "slurm", "LmCloudSpmdTest", "--job-dir=job", ENV)[0] == 0
    assert leaks(tmp_path) == [tmp_path / "got"]


def test_a_sweep_keeps_a_secret_off_its_launchers_command_line(monkeypatch, tmp_path):
    calls = []

    def run(command, *, input, **_):
        calls.append((" ".join(command), input))
        return subprocess.CompletedProcess(command, 0)

    launcher = TrialLauncher.of(f"slurm --env HF_TOKEN={MARK}", 1)
    monkeypatch.setattr(subprocess, "run", run)
    launcher._rehearse(Catalog().find("SmallMlp"), str(tmp_path))
    [(command, given)] = calls
    assert MARK not in command + repr(launcher) and MARK.encode() in given


def test_a_secret_that_is_set_is_neither_shown_nor_swept_nor_launched():
    base = SPECS["SmallMlp"]
    own = {"HF_TOKEN": Setting(WITHHELD, "Own", True, False, True)}
    spec = dataclasses.replace(base, settings={**base.settings, **own})
    assert spec.overridden({"HF_TOKEN": MARK}).attributes["HF_TOKEN"] == WITHHELD
    with pytest.raises(InputError, match="a sweep would record"):
        space_of(spec, {"HF_TOKEN": ["a", "b"]}, [])
    with pytest.raises(InputError, match=r"os\.environ"):
        launching._refuse_secrets({"HF_TOKEN": MARK})
