"""`load_run`, and the `Run` that it and `train` return."""

from os import PathLike

from marl_llm.runs.folder import RunFolder
from marl_llm.runs.reading import Numbers, RunRecords, whole_numbers
from marl_llm.runs.viewer.page import Page
from marl_llm.runs.viewer.selection import select


class Run(RunRecords):
    """A run's records as pandas frames, and the episode viewer."""

    def show(
        self,
        source: str | None = None,
        *,
        step: Numbers = None,
        episode: Numbers = None,
        seed: Numbers = None,
        role: str | None = None,
        success: bool | None = None,
        limit: int = 300,
        megabytes: float = 8,
        prompts: bool = True,
    ) -> Page:
        """Returns the episode viewer, which a notebook displays and `save` writes to a file.

        Args:
            source: one of `sources`; by default all of them.
            step: only this step, or these steps.
            episode: only the episodes with these numbers within a step.
            seed: only the problems with these seeds.
            role: hides what the other roles read and said.
            success: only episodes that have a trajectory with this outcome.
            limit: the most episodes: some of each outcome, from the first step to the last.
            megabytes: the most space that the episodes may take.
            prompts: false leaves the prompts and their pictures out.
        """
        RunFolder(self.path).check_role(role)
        given = {"step": step, "episode": episode, "seed": seed}
        filters = {name: whole_numbers(name, numbers) for name, numbers in given.items()}
        selection = select(self, source, limit, success=success, **filters)
        return Page.of(self, selection, role, megabytes, prompts)


def load_run(path: str | PathLike[str]) -> Run:
    """Opens the folder that a training run had as its `--out`. It may still be training."""
    return Run(RunFolder.open(path).path)
