"""A run that is to start somewhere else."""

import dataclasses
from collections.abc import Iterator, Mapping

from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import Fact, names_with
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec, Trait


@dataclasses.dataclass(frozen=True)
class Job:
    spec: Spec  # with the overrides
    figures: Figures
    job_dir: str  # a URL, or an absolute path
    assignments: tuple[str, ...]  # as `--set` takes them
    modules: tuple[str, ...]  # the user's, by name
    files_read: tuple[str, ...]  # by those modules, as they are imported
    variables: Mapping[str, str]  # for the run's environment
    private_variables: Mapping[str, str]  # the same, but never written into a script or a bundle
    refusals: tuple[str, ...] = ()  # what a dry run let pass, and its script must not

    @property
    def in_bucket(self) -> bool:
        return "://" in self.job_dir

    def named_paths(self) -> Iterator[tuple[str, str]]:
        """Yields the attributes that name a file or a folder, with their values."""
        for name in names_with(Fact.PATH):
            if name in inputs.VARIABLES and not self.spec.has(Trait.C4):
                continue
            value = self.spec.attributes.get(name)
            for path in (
                inputs.corpora_in(value).values() if isinstance(value, list | dict) else [value]
            ):
                is_word = path == inputs.DEMO or (name == "TOKENIZER" and path in inputs.PIECES)
                if path and not is_word:
                    yield name, path

    @property
    def main_corpus(self) -> str | None:
        return inputs.main_corpus(self.spec.attributes.get("DATA"))

    def tokenizer_places(self) -> list[str]:
        """Lists the files that the run tries, if it seeks MLPerf's tokenizer near its data."""
        if not self.spec.reads_data:
            return []
        chosen = inputs.chosen_inputs(self.spec.values, self.spec.overrides)
        looks = chosen.data and chosen.tokenizer == inputs.MLPERF
        return inputs.mlperf_places(chosen.data) if looks else []

    @property
    def missing_tokenizer(self) -> str:
        """Returns what to say if the tokenizer is in none of those places."""
        return (
            f"{self.spec.name} needs MLPerf's {inputs.MLPERF_FILE}, which was not found in "
            f"{self.main_corpus}, its vocab/ or the folders above. Put it there, "
            "or pass --tokenizer FILE."
        )

    def with_paths(self, paths: Mapping[str, object]) -> "Job":
        """Returns the job with these values for attributes that name files."""
        kept = (a for a in self.assignments if a.partition("=")[0].strip() not in paths)
        added = (f"{name}={path!r}" for name, path in paths.items())
        return dataclasses.replace(self, assignments=(*kept, *added))

    @property
    def arguments(self) -> list[str]:
        """Returns the arguments of the `paxml-exps` command that runs it."""
        return [
            *("run", self.spec.path, f"--job-dir={self.job_dir}"),
            *(f"--module={module}" for module in self.modules),
            *(f"--set={assignment}" for assignment in self.assignments),
        ]
