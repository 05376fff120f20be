"""Runs the code that the docs print, and checks the names, paths and links in them."""

import importlib
import io
import json
import pkgutil
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from scripted import in_order, play
from servers import served

from marl_llm import evaluate, load_config, make_env, train
from marl_llm.config.loading import flatten, preset_names
from marl_llm.config.schema import Config, RoleSettings
from marl_llm.env.registry import open_environment
from marl_llm.methods import choose_algorithm
from marl_llm.policies.policy import assign_policies
from marl_llm.recipes.l2t import step_rewards
from marl_llm.sandbox.run import missing_sandbox

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `marl-llm` command in a page's shell blocks."""
    lines = "".join(blocks(page, "sh")).splitlines()
    matches = (re.match(r"(?:\.venv/bin/)?marl-llm (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


def table(page, first_heading):
    """The columns of the table whose first heading is given, with numbers as floats."""
    text = re.search(rf"^\| {re.escape(first_heading)} \|.*?\n\n", page.read_text(), re.DOTALL | re.MULTILINE)
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text[0].strip().splitlines()[2:]]
    rows = [[float(cell) if re.fullmatch(r"[-+]?[\d.]+", cell) else cell for cell in row] for row in rows]
    return [list(column) for column in zip(*rows, strict=True)]


@pytest.fixture
def printed_files(tmp_path, monkeypatch):
    """Saves each code block that begins with a file's name, and works in their folder."""
    for page in PAGES:
        for name, code in re.findall(r"```\w+\n# (\w+\.(?:py|yaml))\n(.*?)```", page.read_text(), re.DOTALL):
            (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)


def test_the_readmes_environment(printed_files, command, tiny):
    assert command("check-env", "scouting.py:Scouting")[0] == 0
    (arguments,) = [each for each in commands(ROOT / "README.md") if "roles={}" in each]
    status, folder, _ = command(*arguments, f"model.name={tiny()}", "train.steps=1", "eval.episodes=2")
    assert status == 0
    assert {path.name for path in Path(folder.strip(), "adapters").iterdir()} == {"scout", "seeker"}


@pytest.mark.slow
def test_the_first_run(tmp_path, monkeypatch, command, tiny):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("up\nup\n"))
    small = [f"model.name={tiny()}", "train.steps=1", "train.episodes_per_step=2", "eval.episodes=2"]
    for arguments in commands(DOCS / "first_run.md"):
        status, _, errors = command(*arguments, *(small if arguments[0] == "train" else ()))
        assert status == 0, errors
    assert Path("episodes.html").exists()
    exec(*blocks(DOCS / "first_run.md", "python"), {})


