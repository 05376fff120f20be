"""The line that a step prints where there is no terminal."""

import pytest
from recorded import record

from marl_llm.cli.terminal import TrainingProgress, progress_bar
from marl_llm.config.schema import TrainSettings


@pytest.mark.parametrize(
    ("max_tokens", "left"),
    [(None, "100  0:16:20"), (10**6, "100  0:16:20"), (500, "~5  0:00:30"), (50, "2  0:00:00")],
)
def test_the_time_left_is_to_the_limit_that_comes_first(max_tokens, left, capsys, tmp_path):
    on_step = TrainingProgress(progress_bar(), TrainSettings(steps=100, max_tokens=max_tokens))
    on_step.follow(record(tmp_path).path)
    on_step(2, {"time/step": 10, "train/tokens_so_far": 200})
    assert capsys.readouterr().err == f"step 2/{left} left\n"
