"""What users keep: the files of job folders, checkpoints, imports and token stores."""
