"""Starting an experiment elsewhere: on TPU VMs, on GKE, under Slurm, or in local processes."""
