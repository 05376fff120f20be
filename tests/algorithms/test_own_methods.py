"""A user's strategy, estimator, loss and settings, with the examples of `docs/extending.md`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from finished_runs import adapters, learned, timeless
from scripted import ScriptedSampler, by_trajectory, in_order, play
from toy_envs import Relay, Told

from marl_llm import InputError, TrainingError, load_config, sweep, train
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.methods import choose_algorithm, spiral

DOCS = Path(__file__).parents[2] / "docs"
FORKS = {
    "algorithm": {"rollout": "forks.py:strategy", "advantage": "forks.py:RunningBaseline"},
    "algorithm.args.forks": 2,
    "env.id": "toy_envs:LateReward",
}


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    """Saves the manual's files, and works in their folder."""
    for page in "extending.md", "first_environment.md":
        blocks = re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
        for name, code in blocks:
            (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)


def own(code, name="part"):
    """Returns the reference to `name` in a file with this `code`."""
    Path("mine.py").write_text(code)
    return f"mine.py:{name}"


def here(function):
    return f"{__file__}:{function.__name__}"


@pytest.mark.parametrize(
    ("args", "expected"), [({}, [0.975, 0.5, -0.975, -0.5]), ({"step_weight": 0}, [0.5, 0.5, -0.5, -0.5])]
)
def test_gigpo_by_hand(args, expected):
    script = in_order("+", "+0", "1", "0")
    (episode,) = play(Told(), script, name="grpo", group_size=2, advantage="gigpo.py:gigpo", args=args)
    assert by_trajectory(episode) == pytest.approx(expected)


def test_forks_share_a_beginning_and_each_reply_gets_its_reward():
    def script(prompt, place):
        return next(endings) if "+" in prompt else "+"

    endings = iter("123" * 20)
    settings = {"rollout": "forks.py:strategy", "advantage": "forks.py:RunningBaseline"}
    episodes = play(Told(), script, seeds=range(8), group_size=1, args={"forks": 2}, **settings)
    shapes = {tuple(len(decision.candidates) for decision in episode.decisions) for episode in episodes}
    assert shapes == {(1, 3), (3, 1, 1, 1)}
    for episode in episodes:
        for first in episode.decisions[0].candidates:
            plays = [play for play in episode.trajectories if play.moves[0].candidate is first]
            returns = [play.rewards["a"].team for play in plays]
            assert first.reward.team == pytest.approx(sum(returns) / len(returns))
        assert episode.own_plays()[0].moves[0].candidate is episode.decisions[0].candidates[0]


def test_counterfactual_credit_by_hand():
    def echo(prompt, place):  # b earns the number that a has said
        said = re.search(r"\+0/(\d)", prompt)
        return said[1] if said else next(messages)

    messages = iter(["+0/1", "+0/5"])
    settings = {"rollout": "counterfactual.py:strategy", "advantage": "counterfactual.py:advantage"}
    args = {"agent": "a", "message": "+0/2"}
    (episode,) = play(Told(agents="ab"), echo, group_size=2, args=args, **settings)
    # a has 2, 10 and, with the fixed message, 4. b has 1 and 5.
    assert by_trajectory(episode) == [-2, -2, 6, 2, None, None]


async def two_endings(tree, settings):
    (root,) = await tree.begin()
    shared, alone = await tree.expand(root, 2)
    return await tree.expand(shared, 2) + await tree.expand(alone, 1)


@pytest.mark.parametrize("name", ["grpo", "flow_grpo"])
def test_a_reply_on_several_trajectories_gets_their_mean(name):
    script = in_order("+", "+0", "0", "6", "0")
    (episode,) = play(Told(), script, name=name, divide_by_std=False, rollout=here(two_endings))
    assert by_trajectory(episode) == [1, -2, 1, 4, -2, -2]


class Counting:
    """Compares a problem's replies, and counts the steps."""

    def __init__(self):
        self.steps = 0

    def __call__(self, episodes, settings):
        self.steps += 1
        self.metrics = {"steps": self.steps, "episodes": len(episodes)}
        advantages = {}
        for episode in episodes:
            rewards = {reply: reply.reward.total() for _, reply in episode.moves()}
            advantages |= {reply: reward - min(rewards.values()) for reply, reward in rewards.items()}
        return advantages


