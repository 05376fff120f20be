import json

import pytest
from pettingzoo.test import api_test, seed_test
from scripted import ScriptedSampler, play

from marl_llm import InputError, evaluate, make_env, train
from marl_llm.sandbox.run import missing_sandbox

DIAMOND = {"roles": dict.fromkeys("dcba", "Work."), "edges": ["a -> b -> d", ["a", "c"], "c->d"]}


def score(env, reply):
    env.reset(seed=0)
    while not env.terminations[env.agent_selection]:
        env.step(reply(env))
    return env.rewards[env.graded], env.infos[env.graded]["success"]


def scripted(env):
    return env.scripted_reply(env.state(), env.agent_selection)


@pytest.fixture
def capitals(tmp_path):
    path = tmp_path / "capitals.jsonl"
    path.write_text("".join(json.dumps({"q": f"Capital {n}?", "answer": "La Paz"}) + "\n" for n in range(30)))
    return {"problems": str(path), "fields": {"question": "q"}}


def test_pettingzoo_conformance():
    api_test(make_env("workflow", **DIAMOND))
    seed_test(lambda: make_env("workflow"))


def test_a_graph_runs_in_layers_and_a_role_hears_only_its_ancestors():
    sampler = ScriptedSampler(lambda prompt, place: f"from-{prompt.split('You are the ')[1][0]}")
    (episode,) = play(make_env("workflow", **DIAMOND), sampler, name="grpo", group_size=1)
    assert [[request.policy for request in batch] for batch in sampler.batches] == [["a"], ["b", "c"], ["d"]]
    visible_text = {
        d.role: "".join(role for role in "abcd" if f"from-{role}" in d.prompt) for d in episode.decisions
    }
    assert visible_text == {"a": "", "b": "a", "c": "a", "d": "abc"}
    assert episode.trajectories[0].turns == 1


def test_without_edges_the_roles_form_a_chain():
    assert make_env("workflow", roles=dict.fromkeys("xyz", "")).layers == [["x"], ["y"], ["z"]]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"edges": ["a -> b -> a"]}, "cycle: b -> a -> b"),
        ({"edges": ["a -> a"]}, "cycle"),
        ({"edges": ["a -> e"]}, "unknown role 'e'"),
        ({"edges": ["a -> b", "a -> c -> d"]}, "graded"),
        ({"graded": "e"}, "unknown role 'e'"),
        ({"grader": "maths"}, "Did you mean 'math'"),
        ({"grader": "exact"}, "give 'problems'"),
    ],
)
def test_mistakes_are_named(args, message):
    with pytest.raises(InputError, match=message):
        make_env("workflow", **DIAMOND | args)


@pytest.mark.parametrize("grader", ["math", "code", "exact"])
def test_graders_pay_the_solution_and_not_junk_or_an_echo(grader, capitals):
    if grader == "code" and missing_sandbox():
        pytest.skip(missing_sandbox())
    env = make_env("workflow", grader=grader, **capitals if grader == "exact" else {})
    assert score(env, scripted) == (1, True)
    for reply in (lambda env: "", lambda env: "banana", lambda env: env.last()[0]["prompt"][1]["content"]):
        assert score(env, reply) == (0, False)


def test_a_users_grader_gets_the_reply_and_the_row(tmp_path, capitals):
    (tmp_path / "mine.py").write_text("def grade(reply, row):\n    return len(reply) / len(row['Answer'])\n")
    env = make_env("workflow", grader=f"{tmp_path / 'mine.py'}:grade", **capitals)
    assert (score(env, lambda env: "abc"), score(env, lambda env: "abcdef")) == ((0.5, False), (1, True))


@pytest.mark.slow
def test_a_run_is_evaluated_on_several_named_files(quick, tmp_path, capitals):
    (tmp_path / "two.csv").write_text("q,answer\nFirst?,x\nSecond?,y\n")
    run = train(
        quick, {"env": {"id": "workflow", "args": {"grader": "exact", **capitals}}}, out=tmp_path / "run"
    )
    files = {"all": capitals["problems"], "two": str(tmp_path / "two.csv")}
    result = evaluate(run, {"eval.problems": files, "eval.episodes": 100})
    assert {name: own["episodes"] for name, own in result["problems"].items()} == {"all": 24, "two": 2}
    assert (result["episodes"], result["problems"]["all"]["trained_problems"]) == (26, 6)
