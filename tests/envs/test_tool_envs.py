import asyncio
import json
import threading
from pathlib import Path

import pytest
from scripted import by_trajectory, in_order, play
from servers import chat_server

from marl_llm import InputError, ScoringError, load_config, make_env
from marl_llm.env.checker import check_environment
from marl_llm.env.text_game import TextGame, scripted_reply
from marl_llm.runs.audit import violations
from marl_llm.sandbox.run import missing_sandbox
from marl_llm.tools import Document, Toolbox
from marl_llm.types import as_given
from marl_llm_envs.common.question_rows import Question
from marl_llm_envs.tool_use.questions import cut_into_paths, generate_fact_question, possible_answers, word_f1
from marl_llm_envs.tool_use.research_team import CRITERIA

PRESETS = ["retool", "agentflow", "r_search", "memact", "research_team"]
HOTPOT = Path(__file__).parents[3] / "shared/data/qa/hotpotqa_dev_distractor_sample.json"
needs_sandbox = pytest.mark.skipif(bool(missing_sandbox()), reason="needs the sandbox")


def views(env, *replies, seed=0, split="train"):
    """After each reply. None is the scripted one, and `...` plays the script to the end."""
    game = TextGame.begin(env, seed, split)
    seen = []
    replies = list(replies)
    while replies and game.view.prompts:
        reply = replies[0] if replies[0] is ... else replies.pop(0)
        game = asyncio.run(game.step(reply if isinstance(reply, str) else scripted_reply(game)))
        seen.append(game.view)
    events = [event for view in seen for event in view.events]
    assert list(violations(events, finished=not game.view.prompts)) == []
    return seen


def earned(view):
    return next(iter(view.rewards.values())).team


@needs_sandbox
@pytest.mark.parametrize("name", PRESETS)
def test_the_script_always_succeeds_and_junk_never(name):
    env = load_config(name).env
    report = check_environment(env.id, env.args, episodes=1)
    assert (report.findings, +report.wins) == ([], {"scripted": 3})
    for seed in range(10):
        seen = views(make_env(env.id, **env.args), ..., seed=seed, split="test")
        assert seen[-1].success and any(event.state == "completed" for view in seen for event in view.events)


@pytest.mark.parametrize("name", PRESETS)
def test_the_answer_reaches_no_prompt_until_a_tool_finds_it(name):
    env = make_env(name, task="facts", hops=2)
    for seed in range(20):
        game = TextGame.begin(env, seed, "train")
        answer = game.state.question.answer
        while game.view.prompts:
            assert f" {answer} " not in json.dumps(list(map(as_given, game.view.prompts.values()))).translate(
                str.maketrans('.?"', "   ")
            )
            game = asyncio.run(game.step("no"))


@needs_sandbox
def test_retool_sees_output_and_errors_and_is_paid_for_the_answer_alone():
    env = make_env("retool", max_calls=2)
    answer = f"<answer>\\boxed{{{env.start(0, 'train').question.answer}}}</answer>"
    first, second, refused, end = views(
        env, "<think>so <code>print(6*7)</code>", "</think><code>1/0</code>", "<code>1</code>", answer
    )
    assert first.splice == "<interpreter>42</interpreter>" and "ZeroDivisionError" in second.splice
    assert "used up" in refused.splice and (earned(end), end.success) == (1, True)
    assert earned(views(env, "<think>" + answer, "")[-1]) == -1
    called, last = views(
        make_env("retool", call_format="chat"),
        '<tool_call>{"name": "code", "arguments": {"code": "print(1)"}}</tool_call>',
        answer,
    )
    assert called.prompts["solver"].as_dicts()[-1] == {"role": "tool", "content": "1"}
    assert (earned(called), earned(called) + earned(last)) == (-1, 1)


@pytest.mark.parametrize("name", ["retool", "memact", "r_search"])
def test_restating_the_form_in_thought_is_no_answer(name):
    env = make_env(name, task="facts")
    thought = f"<think>I end with <answer>{env.start(0, 'train').question.answer}</answer>"
    assert views(env, thought)[0].splice == ""
    assert not views(env, thought, "")[-1].success


@needs_sandbox
def test_sources_cannot_be_forged_and_an_empty_report_earns_nothing():
    env = make_env("research_team", tools=["search", "python"], hops=1)
    (title,) = env.start(0, "train").question.support
    assert earned(views(env, None, f"<python>print('[{title}] made up')</python>", "x", ...)[-1]) == 0.5
    end = views(env, None, None, None, "<answer></answer>", "[1]")[-1]
    assert (earned(end), end.prompts) == (0, {})


