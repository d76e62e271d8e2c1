"""Training in several processes on this machine."""

import dataclasses

from paxml_exps.api.launching.launcher import Launched, Launcher, Terminal, within
from paxml_exps.api.launching.vetting import Launch
from paxml_exps.errors import InputError
from paxml_exps.launch import local
from paxml_exps.stack.state import require_pax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Local(Launcher):
    """The processes share out the devices of the mesh, as the hosts of a pod would."""

    runs_here = True

    processes: int = dataclasses.field(default=2, metadata=within(1, 64))
    gpus: bool = False
    fresh: bool = False

    @property
    def starts_afresh(self) -> bool:
        return self.fresh

    def for_trials(self, at_once: int) -> "Local":
        if self.fresh:
            raise InputError("--fresh is for the sweep to give. Take it out of --launch.")
        return self

    def start(self, launch: Launch, terminal: Terminal) -> Launched:
        launch.check_local_files(fresh=self.fresh)
        require_pax()
        script = local.script(launch.job, self.processes, gpus=self.gpus, fresh=self.fresh)
        if not launch.dry_run:
            terminal.run(script, launch.environment)
        return Launched(script=script, job_dir=launch.job.job_dir)
