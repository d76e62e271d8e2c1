"""`paxml-exps launch`."""

import click

from paxml_exps.cli import launch_gke, launch_local, launch_slurm, launch_tpu

_LAUNCHERS = (launch_tpu.command, launch_gke.command, launch_slurm.command, launch_local.command)
_CONTROLS = (launch_tpu.status, launch_tpu.logs, launch_tpu.stop)
_OF_GKE = (launch_gke.status, launch_gke.logs, launch_gke.stop)


class _Launchers(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, context: click.Context, words: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """`launch tpu stop` is `launch stop`. `gke stop` is one command, of two words."""
        if (both := " ".join(words[:2])) in self.commands:
            return super().resolve_command(context, [both, *words[2:]])
        is_control = words[:2] in [["tpu", control.name] for control in _CONTROLS]
        return super().resolve_command(context, words[1:] if is_control else words)


command = _Launchers(
    "launch",
    [*_LAUNCHERS, *_CONTROLS, *_OF_GKE],
    help="Check an experiment, then start it on TPU VMs, GKE, Slurm or several local processes.",
)