@pytest.mark.slow
def test_the_first_program(tmp_path, monkeypatch, command, tiny, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("experiments").symlink_to(ROOT / "experiments")
    runpy.run_path("experiments/programs/questions.py", run_name="__main__")
    Path("questions.jsonl").write_text(capsys.readouterr().out)
    *others, serve = commands(page := DOCS / "first_program.md")
    small = [f"model.name={tiny()}", "train.steps=1", "train.episodes_per_step=2", "eval.episodes=2"]
    for arguments in others:
        status, _, errors = command(*arguments, *(small if arguments[0] == "train" else ()))
        assert status == 0, errors
    program, use = blocks(page, "python")
    assert Path("experiments/programs/plain.py").read_text().endswith(program)
    with served(serve[1]) as url:
        exec(use.replace("http://127.0.0.1:8000/v1", url), {})
    assert capsys.readouterr().out == "0.0\n"


def test_the_printed_sweep_is_the_one_that_was_run():
    (printed,) = blocks(DOCS / "first_table.md", "yaml")
    assert (ROOT / "experiments/xquad.yaml").read_text().endswith(printed)


def test_a_tracker_from_a_file(printed_files, quick):
    run = train(quick, ["trackers.own=csv_tracker.py:CsvTracker"], out="run")
    rates = enumerate(run.metrics["train/success_rate"], 1)
    assert (run.path / "success.csv").read_text().split() == [f"{step},{rate}" for step, rate in rates]


def test_the_printed_recipe_is_the_one_that_is_tested(printed_files):
    assert Path("retry.py").read_text() == (ROOT / "tests/recipes/retry.py").read_text()


def test_the_first_environment(printed_files, command, tiny):
    assert len(Path("hidden_key.py").read_text().splitlines()) <= 40
    (printed,) = blocks(DOCS / "first_environment.md", "text")
    assert command("check-env", "hidden_key.py:HiddenKey")[:2] == (0, printed)
    env = make_env("hidden_key.py:HiddenKey")
    env.reset(seed=0)
    env.step(env.state().place)
    env.step(env.observe("seeker")["prompt"].split()[-1])
    assert env.rewards == {"scout": 1, "seeker": 1}
    small = {"model.name": tiny(), "train.steps": 1, "eval.episodes": 4}
    run = train("hidden_key.yaml", small, out="runs/key")
    assert set(run.rollouts()["role"]) == {"scout", "seeker"}
    assert evaluate(run)["episodes"] == 4
    exec(*blocks(DOCS / "advantages.md", "python"), {})


def test_the_tutorials_exploit_is_found(printed_files, command):
    lenient = Path("hidden_key.py").read_text().replace("named == {state.place}", "state.place in named")
    Path("lenient.py").write_text(lenient)
    status, printed, _ = command("check-env", "lenient.py:HiddenKey")
    assert status == 1 and "exploit" in printed


def test_the_game_of_several_turns(printed_files, command):
    assert command("check-env", "guessing.py:Guessing")[0] == 0
    script = in_order(*["0", "higher"] * 5)
    (episode,) = play(make_env("guessing.py:Guessing"), script, group_size=1)
    assert [decision.agent for decision in episode.decisions] == ["guesser", "helper"] * 5
    assert episode.trajectories[0].ending == "truncated"


def test_the_game_with_payoffs(printed_files, command):
    assert command("check-env", "nim.py:Nim")[0] == 0
    env = make_env("nim.py:Nim")
    env.reset(seed=0)
    for reply in "121":
        env.step(reply)
    assert env.rewards == {"first": 1, "second": -1}


def test_a_data_set_and_a_reward_function(printed_files, tiny):
    rows = [{"question": f"What is {number} + 3?", "answer": number + 3} for number in range(20)]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = {"model.name": tiny(), "train.steps": 1, "sampling.max_new_tokens": 2}
    assert set(train("single_agent.yaml", small, out="run").rollouts()["role"]) == {"solver"}
    env = make_env("workflow", **load_config("single_agent.yaml").env.args)
    env.reset(seed=0)
    env.step(str(int(re.search(r"(\d+) \+", str(env.observe("solver")))[1]) + 3))
    assert env.rewards == {"solver": 1}


def assert_scores(candidates, rewards, advantages):
    assert [candidate.reward.total() for candidate in candidates] == pytest.approx(rewards)
    assert [candidate.advantage for candidate in candidates] == pytest.approx(advantages, abs=0.005)


def test_the_worked_example_of_at_grpo(printed_files):
    messages, lookahead, *scouts = table(DOCS / "advantages.md", "scout's reply")
    answers, *seekers = table(DOCS / "advantages.md", "seeker's reply to `car`")
    script = in_order(*messages, *lookahead, *answers)
    (episode,) = play(make_env("hidden_key.py:HiddenKey"), script)
    scout, seeker = episode.played()
    assert_scores(scout.candidates, *scouts)
    assert [candidate.completion.text for candidate in seeker.candidates] == answers
    assert_scores(seeker.candidates, *seekers)


def test_the_worked_example_of_grpo(printed_files):
    messages, answers, returns, *advantages = table(DOCS / "advantages.md", "scout")
    (episode,) = play(make_env("hidden_key.py:HiddenKey"), in_order(*messages, *answers), name="grpo")
    for position, own in enumerate(advantages):
        assert_scores([path.moves[position].candidate for path in episode.trajectories], returns, own)


def test_the_worked_example_of_local_rewards():
    replies, team, local, *scores = table(DOCS / "advantages.md", "navigator's reply")
    (episode,) = play(make_env("plan_path", distance=1), in_order(*replies, *["up"] * 4))
    candidates = episode.decisions[0].candidates
    assert [candidate.reward.team for candidate in candidates] == team
    assert [candidate.reward.local for candidate in candidates] == pytest.approx(local)
    assert_scores(candidates, *scores)


def test_the_worked_example_of_marft(printed_files):
    _, values, rewards, advantages = table(DOCS / "advantages.md", "reply of")
    (episode,) = play(make_env("hidden_key.py:HiddenKey"), in_order("car", "car"), name="marft", group_size=1)
    replies = [candidate for _, candidate in episode.moves()]
    for reply, value in zip(replies, values, strict=True):
        reply.values = [value]
    found = choose_algorithm(load_config({"algorithm": {"name": "marft"}}).algorithm).advantages([episode])
    assert [sum(reward.team for reward in reply.rewards.values()) / 2 for reply in replies] == rewards
    assert [found[reply] for reply in replies] == pytest.approx(advantages, abs=0.005)


def test_the_worked_example_of_l2t():
    first, second = step_rewards([0.1, 0.2, 0.9], outcome=1, weight=0.8)
    assert f"they earn {first:.2f} and {second:.2f}" in (DOCS / "recipes.md").read_text()


@pytest.mark.skipif(bool(missing_sandbox()), reason="some presets need the sandbox")
@pytest.mark.parametrize("name", preset_names())
def test_a_preset_fits_its_environment(name):
    config = load_config(name)
    roles = open_environment(config.env.id, config.env.args).roles
    assert any(policy.trained for policy in assign_policies(config, roles).values())
    assert choose_algorithm(config.algorithm).settings.ratio


@pytest.mark.slow
@pytest.mark.parametrize("arguments", commands(DOCS / "scaling.md"), ids=" ".join)
def test_a_command_of_the_scaling_page_passes_a_dry_run(arguments, command, tiny, closed_port):
    # A stand-in with the heads of the preset's model, since those decide how it can be split.
    heads, key_heads = (32, 8) if "paper" in arguments[1] else (9, 3)
    model = tiny(hidden_size=8 * heads, num_attention_heads=heads, num_key_value_heads=key_heads)
    given = [
        re.sub(r"http://\S+", closed_port, argument)
        for argument in arguments
        if argument not in ("&", "--resume")
    ]
    code, out, error = command(*given, f"model.name={model}", "model.context=null", "--dry-run")
    assert code == 0 and "Estimated memory" in out, error


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = (
                re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                if anchor and target.is_file()
                else []
            )
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


@pytest.mark.skipif(bool(missing_sandbox()), reason="needs the sandbox")
def test_a_tool_in_ten_lines_and_an_environment_that_calls_it(printed_files, command):
    assert len(Path("units.py").read_text().splitlines()) <= 10
    env = make_env("retool", tools=["units.py:to_metres", "code"])
    env.reset(seed=0)
    assert "Converts a length" in env.observe("solver")["prompt"][0]["content"]
    env.step("<to_metres>2</to_metres>")
    assert env._game.view.splice == "<interpreter>3218.688</interpreter>"
    assert command("check-env", "measuring.py:Measuring")[0] == 0
    (episode,) = play(
        make_env("measuring.py:Measuring"),
        in_order("<to_metres>1</to_metres>", "1609"),
        group_size=1,
        max_new_tokens=99,
    )
    assert episode.trajectories[0].success


def test_the_source_paths_that_pages_name_exist():
    folders = r"(?<![\w/.-])(?:marl_llm|envs|tests|benchmarks|experiments|scripts|notebooks|\.ci)/[\w./-]*"
    missing = []
    for page in PAGES:
        text = re.sub(r"\]\([^)]*\)", "]", page.read_text())  # links are relative, and have their own test
        paths = {path.rstrip(".") for path in re.findall(folders, text)}
        missing += [f"{page.name}: {path}" for path in paths if not (ROOT / path).exists()]
    assert missing == []


def test_the_modules_that_pages_name_exist():
    names = {name for page in PAGES for name in re.findall(r"\bmarl_llm(?:\.\w+)+", page.read_text())}
    for name in sorted(names - {"marl_llm.envs", "marl_llm.md"}):  # an entry-point group, and a page
        if not name.startswith("marl_llm.rllib"):  # it needs an extra
            pkgutil.resolve_name(name)


def test_functions_are_where_the_pages_say():
    """Checks each phrase like "`Trainer.save` and `train` in [`marl_llm/FILE.py`]"."""
    phrase = r"((?:`[\w.]+`(?:, | and )?)+) in\s\[`(marl_llm/[\w/]+\.py)`\]"
    found = [match for page in PAGES for match in re.findall(phrase, page.read_text())]
    assert len(found) > 10
    for names, path in found:
        source = (ROOT / path).read_text()
        for name in re.findall(r"(?<=[`.])\w+", names):
            assert re.search(rf"(def|class) {name}\b|^{name}\b", source, re.MULTILINE), f"{name} in {path}"


def test_the_classes_in_the_architecture_exist():
    source = "".join(path.read_text() for path in (ROOT / "marl_llm").glob("**/*.py"))
    names = re.findall(r"`([A-Z][a-z]\w+)[`.]", (DOCS / "architecture.md").read_text())
    assert set(names) - set(re.findall(r"^class (\w+)", source, re.MULTILINE)) == set()


def test_the_architecture_lists_the_packages_in_their_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    packages, _ = table(DOCS / "architecture.md", "package")
    layers = re.findall(r"\(?\w+\)?", " ".join(contracts[0]["layers"]))
    present = [name.strip("()") for name in layers if list(ROOT.glob(f"marl_llm/{name.strip('()')}*"))]
    assert re.findall(r"marl_llm/(\w+)", " ".join(packages)) == present


def test_other_frameworks_options_are_mapped_to_keys_that_exist():
    keys = {*flatten(Config().model_dump()), *(f"roles.ROLE.{key}" for key in RoleSettings.model_fields)}
    for framework in ("TRL", "verl", "PettingLLMs"):
        ours = " ".join(table(DOCS / "coming_from.md", framework)[1])
        named = {key for key in re.findall(r"\w+(?:\.\w+)+", ours) if not key.startswith("env.args.")}
        assert named - keys == set()


@pytest.mark.parametrize("module", ["marl_llm", "marl_llm.grading", "marl_llm.problems", "marl_llm.tools"])
def test_the_api_reference_has_every_public_name(module):
    listed = re.findall(r"^::: .*\.(\w+)$", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    assert set(importlib.import_module(module).__all__) - set(listed) == set()
    assert f"`{module}`" in (ROOT / "CHANGELOG.md").read_text()


def test_the_citation_names_this_release():
    version = yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"]
    assert f"\nversion = {version}\n" in (ROOT / "setup.cfg").read_text()
