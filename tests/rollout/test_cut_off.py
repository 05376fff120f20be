"""A reply that the length limit ends is marked, counted, and loses a number that may be unfinished."""

from dataclasses import replace

import pytest
from scripted import ScriptedSampler, in_order, play

from marl_llm import TextEnv, Transition, is_cut_off, load_config
from marl_llm.monitoring.metrics import summarize
from marl_llm.rollout.expansion import without_unfinished_number
from marl_llm.rollout.runner import role_clients
from marl_llm.training.preflight import preflight


class Limited(ScriptedSampler):
    """Cuts a reply off at the request's limit."""

    async def sample(self, request):
        most = request.max_new_tokens
        return [
            replace(reply, text=reply.text[:most], stop_reason="length") if reply.text[most:] else reply
            for reply in await super().sample(request)
        ]


class Twelve(TextEnv):
    possible_agents = ("a",)

    def start(self, seed, split):
        return seed

    def prompt(self, state, agent):
        return "3 times 4?"

    def advance(self, state, agent, reply):
        info = {"got": str(reply), "cut": is_cut_off(reply)}
        return Transition(state, float(reply == "12"), done=True, success=reply == "12", info=info)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("The answer is 12", "The answer is "),
        ("It is 12.", "It is "),
        ("It is -1,200 ", "It is "),
        ("So 3 * 4 = 12 /", "So "),
        ("It is ١٢", "It is "),
        ("12\n", "12\n"),
        ("12 apples, so", "12 apples, so"),
        ("\\boxed{12}.", "\\boxed{12}."),
        ("Go up.", "Go up."),
        ("", ""),
    ],
)
def test_only_a_number_that_could_go_on_is_removed(text, kept):
    assert without_unfinished_number(text) == kept


def test_120_cut_to_12_loses_beside_a_whole_12():
    (episode,) = play(Twelve(), Limited(in_order("12", "120", "up there")), group_size=3, max_new_tokens=2)
    replies = episode.decisions[0].candidates
    assert [reply.reward.team for reply in replies] == [1, 0, 0]
    assert [(reply.info["got"], reply.info["cut"]) for reply in replies] == [
        ("12", False),
        ("", True),
        ("up", True),
    ]
    assert replies[1].completion.text == "12"  # the record keeps what was sampled
    assert summarize([episode], 1, {"a": "a"})["cut_off_replies"] == 2


def test_equal_texts_are_stepped_apart_if_only_one_was_cut():
    (episode,) = play(Twelve(), Limited(in_order("up", "upper")), group_size=2, max_new_tokens=2)
    assert [reply.info["cut"] for reply in episode.decisions[0].candidates] == [False, True]


@pytest.mark.parametrize(
    ("options", "got"),
    [
        ({"max_new_tokens": 19}, "I think it is a "),
        ({"max_new_tokens": 3}, "I t"),  # a task that samples a few tokens reads them all
        ({"limits": {"max_tokens": 3}}, "I "),
        ({"limits": {"max_tokens": 1}}, ""),
    ],
)
def test_a_word_that_may_go_on_is_removed_unless_the_task_asked_for_few_tokens(options, got):
    (episode,) = play(Twelve(), Limited(in_order("I think it is a catalog")), group_size=1, **options)
    assert episode.decisions[0].candidates[0].info == {"got": got, "cut": True}


def test_a_number_before_the_removed_word_goes_too():
    (episode,) = play(Twelve(), Limited(in_order("12 hundredandtwenty")), group_size=1, max_new_tokens=17)
    assert episode.decisions[0].candidates[0].info["got"] == ""


def test_the_default_limit_leaves_most_of_a_small_context(quick):
    with preflight(load_config(quick, {"sampling.max_new_tokens": None, "model.context": 200})) as spec:
        assert {client.max_new_tokens for client in role_clients(spec.team_spec).values()} == {50}
