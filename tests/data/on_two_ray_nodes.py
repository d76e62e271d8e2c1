"""Runs a command with --ray on a cluster of two nodes, on loopback, and kills one busy worker."""

import dataclasses
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # which keeps Ray on loopback
    RAY_USAGE_STATS_ENABLED="0",
    RAY_memory_monitor_refresh_ms="0",
)

from ray import cluster_utils, get_runtime_context

from paxml_exps.cli.app import main
from paxml_exps.data.store.writing import pools

real = pools._elsewhere

with (
    # The path of a socket in it may have only 107 bytes.
    tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as folder,
    # Even without the dashboard, that server asks the clouds' metadata servers where it runs.
    mock.patch("ray._private.node.Node.start_api_server"),
):
    os.environ.update(HOME=folder, RAY_TMPDIR=folder)  # so that Ray leaves nothing behind

    def watched(job, task):
        Path(folder, f"node-{get_runtime_context().get_node_id()}").touch()
        is_third = any(source.path.endswith("2.jsonl") for source in task.sources)
        if is_third and not (killed := Path(folder, "killed")).exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return real(job, dataclasses.replace(task, is_kept=is_third))

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
    node |= {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = cluster_utils.Cluster()
    try:
        cluster.add_node(**node, no_monitor=True)
        cluster.add_node(**node)
        sys.argv += ["--ray", cluster.address]
        with mock.patch.object(pools, "_elsewhere", watched):
            main()
    finally:
        cluster.shutdown()
        print("Nodes that worked:", len([*Path(folder).glob("node-*")]), file=sys.stderr)