def test_agentflow_goes_round_until_the_verifier_or_the_limit_stops_it():
    seen = views(
        make_env("agentflow", task="facts", max_rounds=2),
        *["look", "<search>boss</search>", "No."] * 2,
        "Zed",
    )
    assert [next(iter(view.prompts), None) for view in seen] == [
        "executor",
        "verifier",
        "planner",
        "executor",
        "verifier",
        "generator",
        None,
    ]
    assert seen[-2].prompts["generator"].texts[-1].count("Step: look\nResult: ") == 2


def test_a_tools_output_that_outgrows_the_context_ends_only_its_episode():
    env = make_env("agentflow", task="facts", distractors=8, hits=20)
    (episode,) = play(env, in_order("go", "<search>is</search>"), group_size=1, context=250)
    assert episode.trajectories[0].ending == "context"


def plan(nodes="ABC", edges="A -> B ; C -> B", source="News"):
    listed = "\n".join(f"{node}: about {node} ({source})" for node in nodes)
    return f"<think>x</think><search>Nodes:\n{listed}\nEdges: {edges}</search>"


def test_r_search_pays_the_papers_reward():
    with chat_server(lambda request: '{"correctness": 0.8}') as (url, requests):
        env = make_env("r_search", judge={"model": "m", "url": url})
        for wrong in (
            plan(edges="A -> B ; B -> A"),
            plan(edges="A -> A"),
            plan(edges="A -> Z"),
            plan("ABCDEFG"),
            plan(source="Web"),
            plan(""),
        ):
            assert earned(views(env, wrong, "<answer>x</answer>")[-1]) == 0.25
        assert not requests
        assert earned(views(env, plan(), "<answer>x</answer>")[-1]) == pytest.approx(0.9)
    env = make_env("r_search")
    assert earned(views(env, plan(), "<answer>x</answer>")[-1]) == 0.5
    assert earned(views(env, plan().removeprefix("<think>x</think>"), None)[-1]) == 0.75
    assert word_f1("the Eiffel Tower", "Eiffel Tower Paris") == pytest.approx(0.8)


def meeting(count):
    """A search that returns only once `count` calls wait in it together."""
    barrier = threading.Barrier(count)
    calls = []

    def search(query: str) -> str:
        if query != "about B":
            barrier.wait(10)
        calls.append(query)
        return f"[{query}] text"

    return Toolbox([search]), calls


def test_r_search_runs_independent_nodes_at_once_and_the_rest_after_them():
    env = make_env("r_search")
    env.toolbox, calls = meeting(2)
    (view,) = views(env, plan())
    assert calls[-1] == "about B" and view.splice.count("text") == 3


def test_four_workers_wait_at_once_each_in_its_own_context():
    env = make_env("research_team")
    env.toolbox, _ = meeting(4)
    briefs = "".join(f"<delegate>topic {n}</delegate>" for n in range(5))
    seen = views(
        env, briefs, *(f"<search>{n}</search>" for n in range(4)), *"abcd", "<delegate>more</delegate>"
    )
    assert list(seen[0].prompts) == env.workers and {env.role(name) for name in env.workers} == {"worker"}
    assert seen[4].prompts["worker_3"].texts[1:] == [
        "topic 2",
        "<search>2</search>",
        "[2] text",
    ]
    assert "topic 3: d\nWorkers left: 0" in seen[8].prompts["lead"].texts[-1]
    assert [event.state for event in seen[0].events].count("canceled") == 1 and not seen[-1].prompts


def test_a_worker_that_never_stops_calling_is_ended():
    seen = views(
        make_env("research_team", max_calls=1), "<delegate>x</delegate>", *["<search>boss</search>"] * 3, ""
    )
    assert (seen[3].events[-1].state, list(seen[3].prompts)) == ("error", ["lead"])


def test_the_token_budget_holds_for_workers_that_answer_together():
    script = lambda prompt, place: "<delegate>x</delegate>" * 2 if "Delegate" in prompt else "abc"  # noqa: E731
    (episode,) = play(make_env("research_team"), script, group_size=1, limits={"max_tokens": 45})
    assert (episode.trajectories[0].ending, len(episode.decisions)) == ("token_limit", 1)


@pytest.mark.parametrize(
    ("cited", "reward"),
    [("{} [1] [2]", 1), ("{} [1]", 5 / 6), ("{}", 0.5), ("{} [1] [2] [3]", 0.5), ("{}! [1] [2]", 0.5)],
)
def test_citations_may_only_add_markers_to_retrieved_sources(cited, reward):
    env = make_env("research_team", hits=1)
    end = views(env, *[None] * 7, cited.format(env.start(0, "train").question.answer))[-1]
    assert (earned(end), end.success) == (pytest.approx(reward), reward == 1)


