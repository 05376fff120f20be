"""The environment `program`, with OpenAI's own client against the real gateway."""

import asyncio
import contextlib
import gc
import json
import time
from itertools import cycle

import programs
import pytest
from finished_runs import adapters, learned
from forcing import force
from scripted import ScriptedSampler, by_trajectory, in_order, play
from servers import served

from marl_llm import InputError, TrainingError, evaluate, train
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.environment import on_threads
from marl_llm.env.isolation.guard import GuardedEnvironment
from marl_llm.env.payoffs import show_a_game
from marl_llm.gateway import execution, server
from marl_llm.gateway.program import Program
from marl_llm.gateway.roles import Roles
from marl_llm.methods.marft import reply_rewards
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Chat

ROLES = ["first", "second"]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    programs.seen.clear()
    monkeypatch.setattr(execution, "PATIENCE", 1.0)


def played(function, script, problem=None, timeout=30, **settings):
    """One episode of a program, by default as a single trajectory."""
    program = Program(run=f"programs:{function}", roles=ROLES)
    if problem:
        program._run = lambda _, *access: getattr(programs, function)(problem, *access)
    with contextlib.closing(program):
        settings = {"name": "grpo", "group_size": 1} | settings
        return play(GuardedEnvironment(program, timeout), script, **settings)[0]


def configured(quick, name, **args):
    env = {
        "id": "program",
        "args": {"run": f"programs:{name}", "roles": ROLES, **args},
        "isolation": "thread",
    }
    return quick | {"env": env}


@pytest.mark.parametrize("algorithm", ["grpo", "flow_grpo", "at_grpo", "magrpo", "marft", "marft_token"])
def test_each_algorithm_trains_both_roles(quick, tmp_path, algorithm):
    run = train(configured(quick, "relay"), {"algorithm.name": algorithm}, out=tmp_path)
    assert learned(run) == set(ROLES) and not run.metrics["train/failures"].any()
    assert run.metrics.filter(like="logprob_gap").max().max() < 1e-4


@pytest.mark.slow
def test_isolation_changes_nothing_and_the_commands_work(quick, tmp_path, command):
    config = configured(quick, "relay") | {"algorithm": {"name": "at_grpo"}}
    config["env"]["args"]["run"] = f"{programs.__file__}:relay"
    runs = [train(config, {"env.isolation": kind}, out=tmp_path / kind) for kind in ("thread", "process")]
    assert adapters(runs[0]) == adapters(runs[1])
    assert evaluate(runs[1].path)["episodes"] == 6
    assert command("show", runs[1].path, "--html", tmp_path / "page.html")[0] == 0
    assert command("check-env", "program", "run=programs:good", "roles=[first, second]")[0] == 0


def test_a_reward_for_each_role_reaches_its_own_replies():
    script = in_order("good", "bad", "bad", "good")
    episode = played("good", script, group_size=2, divide_by_std=False)
    moves = [
        (move.decision.role, move.candidate.completion.text)
        for own in episode.trajectories
        for move in own.moves
    ]
    assert len(set(moves)) == 4
    assert by_trajectory(episode) == [0.5 if text == "good" else -0.5 for _, text in moves]


def test_at_grpo_forks_by_replaying():
    script = in_order("good", "bad", "bad", "bad", "bad", "good")
    episode = played("good", script, name="at_grpo", group_size=2)
    first = episode.decisions[0]
    assert [each.advantage > 0 for each in first.candidates] == [True, False]
    second = episode.played()[1]
    assert "good" in second.prompt and [each.reward.team for each in second.candidates] == [0, 1]


