"""What TensorBoard's own server makes of a run."""

import json
import re
import time

import pytest
from tensorboard import default, program
from tensorboard.backend import application
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from toy_envs import Relay
from werkzeug.test import Client

from marl_llm import train
from marl_llm.config.loading import flatten
from marl_llm.monitoring.logger import log_test_result
from marl_llm.monitoring.tensorboard import TensorBoardLogger, choose_columns
from marl_llm.runs.folder import RunFolder


class Markup(Relay):
    def prompt(self, state, agent):
        return f"{state}\r<b>bold</b>\n\n# title\n```\n![image](x.png)"


def serve(logdir):
    """Gives a function that asks the server, without a socket."""
    board = program.TensorBoard(default.get_static_plugins())
    board.configure(logdir=str(logdir))
    events = plugin_event_multiplexer.EventMultiplexer(size_guidance={"tensors": 0})
    events.AddRunsFromDirectory(str(logdir)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(logdir))
    client = Client(application.TensorBoardWSGIApp(board.flags, board.plugin_loaders, provider, None, events))
    return lambda route, **query: client.get(f"/data/plugin/{route}", query_string=query).get_json()


def test_quick_resumes_are_read_in_order_whatever_the_clock_says(quick, tmp_path, monkeypatch):
    folder = RunFolder(train(quick, ["train.steps=1"], out=tmp_path / "run").path)
    now = time.time()
    for resume in range(12):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda behind=resume // 11 * 60: now - behind)
            logger = TensorBoardLogger(folder, done=1)
            logger.metrics(2, {"time/step": resume})
            logger.close()
    first, second = serve(tmp_path)("scalars/scalars", run="run/tensorboard", tag="time/step")
    assert (first[1], second[1:]) == (1, [2, 11])


def test_roles_histograms_episodes_and_settings_after_a_resume(quick, tmp_path):
    overrides = {
        "env.id": "test_tensorboard:Markup",
        "env.args": {"roles": ["first", "../up"], "turns": 1},
        "train.steps": 3,
        "train.checkpoint_every": 1,
        "train.keep_checkpoints": 3,
        "eval.every": 2,
    }
    folder = RunFolder(train(quick, overrides, out=tmp_path / "run").path)
    for step in (2, 3):
        folder.checkpoint(step).unlink()
    run = train(quick, overrides | {"train.steps": 2}, out=folder.path, resume=True)
    log_test_result(folder, {"success_rate": 0.25, "mean_turns": 1, "settings": {"split": "test"}})
    settings = flatten(run.config.model_dump())
    choose_columns(tmp_path / "columns", [settings, settings | {"train.steps": 0, "algorithm.name": "grpo"}])
    get = serve(tmp_path)

    for role, name in (("first", "role-first"), ("../up", "role-..%2Fup")):
        line = get("scalars/scalars", run=f"run/tensorboard/{name}", tag="at_a_glance/local_reward")
        assert [point[1] for point in line] == [1, 2]
        assert [point[2] for point in line] == pytest.approx(list(run.metrics[f"role/{role}/local_reward"]))
        rows = run.rollouts(step=2, role=role).query("not lookahead")
        for tag, values in (("reward", rows.team_reward + rows.local_reward), ("advantage", rows.advantage)):
            _, (_, _, bins) = get(
                "histograms/histograms", run=f"run/tensorboard/{name}", tag=f"histograms/{tag}"
            )
            assert sum(count for _, _, count in bins) == pytest.approx(len(rows))
            assert [bins[0][0], bins[-1][1]] == pytest.approx([values.min(), values.max()], abs=1e-5)
    assert [point[1] for point in get("scalars/scalars", run="run/tensorboard", tag="time/step")] == [1, 2]

    for split, step in (("train", 1), ("validation", 2)):
        (sample,) = get("text/text", run="run/tensorboard", tag=f"episodes/{split}/text_summary")
        assert (sample["step"], "&lt;b&gt;bold" in sample["text"]) == (step, True)
        tags = set(re.findall(r"<(\w+)", sample["text"])) - {"table", "tbody", "tr", "td"}  # its own frame
        assert tags == {"p", "strong", "pre", "code"}

    columns = get("hparams/experiment", request="{}")["hparamInfos"]
    assert {column["name"] for column in columns} == {"seed", "algorithm.name", "train.steps"}
    request = json.dumps({"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]})
    (row,) = get("hparams/session_groups", request=request)["sessionGroups"]
    assert (row["hparams"]["train.steps"], row["hparams"]["algorithm.name"]) == (2, "at_grpo")
    assert {each["name"]["tag"]: each["value"] for each in row["metricValues"]}["test/success_rate"] == 0.25
