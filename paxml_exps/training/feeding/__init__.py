"""The training input's place in its data, across checkpoints and epochs."""
