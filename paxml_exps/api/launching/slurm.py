"""Submitting a run to Slurm."""

import dataclasses
import importlib.util
import os
import subprocess
from collections.abc import Sequence

from paxml_exps import notes
from paxml_exps.api.checking import report
from paxml_exps.api.launching.launcher import Launched, Launcher, Terminal, within
from paxml_exps.api.launching.vetting import Launch
from paxml_exps.catalog import checks
from paxml_exps.errors import ExpsError
from paxml_exps.launch import shell, slurm
from paxml_exps.launch.slurm.copies import Packages
from paxml_exps.lookup.entries import Entry
from paxml_exps.lookup.fine_tuning import Accelerators
from paxml_exps.stack.state import require_pax


def _submit(script: str, launch: Launch, packages: Packages) -> str:
    sbatch = shell.require_program(
        "sbatch", "Run this on the cluster's login node. --dry-run prints the script."
    )
    if subprocess.run(["/bin/bash", "-ec", packages.copying], check=False).returncode:
        raise ExpsError(f"The job needs a copy of this package in {packages.copy}. See above.")
    result = subprocess.run(
        [sbatch, "--parsable"],
        input=os.fsencode(script),
        env=launch.environment,
        stdout=subprocess.PIPE,
        check=False,
    )
    if result.returncode:
        raise ExpsError("sbatch did not take the job. --dry-run prints the script.")
    return result.stdout.decode().strip().rpartition("\n")[2].partition(";")[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slurm(Launcher):
    """The job checkpoints before its time limit, and requeues itself."""

    runs_here = True

    time: str = "4:00:00"
    gpus_per_node: int = dataclasses.field(default=8, metadata=within(0))
    nodes: int | None = dataclasses.field(default=None, metadata=within(1))
    cpus_per_task: int = dataclasses.field(default=8, metadata=within(1))
    partition: str | None = None
    account: str | None = None
    grace: int = dataclasses.field(default=600, metadata=within(1, 65535))
    requeues: int = dataclasses.field(default=20, metadata=within(0))
    sbatch: Sequence[str] = ()
    setup: Sequence[str] = ()
    include: Sequence[str] = ()

    def placed(self, entry: Entry) -> Entry:
        return entry.meant_for(Accelerators()) if self.gpus_per_node else entry

    def for_trials(self, at_once: int) -> "Slurm":
        return dataclasses.replace(self, sbatch=(*self.sbatch, "--wait"))

    def _allocation(self) -> slurm.Allocation:
        named = {"partition": self.partition, "account": self.account}
        return slurm.Allocation(
            time=self.time,
            grace=self.grace,
            requeues=self.requeues,
            gpus_per_node=self.gpus_per_node,
            nodes=self.nodes,
            cpus_per_task=self.cpus_per_task,
            options=(*(f"--{key}={value}" for key, value in named.items() if value), *self.sbatch),
            setup=tuple(self.setup),
        )

    def start(self, launch: Launch, terminal: Terminal) -> Launched:
        asked = self._allocation()
        launch.check_local_files()
        findings = list(slurm.findings(launch.job, asked))
        for found in checks.errors_in(findings):
            if found.attribute == "JOB_DIR" and launch.has_default_folder:
                findings.remove(found)
                launch = launch.lacking(found.message)
        report(findings)
        job, files = launch.job, launch.users_files(self.include, shares_python=True)
        script = slurm.script(job, asked, files, packages := Packages.of(job))
        if self.gpus_per_node and importlib.util.find_spec("jax_plugins") is None:
            notes.note("This Python's JAX has no GPU plugin. Install this package's `cuda` extra.")
        if launch.dry_run:
            return Launched(script=script, job_dir=job.job_dir)
        require_pax()
        slurm.require_writable(job)
        number = _submit(script, launch, packages)
        how = f"scancel --batch --signal=TERM {number}"
        terminal.say(f"Submitted job {number}. To checkpoint and end it: {how}")
        return Launched(script=script, job_dir=job.job_dir, name=number)
