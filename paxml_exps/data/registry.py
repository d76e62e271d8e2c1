"""Registering a TFDS dataset as SeqIO tasks, one for each version."""

from collections.abc import Sequence

import seqio
import t5.data


class TaskRegistry(t5.data.TaskRegistry):
    @classmethod
    def add_versioned_tfds_task(
        cls,
        name: str,
        *,
        versions: Sequence[str],
        pinned_version: str | None = None,
        tfds_name: str,
        tfds_data_dir: str | None = None,
        **task_arguments: object,
    ) -> list[seqio.Task]:
        """Registers `{name}_{version}` for each version, and `name` for the pinned one.

        `task_arguments` go to `seqio.Task`: `preprocessors`, `output_features` and so on.
        """
        version_of = {f"{name}_{version}": version for version in versions}
        if pinned_version is not None:
            version_of[name] = pinned_version
        sources = {
            task: seqio.TfdsDataSource(f"{tfds_name}:{version}", tfds_data_dir)
            for task, version in version_of.items()
        }
        return [
            cls.add(task, seqio.Task, source=source, **task_arguments)
            for task, source in sources.items()
        ]
