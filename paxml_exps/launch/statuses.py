"""The exit statuses after which a launcher may start a run again."""

from paxml_exps.errors import StoppedError

STOPPED = [StoppedError.exit_status, 143]  # safe to resume, or SIGTERM before training began
HOST_LOST = [134, 139]  # JAX's two ways to crash when another host is gone
KILLED = [137]  # by SIGKILL, which is how Slurm and Kubernetes end what is left of a run
