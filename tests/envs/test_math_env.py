import re
from pathlib import Path

import pytest
from paired_play import on_row, over, reward, scripted
from pettingzoo.test import api_test, seed_test

from marl_llm import InputError, load_problems, make_env
from marl_llm.sandbox.run import missing_sandbox
from marl_llm_envs.common.question_rows import parse_question

DATA = Path(__file__).parents[3] / "shared/data/math"
QUESTION = "A box holds 3 rows of 4 eggs. Count the eggs beyond 0."
sandboxed = pytest.mark.skipif(bool(missing_sandbox()), reason=f"no sandbox: {missing_sandbox()}")


def from_row(tmp_path, row=None, **args):
    return on_row("math", tmp_path, row or {"question": QUESTION, "answer": 12}, **args)


def seen(env):
    prompt = env.last()[0]["prompt"]
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)


@sandboxed
@pytest.mark.parametrize(
    ("replies", "rewards", "terminated", "success"),
    [
        ((r"\boxed{12}", "print(3 * 4)"), [2.0, 2.0], True, True),
        ((r"\boxed{10}", "print(10)"), [0.2, 0.2], True, False),
        ((r"\boxed{12}", "print(10)"), [2.0, 1.2], False, True),
        (("3 * 4 = 12 eggs", "print('Eggs:', 24 / 2)"), [1.8, 2.0], True, True),
        ((r"\boxed{10}", "print(12)"), [0.2, 1.0], False, False),
        (("I do not know.", "print(12)\nprint(1 / 0)"), [0.0, 0.1], False, False),
        (("", "```python\nprint(\n```"), [0.0, 0.0], False, False),
        (("", "print(*range(13))"), [0.0, 0.2], False, False),
    ],
)
def test_rewards_and_agreement(tmp_path, replies, rewards, terminated, success):
    env = from_row(tmp_path)
    assert [reward(env, reply) for reply in replies] == rewards
    assert (env.terminations["reasoner"], env.infos["reasoner"]["success"]) == (terminated, success)


@sandboxed
def test_outcome_only_and_solo(tmp_path):
    env = from_row(tmp_path, outcome_only=True)
    assert [reward(env, r"\boxed{12}"), reward(env, "print(10)")] == [1.0, 1.0]
    for role, reply in (("reasoner", r"\boxed{12}"), ("tool_user", "print(12)")):
        env = from_row(tmp_path, solo=role)
        assert (reward(env, ""), over(env), reward(env, reply), over(env)) == (0.0, False, 2.0, True)


@sandboxed
def test_roles_see_earlier_turns_only_and_never_the_gold_answer(tmp_path):
    plays = []
    for gold in (12, 987):
        env = from_row(tmp_path, {"question": QUESTION, "answer": gold})
        prompts = []
        while not over(env):
            prompts.append(seen(env))
            env.step(r"I say \boxed{12}" if env.agent_selection == "reasoner" else "print(5 + 5)")
        plays.append(prompts)
    assert plays[0] == plays[1] and len(prompts) == 8 and env.truncations["reasoner"]
    assert "I say" not in prompts[1]
    assert all(part in prompts[2] for part in ("I say", "Result: 12", "print(5 + 5)", "Result: 10"))


@sandboxed
@pytest.mark.parametrize("args", [{}, {"steps": 3, "operations": "+-*/"}, {"solo": "tool_user"}])
def test_a_perfect_team_wins_and_junk_does_not(args):
    env = make_env("math", max_turns=2, **args)
    teams = {
        "perfect": lambda: scripted(env),
        "empty": lambda: "",
        "junk": lambda: "banana \0 ```",
        "echo": lambda: seen(env),
        "list": lambda: " ".join(map(str, range(50))),
    }
    for name, team in teams.items():
        for seed in range(4):
            env.reset(seed=seed)
            while not over(env):
                env.step(team())
            assert env.last()[4]["success"] == (name == "perfect")