def test_a_row_arrives_as_its_file_has_it(quick, tmp_path):
    rows = [{"Question": f"q{n}", "nested": {"Key": [n]}} for n in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = configured(quick, "row", problems=str(tmp_path / "rows.jsonl"))
    run = train(config, ["algorithm.name=grpo"], out=tmp_path / "run")
    assert all(each in rows for each in programs.seen) and len(programs.seen) >= 24
    assert run.rollouts()["problem_id"].nunique() == 6


def test_equal_calls_at_once_and_n_are_separate_decisions():
    episode = played("voting", in_order(*"vwxyz"))
    assert [decision.role for decision in episode.decisions] == ["first"] * 3 + ["second"] * 2
    assert sorted(programs.seen[0]) == list("vwxyz")


@pytest.mark.parametrize("name", ["voting", "threads"])
def test_calls_at_once_can_be_replayed(quick, tmp_path, name):
    run = train(configured(quick, name), ["train.steps=1", "train.episodes_per_step=2"], out=tmp_path)
    assert not run.metrics["train/failures"].any() and set(run.rollouts()["role"]) == set(ROLES)


def test_a_streamed_tool_call_runs_and_stays_in_the_history():
    episode = played("tools", in_order(f"Wait. {CALL}", "5"), {"tools": programs.TOOLS}, max_new_tokens=99)
    (choice,) = programs.seen
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
    first, second = episode.decisions
    assert first.candidates[0].completion.text == f"Wait. {CALL}" and '"name": "add"' in first.prompt
    assert CALL in second.prompt and "total 5" in second.prompt


@pytest.mark.parametrize(
    ("reply", "content"),
    [
        (f"<think>{CALL}</think>No.", "No."),
        ("<tool_call>{oops</tool_call>",) * 2,
        (CALL.replace("add", "mul"),) * 2,
    ],
)
def test_a_call_in_thinking_or_a_malformed_one_is_text(reply, content):
    episode = played("tools", in_order(reply, "5"), {"tools": programs.TOOLS}, max_new_tokens=99)
    assert (programs.seen[0].message.content, programs.seen[0].message.tool_calls) == (content, None)
    assert episode.decisions[0].candidates[0].completion.text == reply


def test_stop_strings_and_length_limits_reach_the_sampler(quick, tmp_path, monkeypatch):
    force(monkeypatch, lambda prompt, seed: "xyz|more")
    settings = {"algorithm.name": "flow_grpo", "sampling.max_new_tokens": 20, "train.episodes_per_step": 1}
    train(configured(quick, "limits"), settings | {"train.steps": 1}, out=tmp_path)
    stopped, *_, cut = (each for each in programs.seen if each.usage.completion_tokens)  # not the trials
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == ("xyz", "stop")
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("xy", "length")
    assert (cut.usage.prompt_tokens, cut.usage.completion_tokens) == (len("<u:Go>a:"), 2)


def test_the_run_decides_the_distribution(quick, tmp_path, caplog):
    quick["train"] |= {"steps": 1}
    plain, opinionated = (
        train(configured(quick, name), out=tmp_path / name).rollouts() for name in ("relay", "opinionated")
    )
    for column in "prompt", "reply":
        assert list(plain[column]) == list(opinionated[column])
    assert "top_p, top_k, seed, frequency_penalty, logit_bias, reasoning_effort, enable" in caplog.text


def test_what_is_not_offered_is_refused_by_name():
    options = [{"logprobs": True}, {"audio": {"voice": "ash"}}, {"tool_choice": "required"}]
    harmless = {"user": "me", "logprobs": False}
    calls = [("first", "Go", each) for each in (*options, harmless)] + [
        ("third", "Go", {}),
        ("first", "x" * 5000, {}),
    ]
    episode = played("refusals", lambda *_: "ok", {"calls": calls})
    *named, role, length = programs.seen
    assert [(error.status_code, error.param) for error in named] == [(400, *each) for each in options]
    assert role.status_code == 404 and "first, second" in role.message
    assert (length.status_code, length.code) == (400, "context_length_exceeded")
    assert len(episode.decisions) == 3 and not episode.failure


def test_a_retry_is_the_same_decision():
    class Slow(ScriptedSampler):
        async def sample(self, request):
            await asyncio.sleep(0.6)
            return await super().sample(request)

    episode = played("impatient", Slow(in_order("one", "two")))
    assert programs.seen == ["one", "one"] and len(episode.decisions) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("raise", "ZeroDivisionError"),
        ("exit", "SystemExit"),
        (None, "returned None"),
        ("1", "returned '1'"),
        (float("nan"), "returned nan"),
        (1e308, "returned 1e+308"),
        ({"first": 1}, "for each of"),
        ({"team": 1, "call": {}}, '"calls"'),
        ({"team": 1, "calls": {"chatcmpl-1": 1}}, "not the `id` of any response"),
        ({"team": 1, "calls": {"chatcmpl-1": float("inf")}}, "finite"),
    ],
)
def test_a_crash_or_a_missing_reward_is_a_failure(result, message):
    (trajectory,) = played("faulty", lambda *_: "ok", {"result": result}).trajectories
    assert (trajectory.ending, trajectory.success) == ("crashed", False)
    assert message in trajectory.crash.message
    assert ("programs.py" in trajectory.crash.traceback) == (result in ("raise", "exit"))


