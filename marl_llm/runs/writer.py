"""Records a training run as it goes."""

import contextlib
import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from filelock import FileLock, Timeout
from torch.utils.tensorboard import SummaryWriter

from marl_llm.errors import InputError
from marl_llm.runs.files import PARTIAL, write_atomically, writing
from marl_llm.runs.folder import RunFolder, numbered
from marl_llm.runs.reading import read_metrics
from marl_llm.runs.rollouts import write_episodes
from marl_llm.types import Episode

_SAMPLE_EVERY = 10


@contextlib.contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The operating system frees the lock when its process dies, however it dies."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.path / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"--out: another process is training in {folder.path}. Wait for it, or end it."
        ) from None
    except OSError as error:
        raise InputError(
            f"--out: cannot write to {folder.path}: {error.strerror}. Choose another folder."
        ) from None
    with lock:
        yield


class RunWriter:
    def __init__(self, folder: RunFolder, done: int) -> None:
        """Drops whatever an earlier process recorded after step `done`."""
        self._folder = folder
        kept = [row for row in read_metrics(folder) if row["step"] <= done]
        write_atomically(folder.metrics, "".join(json.dumps(row) + "\n" for row in kept).encode())
        for files in (folder.rollouts(), numbered(folder.path / "evals", "-validation.parquet")):
            for step, path in files.items():
                if step > done:
                    path.unlink()
        for path in folder.path.rglob(f".*{PARTIAL}"):
            path.unlink()
        self._board = SummaryWriter(str(folder.path / "tensorboard"), purge_step=done + 1)

    def episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        write_episodes(self._folder.rollout(step), episodes, step)
        if step == 1 or step % _SAMPLE_EVERY == 0:
            # An indented block is the one Markdown form that no text can break out of.
            lines = transcript(episodes[0]).splitlines()
            self._board.add_text("episodes/train", textwrap.indent("\n".join(lines), "    "), step)

    def validation(self, step: int, episodes: Sequence[Episode]) -> None:
        write_episodes(self._folder.evaluation(f"step-{step:06d}-validation"), episodes, step)

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        with writing(self._folder.metrics):
            for tag, value in metrics.items():
                self._board.add_scalar(tag, value, step)
            self._board.flush()
            with self._folder.metrics.open("a") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # every step was flushed, and an error reported there
            self._board.close()


def transcript(episode: Episode) -> str:
    trajectory = episode.trajectories[0]
    lines = [f"seed {episode.seed}: {'success' if trajectory.success else 'failure'} ({trajectory.ending})"]
    for decision, chosen in trajectory.moves:
        lines += ["", f"== turn {decision.turn}, {decision.agent} ==", decision.prompt.rstrip()]
        for candidate in decision.candidates:
            reward = f"{candidate.reward.total():6.2f}" if candidate.reward else "failed"
            lines.append(f"{'->' if candidate is chosen else '  '} {reward} {candidate.completion.text!r}")
    return "\n".join(lines)