class SavedCounting(Counting):
    def state(self):
        return {"steps": self.steps}

    def restore(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("estimator", [Counting, SavedCounting])
def test_state_advances_once_a_step_under_dynamic_sampling(quick, estimator):
    settings = {"env.id": "toy_envs:HalfTied", "algorithm.name": "dapo", "train.episodes_per_step": 4}
    metrics = train(quick, settings | {"algorithm.advantage": estimator}, out="run").metrics
    assert list(metrics["algorithm/steps"]) == [1, 2]
    assert list(metrics["algorithm/episodes"]) == list(4 + metrics["train/refilled"]) == [8, 8]


def test_a_strategy_and_an_estimator_with_state_resume_exactly(quick):
    whole = train(quick, FORKS | {"train.steps": 3}, out="whole")
    train(quick, FORKS | {"train.steps": 1}, out="parts")
    train("parts/config.yaml", ["train.steps=3"], out="parts", resume=True)
    assert learned(whole) == {"speaker", "listener"}
    assert whole.metrics["algorithm/baseline/speaker"].nunique() == 3
    assert adapters("parts") == adapters(whole) and timeless("parts").equals(timeless(whole))
    with pytest.raises(InputError, match=r"algorithm\.args\.forks"):
        train("parts/config.yaml", ["algorithm.args.forks=3"], out="parts", resume=True)


def test_a_copy_of_spiral_outside_the_package_trains_as_the_built_in(quick):
    shutil.copy(spiral.__file__, "my_spiral.py")
    game = {"env.id": "toy_games:FirstMove", "algorithm.group_size": 1, "train.steps": 3}
    built_in = train(quick, game | {"algorithm.name": "spiral"}, out="built_in")
    copied = {"algorithm.name": "grpo", "algorithm.advantage": "my_spiral.py:RoleBaseline"}
    copy = train(quick, game | copied, out="copy")
    assert learned(copy) == {"x", "o"} and adapters(copy) == adapters(built_in)
    assert list(copy.metrics["algorithm/x"]) == list(built_in.metrics["baseline/x"])


def test_copies_of_at_grpos_parts_play_as_the_built_in():
    shutil.copy(Path(spiral.__file__).with_name("at_grpo.py"), "copy.py")
    parts = {"name": "grpo", "rollout": "copy.py:branching", "advantage": "copy.py:at_grpo"}
    copied, built_in = (play(Told(turns=2), lambda prompt, place: f"+{place}", **how) for how in (parts, {}))
    assert any(map(any, map(by_trajectory, built_in)))
    assert list(map(by_trajectory, copied)) == list(map(by_trajectory, built_in))


SEEN = []


def loss_of_first(tokens, settings):
    replies = tokens.ids.split(tokens.reply.bincount().tolist())
    SEEN.extend((role, *ids.tolist()) for role, ids in zip(tokens.roles, replies, strict=True))
    return settings.args["scale"] * tokens.of_role("first") * -tokens.advantages * tokens.logprobs


def test_a_loss_gets_the_ids_the_roles_and_its_settings(quick):
    parts = {"algorithm.loss": loss_of_first, "algorithm.args.scale": 2, "env.id": Relay}
    run = train(quick, parts | {"policies": "shared", "algorithm.name": "grpo", "train.steps": 1}, out="run")
    assert (run.config.algorithm.loss, run.config.env.id) == (f"{__name__}:loss_of_first", "toy_envs:Relay")
    assert sorted(SEEN) == sorted((row.role, *row.reply_ids) for row in run.rollouts().itertuples())
    assert run.metrics["role/second/loss"][0] == 0 != run.metrics["role/first/loss"][0]


def test_the_manuals_loss_and_recipe_are_the_ones_that_train(quick):
    def first_step(name, *overrides):
        return train(quick, ["train.steps=1", "algorithm.name=grpo", *overrides], out=name)

    ours = first_step("ours")
    cispo = first_step("cispo", "algorithm.loss=cispo.py:cispo").metrics
    norm, loss = "policy/first/grad_norm", "policy/first/loss"
    assert cispo[norm][0] == pytest.approx(ours.metrics[norm][0], rel=1e-4)  # at ratio 1
    assert cispo[loss][0] != pytest.approx(ours.metrics[loss][0], abs=1e-3)
    recipe = "recipes.brevity.id=brevity.py:Brevity", "recipes.brevity.args.cost=0.5"
    before, after = ours.rollouts(), first_step("brief", *recipe).rollouts()
    costs = before["advantage"] - after["advantage"]
    assert list(costs) == pytest.approx(list(0.5 * before["reply_ids"].map(len)), abs=1e-5)


def test_a_function_without_a_name_is_refused():
    with pytest.raises(InputError, match=r"algorithm\.advantage.*top level of a file"):
        load_config("quickstart", {"algorithm.advantage": lambda episode, settings: {}})


def test_settings_that_nothing_reads_are_refused(quick):
    with pytest.raises(InputError, match=r"algorithm\.args has no effect without a function of your own"):
        train(quick, ["algorithm.args.width=3"], out="run")


CLASS = "class part:\n    def __call__(self, episodes, settings):\n        return {}\n"
RESTORE = "    def restore(self, state): ...\n"
EACH = "def part(episode, settings):\n    return {reply: %s for _, reply in episode.moves()}"


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("rollout", "def part(tree, settings): ...", "async def"),
        ("rollout", "async def part(tree): ...", r"the arguments \(tree, settings\)"),
        (
            "rollout",
            "async def part(tree, settings):\n    settings.args['width']",
            "KeyError: 'width'.*line 2",
        ),
        ("rollout", "async def part(tree, settings):\n    return await tree.begin()", "play_out"),
        ("advantage", "def part(episode, settings):\n    return [1]", "must return a dict.*not a list"),
        ("advantage", "def part(episode, settings):\n    return {episode: 1}", "keyed by the candidates"),
        ("advantage", "def part(episode, settings):\n    1 / 0", "ZeroDivisionError.*line 2"),
        ("advantage", EACH % "None", "None in place of a number"),
        ("advantage", EACH % "reply.reward", "Reward.* in place of a number"),
        ("advantage", EACH % "[1, 2]", "2 values for 1 sampled tokens"),
        ("advantage", EACH % "[1, [2]]", "in place of a number"),
        ("advantage", "class part: ...", "needs a method __call__"),
        ("advantage", CLASS + "    def __init__(self, decay): ...", "must take no arguments"),
        ("advantage", CLASS + RESTORE, r"both state\(\) and restore"),
        ("advantage", CLASS + RESTORE + "    def state(self): return {1, 2}", "only JSON values.*set"),
        ("advantage", CLASS + RESTORE + "    def state(self): return [{1: 2}]", "has the key 1"),
        ("advantage", CLASS + "    metrics = {'mean': [1, 2]}", "metrics must be a dict of numbers"),
    ],
)
def test_a_mistake_is_reported_with_its_file(key, code, message):
    reference = own(code)
    with pytest.raises(InputError, match=rf"(?s)algorithm\.{key}: mine\.py:part.*{message}"):
        episodes = play(Told(), lambda prompt, place: "1", **{key: reference})
        choose_algorithm(AlgorithmSettings(**{key: reference})).assign_advantages(episodes, None)