def test_a_scoring_error_leaves_the_play_out():
    episode = played("faulty", lambda *_: "ok", {"result": "unscored"})
    assert (episode.trajectories[0].ending, episode.scoring_error) == ("unscored", "the judge is down")


def test_a_fault_of_the_gateway_leaves_the_play_out(monkeypatch):
    monkeypatch.setattr(server.CompletionWriter, "whole", lambda *_: 1 / 0)
    episode = played("one_role", lambda *_: "ok")
    assert episode.trajectories[0].ending == "unscored" and "The gateway failed" in episode.scoring_error


def test_a_program_that_hangs_after_a_reply_has_crashed():
    episode = played("faulty", lambda *_: "ok", {"result": "hang"}, timeout=1)
    assert "step_timeout" in episode.trajectories[0].crash.message


@pytest.mark.parametrize("name", ["grpo", "at_grpo"])
def test_calls_at_the_same_time_share_a_turn(name):
    class Patient(ScriptedSampler):
        async def sample(self, request):
            await asyncio.sleep(0.3 * (not self.requests))  # until all three votes are asked for
            return await super().sample(request)

    episode = played("voting", Patient(lambda *_: "ok"), name=name, group_size=2, limits={"max_turns": 2})
    assert {trajectory.ending for trajectory in episode.trajectories} == {"terminated"}


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "tokens"), [(None, 140), (5, 5)])
def test_only_a_limit_that_the_user_set_caps_a_programs_own(quick, tmp_path, limit, tokens):
    settings = {"sampling.max_new_tokens": limit, "sampling.ignore_eos": True, "model.context": 200}
    settings |= {
        "algorithm.name": "grpo",
        "train.steps": 1,
        "train.episodes_per_step": 1,
        "policies": "shared",
    }
    run = train(configured(quick, "wordy"), settings, out=tmp_path)
    assert set(run.rollouts()["reply_ids"].map(len)) == {tokens}


def test_an_endless_program_is_cut_off_and_its_key_expires():
    episode = played("endless", lambda *_: "ok", limits={"max_turns": 3})
    assert len(episode.decisions) == 3
    gc.collect()
    deadline = time.monotonic() + 10
    while not programs.seen and time.monotonic() < deadline:
        time.sleep(0.01)
    assert programs.seen == ["ended"]


def test_a_program_that_does_not_repeat_itself_needs_an_algorithm_without_forks():
    with pytest.raises(InputError, match=r"does not repeat itself.*grpo"):
        played("unrepeatable", lambda prompt, place: str(place), name="at_grpo", group_size=2)
    assert not played("unrepeatable", lambda *_: "ok", group_size=2).failure


def test_a_blocking_client_in_a_coroutine_is_named():
    with pytest.raises(InputError, match="async client"):
        played("blocking", lambda *_: "ok")


