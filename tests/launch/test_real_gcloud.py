"""The real gcloud, with a server on loopback in place of Google's. Run by `make test-gcloud`."""

import http.server
import json
import os
import shutil
import socket
import subprocess
import threading

import pytest
from launching import AWKWARD, ZONE, Cloud

from paxml_exps.catalog.inputs import MLPERF_FILE

pytestmark = pytest.mark.gcloud

JOB = (f"--job-dir=gs://bucket/{AWKWARD}", ZONE, "--tpu=pod", "--poll=0.1", "--yes")
ONE = ("tpu", "LmCloudSpmd2B", "--target=v5p-8", *JOB)


class Api(http.server.BaseHTTPRequestHandler):
    """Lists what the test gives it, and has nothing else."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, json.loads(body or "null")))
        kind = self.path.partition("?")[0].rpartition("/")[2]
        is_list = self.command == "GET" and kind in self.server.lists
        error = {"error": {"code": 404, "message": "Not found"}}
        text = json.dumps({kind: self.server.lists[kind]} if is_list else error).encode()
        self.send_response(200 if is_list else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "gcloud must have no network. Run these with `make test-gcloud`."
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.requests, server.lists = [], {"nodes": [], "queuedResources": [], "o": []}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def real(api, tmp_path):
    address = f"http://127.0.0.1:{api.server_port}/"
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "CLOUDSDK_CORE_PROJECT": "some-project",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": address,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{address}compute/v1/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{address}storage/v1/",
    }

    def call(arguments):
        api.requests.clear()
        command = [shutil.which("gcloud"), *arguments]
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)

    return call


def test_every_command_of_every_flow_gets_through_to_the_api(tmp_path, api, real):
    with Cloud(tmp_path, workers=1) as cloud:
        cloud.end_runs(0)
        (cloud.folder / "buckets/bucket/c4").mkdir()
        (cloud.folder / "buckets/bucket/c4" / MLPERF_FILE).touch()
        options = ("--project=other-project", "--internal-ip")
        mesh = "--set=ICI_MESH_SHAPE={}".format
        for arguments in (
            ("tpu", "LmCloudSpmdMultislice2B", "--target=v5p-8", *JOB, "--spot", *options),
            ("tpu", "C4SpmdGpt3Tiny", "--target=v5e-1", *JOB, "--data=gs://bucket/c4"),
            (*ONE, "--target=v6e-4", "--it-fits", "--reserved", "--create-flag=--network=a"),
            (*ONE, "--target=v4-4x4x20", mesh([1, 320, 1]), "--image=us-docker.pkg.dev/a/b/c"),
            (*ONE, "--target=v5p-4x4x20", mesh([1, 320, 1]), "--flex-start=2d12h", "--iap"),
        ):
            cloud.launch(*arguments, "--delete-after").ends_with(0)
        cloud.change(listed_workers=128)
        cloud.event("add", "pod", "v5p-8")
        cloud.launch(*ONE).ends_with(0)
        for verb, *flags in (["status"], ["logs", "--worker=0"], ["stop", "--delete", "--yes"]):
            cloud.launch(verb, "pod", ZONE, *flags).ends_with(0)

    # One call of each form: remote commands and the names of slices are only values.
    def form(call):
        return tuple("-" if a.startswith(("--command=", "pod-")) else a for a in call)

    calls = list({form(call): call for call in cloud.noted("gcloud")}.values())
    verbs = {word for call in calls for word in call}
    assert {"create", "delete", "list", "ssh", "scp", "ls", "cat", "configure-docker"} <= verbs
    assert {"--batch-size=100", "--tunnel-through-iap"} <= verbs
    specs, bodies = [], []
    for call in calls:
        result = real(call)
        assert result.returncode == 0 or (result.returncode == 1 and api.requests), (call, result)
        if "create" in call:
            [(_, _, body)] = api.requests
            specs.append(body["tpu"]["nodeSpec"][0] | {"spot": "spot" in body})
            bodies.append(body)
        if "ls" in call:  # the words by which the script tells what is absent
            assert "not found: 404" in result.stderr or "matched no objects" in result.stderr
    assert specs[0]["multiNodeParams"] == {"nodeCount": 2, "nodeIdPrefix": "pod"}
    assert [spec["spot"] for spec in specs] == [True] + [False] * 4
    assert [spec["node"].get("acceleratorType") for spec in specs[:3]] == [
        *("v5p-8", "v5litepod-1", "v6e-4")
    ]
    assert specs[3]["node"]["acceleratorConfig"] == {"type": "V4", "topology": "4x4x20"}
    assert specs[4]["node"]["acceleratorConfig"] == {"type": "V5P", "topology": "4x4x20"}
    assert all(spec["node"]["autocheckpointEnabled"] for spec in specs)
    models = [body["provisioningModel"] for body in bodies]
    assert models == ["SPOT", "STANDARD", "STANDARD", "STANDARD", "FLEX_START"]
    assert bodies[2]["guaranteed"] == {"reserved": True}
    assert bodies[4]["runDuration"] == {"maxRunDuration": "216000s"}
    assert real([*calls[1], "--no-such-flag"]).returncode == 2 and not api.requests
    print(f"{len(calls)} forms of command")


def test_the_stand_in_lists_as_the_real_one_does(tmp_path, api, real):
    with Cloud(tmp_path, workers=1) as cloud:
        cloud.event("add", "plain", "v4-8")
        cloud.launch("tpu", "LmCloudSpmdMultislice2B", "--target=v5p-8", *JOB).ends_with(0)
        for _ in ("while it runs", "once it is preempted"):
            api.lists = cloud.state
            for call in cloud.calls("list")[:2]:
                ours = cloud.start("gcloud", *call).ends_with(0).splitlines()
                assert ours and sorted(ours) == sorted(real(call).stdout.splitlines())
            if len(cloud.state["nodes"]) > 1:
                cloud.event("preempt", "pod", "SERVICE")
