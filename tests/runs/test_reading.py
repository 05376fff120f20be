from pathlib import Path

import numpy as np
import pytest
from recorded import Echo, forked, once, record, saying
from scripted import in_order, play
from toy_envs import Told

from marl_llm import Episode, InputError
from marl_llm.runs.rollouts import SCHEMA


@pytest.fixture
def run(tmp_path):
    trees = play(Echo(), forked, seeds=(10, 11), group_size=2)
    lost, won = once(Echo(), saying("no"), (7, 8)), once(Echo(), saying("yes"), (7, 8))
    return record(tmp_path, [trees] * 3, {1: lost, 3: [lost[0], won[1]]}, {"test-base": lost})


def test_filters_agree_with_pandas(run):
    everything = run.rollouts()
    assert list(everything) == SCHEMA.names and len(everything) == 3 * 2 * 6
    found = run.rollouts(step=np.array([3, 1]), role="receiver", seed=11, columns=["step", "reply"])
    expected = everything.query("step != 2 and role == 'receiver' and seed == 11")[["step", "reply"]]
    assert len(found) == 8 and found.equals(expected.reset_index(drop=True))
    assert set(run.rollouts(episode=0)["seed"]) == {10}
    assert run.rollouts(episode=[]).empty and run.rollouts(seed=2**62).empty


def test_saved_evaluations_read_like_training(run):
    assert run.sources == ["train", "validation", "test-base"]
    failed = run.outcomes("validation", success=False)
    assert failed[["step", "seed"]].to_numpy().tolist() == [[1, 7], [1, 8], [3, 7]]
    assert set(run.rollouts("validation", step=3, success=True)["reply"]) == {"yes"}
    assert run.rollouts("test-base")["split"].tolist() == ["test"] * 4


@pytest.mark.parametrize(("name", "ends"), [("at_grpo", 1), ("grpo", 2), ("magrpo", 4)])
def test_outcomes_are_the_trajectories(tmp_path, name, ends):
    episodes = play(Told(turns=2), lambda prompt, place: f"+{place}", name=name, group_size=2)
    outcomes = record(tmp_path, [episodes]).outcomes()
    assert outcomes[["turns", "ending"]].to_numpy().tolist() == [[2, "truncated"]] * ends


def test_boards_are_recorded_before_each_decision_and_at_the_end(run):
    rows = run.rollouts(step=1, episode=0).query("chosen")
    assert rows["board"].tolist() == ["[problem 10]", "[problem 10 b]"]
    assert rows["final_board"].fillna("").tolist() == ["", "[problem 10 b yes]"]


def test_a_board_that_is_not_unicode_does_not_stop_a_run(tmp_path):
    class Torn(Echo):
        def draw(self, state):
            return "a\ud800"

    assert set(record(tmp_path, [once(Torn(), saying("no"))]).rollouts()["board"]) == {"a\\ud800"}


def test_an_episode_whose_environment_failed_has_no_rows_and_keeps_its_number(tmp_path):
    episodes = [Episode(1, "train", [], [], failure="it hung"), *once(Told(), in_order("1"))]
    assert record(tmp_path, [episodes]).outcomes()["episode"].tolist() == [1]


def test_a_live_run(run):
    (run.path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r\n{"step": 2, "tr')
    (run.path / "rollouts" / ".step-000004.parquet.77.partial").write_bytes(b"PAR1")
    assert run.metrics["step"].tolist() == [1]
    assert set(run.rollouts()["step"]) == {1, 2, 3}
    (run.path / "rollouts" / "step-000004.parquet").write_bytes(run.files()[3].read_bytes())
    assert len(run.outcomes()) == 8


def test_other_steps_are_not_opened_and_a_damaged_one_is_named(run):
    run.files()[2].write_bytes(b"PAR1 torn")
    assert len(run.rollouts(step=[1, 3])) == 24
    with pytest.raises(InputError, match=r"step-000002\.parquet is damaged"):
        run.rollouts()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"role": "reciever"}, "Did you mean 'receiver'"),
        ({"source": "test"}, "Choose from: train, validation, test-base"),
        ({"columns": ["advantages"]}, "Did you mean 'advantage'"),
        ({"step": "12"}, "step must be a whole number"),
        ({"step": -1}, "step must be from 0"),
        ({"success": "false"}, "success must be True, False or None"),
    ],
)
def test_a_wrong_filter_is_not_an_empty_frame(run, arguments, message):
    with pytest.raises(InputError, match=message):
        run.rollouts(**arguments)


def test_every_column_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "rollouts.md").read_text()
    assert [column for column in SCHEMA.names if f"`{column}`" not in page] == []