def test_an_advantage_that_is_not_finite_stops_the_run():
    with pytest.raises(TrainingError, match=r"mine\.py:part gave an advantage that is not finite"):
        play(Told(), lambda prompt, place: "1", advantage=own(EACH % "float('nan')"))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("tokens.logprobs.sum()", "one value for each token"),
        ("tokens.advantages", "has no gradient"),
        ("tokens.mask", "AttributeError.*line 2"),
    ],
)
def test_a_mistake_in_a_loss_is_reported_with_its_file(quick, result, message):
    with pytest.raises(InputError, match=rf"(?s)mine\.py:part.*{message}"):
        train(quick, {"algorithm.loss": own(f"def part(tokens, settings):\n    return {result}")}, out="run")


def test_a_fault_of_the_sampler_is_not_blamed_on_the_strategy():
    with pytest.raises(ZeroDivisionError):
        play(Told(), ScriptedSampler(lambda prompt, place: 1 / 0), rollout="forks.py:strategy")


def test_a_strategy_need_not_expect_a_tree_that_failed():
    (episode,) = play(Told(), lambda prompt, place: "1", context=1, rollout=here(two_endings))
    assert episode.failure and not episode.trajectories


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forks", "counterfactual"])
def test_the_manuals_configurations_train_with_overlap(tiny, name):
    small = {"model.name": tiny(), "train.steps": 3, "train.episodes_per_step": 2, "eval.every": 0}
    run = train(f"{name}.yaml", small | {"train.max_staleness": 1}, out="run")
    assert run.metrics["train/max_staleness"].max() == 1
    assert set(run.rollouts().dropna(subset="advantage")["role"]) == {"scout", "seeker"}


@pytest.mark.slow
def test_the_manuals_sweep_varies_the_weight(tiny):
    paying = f"{Path(__file__).parents[1]}/toy_envs.py:Relay"
    small = [f"model.name={tiny()}", "train.steps=1", "eval.episodes=2", "seeds=[0]", f"env.id={paying}"]
    report = sweep("gigpo.yaml", small, out="runs")
    assert not report.problems
    runs = [path.parent for path in Path("runs").rglob("run.json")]
    weights = {load_config(run / "config.yaml").algorithm.args["step_weight"] for run in runs}
    assert weights == {0, 1} and adapters(runs[0]) != adapters(runs[1])


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_they_train_and_resume_on_ray_as_in_one_process(quick):
    late_reward = f"{Path(__file__).parents[1]}/toy_envs.py:LateReward"
    settings = FORKS | {"env.id": late_reward, "algorithm.loss": "cispo.py:cispo"}
    alone = train(quick, settings, out="alone")
    settings |= {"ray": {"rollout_workers": 1, "learners": 1}}
    train(quick, settings | {"train.steps": 1}, out="ray")
    run = train(quick, settings, out="ray", resume=True)
    columns = ["step", "episode", "decision", "reply", "advantage"]
    assert run.rollouts(columns=columns).equals(alone.rollouts(columns=columns))
    assert learned(run) == {"speaker", "listener"}


@pytest.mark.slow
def test_a_script_can_pass_what_it_defines(quick):
    call = f"""
import sys, marl_llm
parts = {{"algorithm.rollout": strategy, "algorithm.advantage": RunningBaseline}}
settings = parts | {{"algorithm.args.forks": 2, "train.steps": int(sys.argv[1])}}
marl_llm.train({quick!r}, settings, out="script", resume=True)
"""
    Path("script.py").write_text(Path("forks.py").read_text() + call)
    shutil.copy(Path(__file__).parents[1] / "toy_envs.py", "toy_envs.py")
    for steps in "12":
        subprocess.run([sys.executable, "script.py", steps], check=True)
    by_name = train(quick, FORKS | {"env.id": "toy_envs:Relay"}, out="by_name")
    assert adapters("script") == adapters(by_name)