def test_an_echo_loses_even_if_the_question_ends_in_the_answer(tmp_path):
    env = from_row(tmp_path, {"question": "Halve 24, as in 12.", "answer": 12}, solo="reasoner")
    assert reward(env, seen(env)) == 0.0


def test_generated_problems_are_right_distinct_and_split_by_calculation():
    env = make_env("math", solo="reasoner")
    sums = {}
    for split in ("train", "validation", "test"):
        states = [env.start(seed, split) for seed in range(200)]
        assert len({state.question.text for state in states}) >= 195
        for state in states:
            a, b = map(int, re.findall(r"\d+", state.question.text))
            sign = "+" if " more" in state.question.text else "-"
            assert int(state.question.answer) == (a + b if sign == "+" else a - b)
            assert sums.setdefault((sign, frozenset((a, b))), split) == split
    assert env.advance(state, "reasoner", rf"\boxed{{{a} {sign} {b}}}").team == 0


@pytest.mark.parametrize(
    ("row", "fields", "reply"),
    [
        ({"question": "Q?", "answer": "2 + 2 = <<2+2=4>>4\n#### 1,004"}, None, "1004"),
        ({"problem": "Q?", "solution": r"So \boxed{1}", "answer": r"\frac{1}{2}"}, None, "0.5"),
        ({"problem": "Q?", "solution": r"Thus $\boxed{\frac{1}{4}}$."}, None, "1/4"),
        ({"ID": "I-1", "Problem": "Q?", "Answer": "025"}, None, "25"),
        ({"question": "Q?", "final_answer": ["$3$"]}, None, "3"),
        ({"q": "Q?", "a": 0}, {"question": "q", "answer": "a"}, "0"),
    ],
)
def test_row_formats(tmp_path, row, fields, reply):
    env = from_row(tmp_path, row, fields=fields, solo="reasoner")
    assert seen(env).endswith("\nQ?") and reward(env, reply) == 1.8


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match=r"0.jsonl, line 1: no field 'answer'"):
        from_row(tmp_path, {"question": "Q?"})
    with pytest.raises(InputError, match=r"1.jsonl, line 1: The answer must be"):
        from_row(tmp_path, {"question": "Q?", "answer": None})
    with pytest.raises(InputError, match="operations"):
        make_env("math", operations="^")
    with pytest.raises(InputError, match="Did you mean 'max_turns'"):
        make_env("math", max_turn=1)
    with pytest.raises(InputError, match=": 'fields' renames"):
        make_env("math", fields={"question": "q"})


@pytest.mark.skipif(not DATA.exists(), reason="needs GSM8K and MATH-500")
@pytest.mark.parametrize(("name", "count"), [("gsm8k_test.jsonl", 1319), ("math500.jsonl", 500)])
def test_published_files(name, count):
    env = make_env("math", problems={"test": DATA / name}, solo="reasoner")
    assert env.problem_count("test") == count
    for state in (env.start(seed, "test") for seed in range(count)):
        assert env.advance(state, "reasoner", env.scripted_reply(state, "reasoner")).success
        assert not env.advance(state, "reasoner", env.prompt(state, "reasoner")).success


@sandboxed
def test_pettingzoo_checks():
    api_test(make_env("math"), num_cycles=5)
    seed_test(lambda: make_env("math"), num_cycles=5)


@pytest.mark.parametrize(
    ("rows", "answers"),
    [
        ('a;1,5\nb;"0,125"\nc;1,250\n', ["1.5", "0.125", "1.250"]),
        ("1,5;1,250\nb;2.5\n", ["1,250", "2.5"]),
    ],
)
def test_a_spreadsheets_decimal_commas_are_told_from_thousands(tmp_path, rows, answers):
    (tmp_path / "a.csv").write_text("question;answer\n" + rows)
    loaded = load_problems({"test": tmp_path / "a.csv"}, parse=parse_question).split("test")
    assert [each.answer for each in sorted(loaded, key=lambda each: each.text)] == answers
