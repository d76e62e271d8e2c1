"""Starting an experiment elsewhere: on TPU VMs, under Slurm, or as Megatron would run it."""
