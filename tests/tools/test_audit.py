import pytest

from marl_llm import TextEnv, Transition, train
from marl_llm.runs.audit import violations
from marl_llm.tools import Event

GRANT = Event("grant", "host", names=("search",), limit=2)
RESPONSE = Event("response", "host")


def task(name, states="created ready in_progress completed", needs=(), executor="search"):
    return [Event("call", "host", name, executor, state, needs) for state in states.split()]


BROKEN = {
    "lifecycle": [GRANT, *task("A", "created ready in_progress completed in_progress completed"), RESPONSE],
    "inputs_first": [
        GRANT,
        *task("A", "created ready in_progress"),
        *task("B", needs=("A",)),
        *task("A", "completed"),
        RESPONSE,
    ],
    "granted": [GRANT, *task("A", executor="shell"), RESPONSE],
    "budget": [GRANT, *task("A"), *task("B"), *task("C"), RESPONSE],
    "response_last": [GRANT, *task("A", "created ready"), RESPONSE, *task("A", "in_progress completed")],
    "ends": [GRANT, *task("A", "created ready in_progress"), RESPONSE],
    "responds": [GRANT, *task("A")],
}


def broken(events, finished=True):
    return {found.property for found in violations(events, finished)}


@pytest.mark.parametrize("name", BROKEN)
def test_each_property_has_a_trace_that_breaks_it_alone(name):
    assert broken(BROKEN[name]) == {name}
    assert broken(BROKEN[name], finished=False) == {name} - {"ends", "responds"}


@pytest.mark.parametrize(
    "states",
    [
        "ready in_progress completed",
        "created ready completed",
        "created dispatching in_progress completed",
        "created ready in_progress retry_scheduled canceled",
        "created ready in_progress failed completed",
        "created ready in_progress failed retry_scheduled in_progress completed",
        "created ready in_progress failed error retry_scheduled canceled",
        "created canceled ready canceled",
    ],
)
def test_forbidden_changes_of_state(states):
    assert broken([GRANT, *task("A", states)], finished=False) == {"lifecycle"}


def test_retries_fallbacks_and_cancellations_pass():
    tries = "created ready dispatching in_progress failed retry_scheduled dispatching in_progress failed"
    again = task("A", f"{tries} fallback_selected dispatching in_progress completed")
    assert (
        broken([GRANT, *again, *task("B", needs=("A",)), *task("C", "created canceled"), RESPONSE]) == set()
    )
    assert broken([*task("A"), GRANT, RESPONSE]) == {"granted"}
    assert broken([GRANT, RESPONSE, *task("A")]) == {"response_last"}


class Careless(TextEnv):
    """Leaves a task open on odd seeds."""

    possible_agents = ("host",)

    def start(self, seed, split):
        return seed

    def prompt(self, state, agent):
        return "go"

    def advance(self, state, agent, reply):
        events = BROKEN["ends"] if state % 2 else [GRANT, *task("\x1b[2JA"), RESPONSE]
        return Transition(state, len(reply), done=True, events=events)


def test_the_command_names_the_episodes(quick, tmp_path, command):
    run = train(
        quick, {"env": {"id": "test_audit:Careless"}, "train.episodes_per_step": 2}, out=tmp_path / "bad"
    )
    code, output, _ = command("audit", run.path)
    odd = run.outcomes().query("seed % 2 == 1").drop_duplicates(["step", "episode"])
    named = [
        f"train, step {e.step}, episode {e.episode}, seed {e.seed}: ends: A was left in_progress"
        for e in odd.itertuples()
    ]
    assert (code, output.splitlines()[:-1]) == (1, named) and len(named) == 2
    assert command("audit", train(quick, out=tmp_path / "none").path)[:2] == (
        0,
        "The run has recorded no tool calls or delegations.\n",
    )
    assert command("audit", tmp_path)[0] == 2