@pytest.mark.slow
def test_on_threads_a_program_that_blocks_the_loop_costs_only_its_own_play(request):
    request.addfinalizer(programs.released.set)
    args = {"run": "programs:blocks_on_junk", "roles": ROLES}
    with contextlib.closing(on_threads(EnvSettings(id="program", args=args, step_timeout=2))) as environment:
        (first,) = play(environment, in_order("ok", "junk", "ok"), name="grpo", group_size=3)
        (second,) = play(environment, lambda *_: "ok", name="grpo", group_size=2)
    endings = [(path.moves[0].candidate.completion.text, path.ending) for path in first.trajectories]
    assert sorted(endings) == [("junk", "crashed"), ("ok", "terminated"), ("ok", "terminated")]
    assert all(path.success for path in second.trajectories)


def test_a_role_that_is_not_called_does_not_stop_the_run(quick, tmp_path, caplog):
    run = train(configured(quick, "one_role"), out=tmp_path)
    assert learned(run) == {"first"} and len(run.metrics) == 2
    assert "no call of 'second'" in caplog.text
    assert evaluate(run.path)["episodes"] == 6


def test_a_program_that_makes_no_call_ends_the_run(quick, tmp_path):
    with pytest.raises(TrainingError, match="no call in the first step"):
        train(configured(quick, "silent"), out=tmp_path)


@pytest.mark.parametrize(
    ("model", "system", "role"),
    [
        ("gpt-4o", "You sort.", "sorter"),
        ("gpt-4o", "Hello. You bill.", "biller"),
        ("sorter", "You bill.", "biller"),  # all agents name one model, which is also a role
        ("sorter", "Hello.", "sorter"),
        ("named", "You bill.", "named"),
        ("gpt-4o", "Hello.", "rest"),
        ("rest", "You sort.", "sorter"),
    ],
)
def test_a_role_is_told_by_its_pattern_or_its_name(model, system, role):
    roles = Roles({"rest": "*", "sorter": "^You sort", "biller": r"\bbill", "named": None})
    chat = Chat.of([{"role": "system", "content": system}, {"role": "user", "content": "You bill."}])
    assert roles.of(model, chat) == role


@pytest.mark.parametrize(("system", "message"), [("ab", "patterns of a and b"), ("c", "No pattern.*'c'")])
def test_a_system_prompt_must_match_one_pattern(system, message):
    with pytest.raises(LookupError, match=message):
        Roles({"a": "a", "b": "b"}).of("gpt-4o", Chat.of([{"role": "system", "content": system}]))


@pytest.mark.slow
def test_patterns_hold_in_training_and_when_an_export_is_served(quick, tmp_path, command):
    config = configured(quick, "same_model", roles={"first": r"\bsort", "second": "bill"})
    run = train(config, out=tmp_path / "run")
    replies = run.rollouts()
    assert list(replies["role"] == "first") == list(replies["prompt"].str.contains("You sort."))
    assert command("export", run.path, "--out", tmp_path / "team")[0] == 0
    with served(tmp_path / "team", f"model.name={quick['model']['name']}") as url:
        create = programs.connect(url, "none").chat.completions.create
        answer = create(model="gpt-4o", messages=[{"role": "system", "content": "You sort."}])
    assert answer.model == "first"


def judged(replies, **settings):
    """Plays `programs.judged`, and returns the advantages by role, history and reply.

    `replies` has what follows each history. Those of one history are given in turn.
    """
    left = {history: cycle(texts) for history, texts in replies.items()}

    def script(prompt, place):
        return next(left[prompt.partition("[")[2].partition("]")[0]])

    episode = played("judged", script, **{"group_size": 2, "divide_by_std": False} | settings)
    assert not show_a_game([episode])
    advantages = {}
    for decision, reply in episode.moves():
        history = decision.prompt.partition("[")[2].partition("]")[0]
        advantages[decision.role, history, reply.completion.text] = reply.advantage
    return advantages, episode