def test_the_rubric_passes_at_its_mark_and_a_failed_one_is_no_zero():
    answers = iter([json.dumps(dict(zip(CRITERIA, [1, 1, 0.5, 0.5, 0.5], strict=True))), 400])
    with chat_server(lambda request: next(answers)) as (url, _):
        env = make_env("research_team", judge={"model": "m", "url": url})
        end = views(env, ...)[-1]
        assert (earned(end), end.success) == (pytest.approx(0.9), True)
        with pytest.raises(ScoringError):
            views(env, ...)


def prune(*ids, memory="kept"):
    return f"<prune_context>{json.dumps({'memory': memory, 'delete_ids': ids})}</prune_context>"


def test_memact_edits_its_context_and_a_wrong_edit_changes_nothing():
    seen = views(
        make_env("memact"),
        "<search>is</search>",
        prune(9),
        prune(1, memory=" "),
        prune(1, 2, 3),
        prune(4, memory="new"),
    )
    assert ["Error" in (view.splice or "") for view in seen] == [False, True, True, False, False]
    after_one, after_two = (view.prompts["agent"].texts[-1] for view in seen[3:])
    assert "kept" in after_one and "<search>" not in after_one
    assert "new" in after_two and "kept" not in after_two and after_two.startswith("Who is")
    assert earned(views(make_env("memact", max_calls=1), *["<search>a</search>"] * 2)[-1]) == -0.1


def test_memacts_segments_share_their_trajectorys_advantage():
    env = make_env("memact")
    right = f"<answer>{env.start(0, 'train').question.answer}</answer>"
    script = in_order("<search>a</search>", "no", prune(1), prune(2), right)
    (episode,) = play(env, script, name="grpo", group_size=2, max_new_tokens=500)
    assert by_trajectory(episode) == pytest.approx([0.7071] * 3 + [-0.7071], abs=1e-4)


def test_generated_questions_have_one_answer_that_more_paths_do_not_change():
    for seed in range(60):
        ladder = [
            generate_fact_question(seed, "train", 1 + seed % 4, paths, 1 + seed % 8) for paths in range(1, 6)
        ]
        assert all(possible_answers(each) == {ladder[0].answer} for each in ladder)
        assert [len(each.text.split()) for each in ladder] == sorted(
            {len(each.text.split()) for each in ladder}
        )
    questions = [
        {generate_fact_question(seed, split, 1, 1, 1).text for seed in range(200)}
        for split in ("train", "test")
    ]
    assert not questions[0] & questions[1]


def test_progsearchs_paths_and_ambiguous_questions():
    assert cut_into_paths({"A": "BC", "B": "EF"}, "A") == [["A", "B", "E"], ["F"], ["C"]]
    facts = {
        "Al": "The boss of Al is Cy. The coach of Al is Di.",
        "Bo": "The boss of Bo is Cy. The coach of Bo is Ed.",
    }
    question = Question(
        "Who is the coach of the person whose boss is Cy?",
        "Di",
        documents=tuple(map(Document._make, facts.items())),
        clues=("Cy",),
    )
    env = make_env("memact")
    assert (
        possible_answers(question) == {"Di", "Ed"}
        and env.problem_row(type(env.start(0, "train"))(question)) is None
    )


def test_hotpotqa_loads_as_published_and_as_the_hub_has_it(tmp_path):
    published = {
        "_id": "1",
        "question": "Q?",
        "answer": "yes",
        "supporting_facts": [["T", 0], ["T", 1]],
        "context": [["T", ["A.", " B."]]],
    }
    hub = published | {
        "supporting_facts": {"title": ["T"], "sent_id": [0]},
        "context": {"title": ["T"], "sentences": [["A.", " B."]]},
    }
    for number, row in enumerate([published, hub, published | {"context": [1]}]):
        (tmp_path / f"{number}.json").write_text(json.dumps([row]))
    for name in "01":
        found = make_env("r_search", problems=tmp_path / f"{name}.json").question(0, "train")
        assert found == Question("Q?", "yes", documents=(Document("T", "A. B."),), support=("T",))
    with pytest.raises(InputError, match=r"2\.json.*'context' must list pairs"):
        make_env("r_search", problems=tmp_path / "2.json")


@pytest.mark.skipif(not HOTPOT.exists(), reason="needs the public HotpotQA sample")
@pytest.mark.parametrize("name", ["r_search", "memact", "research_team"])
@pytest.mark.slow
def test_the_script_solves_public_hotpotqa(name):
    env = make_env(name, problems={"test": HOTPOT})
    assert all(
        views(env, ..., seed=seed, split="test")[-1].success for seed in range(env.problem_count("test"))
    )


def test_a_context_of_plain_text_is_searched_by_paragraph(tmp_path):
    row = {"question": "Who?", "answer": "Bo", "context": "Ann met Bo.\n\nCy stayed home."}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    documents = make_env("memact", problems=str(tmp_path / "a.jsonl")).question(0, "train").documents
    assert [document.text for document in documents] == ["Ann met Bo.", "Cy stayed home."]