# Two plays: the calls earn 1 and 2 and the team 4, or the calls earn 3 and 0 and the team 1.
TWO_PLAYS = {"": "13", "1": "2", "3": "0", "12": "4", "30": "1"}
REPLIES = [
    *[("first", "", "1"), ("first", "1", "2"), ("second", "12", "4")],
    *[("first", "", "3"), ("first", "3", "0"), ("second", "30", "1")],
]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # The first calls have 5 and 4, the second calls 6 and 1, and the other role 4 and 1.
        ({}, [0.5, 2.5, 1.5, -0.5, -2.5, -1.5]),
        ({"team_weight": 0}, [-1, 1, 0, 1, -1, 0]),
        ({"name": "dr_mas"}, [1, 2, 1.5, 0, -3, -1.5]),  # 5, 6, 4 and 1 are one group
        ({"name": "magrpo", "max_trajectories": 2}, [0.5, 0, 0, -0.5, 0, 0]),
        ({"name": "spiral", "baseline_decay": 0.5}, [5, 6, 4, 4 - 2.75, 1 - 2.75, 1 - 2]),
        ({"name": "flow_grpo"}, [1.5, 1.5, 1.5, -1.5, -1.5, -1.5]),  # which reads only the team's
    ],
)
def test_a_calls_reward_reaches_only_its_own_advantage(settings, expected):
    advantages, episode = judged(TWO_PLAYS, **settings)
    assert [advantages[reply] for reply in REPLIES] == pytest.approx(expected)
    for path in episode.trajectories:
        texts = [float(reply.completion.text) for _, reply in path.moves]
        assert [reply.reward.local for _, reply in path.moves] == [*texts[:2], 0]
        assert path.rewards == {"first": (texts[2], 3), "second": (texts[2], 0)}


def test_a_calls_reward_holds_in_forks_and_for_a_critic():
    advantages, episode = judged(TWO_PLAYS, name="at_grpo")
    assert [advantages["first", "", text] for text in "13"] == [0.5, -0.5]
    settings = AlgorithmSettings(credit="per_step")
    assert reply_rewards(episode, episode.trajectories[0], settings) == [1, 2, 4]


def test_a_call_that_only_one_play_makes_keeps_its_reward():
    advantages, _ = judged({"": ["1", "1!"], "1": ["-4"], "1-4": "0", "1!": "0"})
    assert (advantages["first", "", "1"], advantages["first", "1", "-4"]) == (0, -2)


def test_a_crash_escapes_no_penalty():
    advantages, _ = judged({"": ["-9", "x"], "-9": "9", "-99": "0"})
    assert advantages["first", "", "x"] < advantages["first", "", "-9"]


def test_rewarded_calls_train_under_the_default_algorithm_and_make_no_game(quick, tmp_path):
    run = train(configured(quick, "judged_by_parity"), {"train.steps": 1}, out=tmp_path)
    assert learned(run) == {"first"} and not RunFolder(run.path).is_game()
    replies = run.rollouts()
    assert set(replies["team_reward"]) == {1} and not replies.query("role == 'second'")["advantage"].any()
    for _, group in replies.query("role == 'first'").groupby("seed"):
        rewards = group["local_reward"]
        assert list(rewards) == [programs.odd(reply) for reply in group["reply"]]
        expected = (rewards - rewards.mean()) / (rewards.std() or 1)
        assert list(group["advantage"]) == pytest.approx(list(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"run": "programs:odd"}, "must take"),
        ({"run": "programs:gone"}, "no function"),
        ({"roles": ["a", "a"]}, "twice"),
        ({"roles": {"a": "("}}, "roles.a is no regular expression"),
        ({"roles": {"a": "*", "b": "*"}}, "only one"),
        ({"command": ["sh"]}, "either"),
        ({"run": None}, "either"),
        ({"run": None, "command": ["no-such-program"]}, "nor on the PATH"),
        ({"run": None, "command": ["sh agent.sh"]}, "item of its own"),
        ({"run": None, "command": [__file__]}, "interpreter"),
        ({"run": None, "command": "sh agent.sh"}, "command: Input should be a valid list"),
    ],
)
def test_bad_arguments(quick, tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        train(configured(quick, "relay", **args), out=tmp_path)
