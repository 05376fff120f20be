"""Visual-ARFT's rewards against hand-computed values, its generated tasks, and rows in MAT's layouts."""

import json

import numpy as np
import pytest
from PIL import Image
from toy_pictures import noise

from marl_llm import InputError, ScoringError, load_image
from marl_llm.algorithms.groups import normalize
from marl_llm.env.pictures import picture_of
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import SPLITS
from marl_llm.utils.aio import run_sync
from marl_llm_envs.visual_arft.actions import query_accuracy, repair_accuracy
from marl_llm_envs.visual_arft.tasks import DAMAGES, coding_task

TURN = "from PIL import Image\nImage.open('in.png').rotate({}).save('out.png')"


def begin(seed=0, **args):
    return run_sync(open_environment("visual_arft", args).begin(seed, "test"))


def play(game, *replies):
    """Gives the last game, and each reply's reward. None is the scripted reply."""
    rewards = []
    for reply in replies:
        game = run_sync(game.step(game.scripted_reply() if reply is None else reply))
        rewards.append(game.view.rewards["agent"].total())
    return game, rewards


def step(kind, text):
    return f"<think>So.</think>\n<{kind}>{text}</{kind}>"


def from_row(tmp_path, row, **args):
    (tmp_path / "data").mkdir(exist_ok=True)
    noise(0, (40, 40)).resize((200, 200)).save(tmp_path / "data" / "clean.png")
    load_image(tmp_path / "data" / "clean.png").rotate(180).save(tmp_path / "data" / "turned.png")
    (tmp_path / "data" / "rows.json").write_text(json.dumps([row]))
    return begin(problems={"test": str(tmp_path / "data" / "rows.json")}, **args)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (step("answer", "the red bus"), 1.8),
        (step("answer", "A red, double bus."), 2.0),
        ("<answer>the red bus</answer>", 0.8),
        ("the red bus", 0.8),
        (step("answer", "the red bus") + " So.", 0.8),
        ("<think>a</think>" + step("answer", "the red bus"), 0.8),
        ("<think><code></think><answer>red double bus</answer>", 0.0),
        (step("problem", "{'none'}"), 0.0),
    ],
)
def test_an_answer_earns_its_form_and_its_f1(tmp_path, reply, reward):
    row = {"image_path": "clean.png", "problem": "What?", "context": "Before.", "type": "pre_answer"}
    game = from_row(tmp_path, row | {"solution": step("answer", "red double bus"), "gt": "SECRET"})
    assert "What?\nBefore." in (asked := str(game.view.prompts)).replace("\\n", "\n") and "bus" not in asked
    game, rewards = play(game, reply)
    assert rewards == [pytest.approx(reward)] and not game.view.prompts


def test_naming_the_damage_and_the_advantages_that_follow():
    game = begin(damage=["rotation90+dark"])
    named = ["{'dark', 'rotation90'}", "{'rotation90'}", "{'dark'}"]
    rewards = [play(game, reply)[1][0] for reply in [*(step("problem", own) for own in named), "Dark."]]
    assert rewards == [2, 1.5, 1, 0]
    assert normalize(rewards, True) == pytest.approx([1.025, 0.439, -0.146, -1.317], abs=1e-3)
    assert play(game, step("problem", "dark, rotation90"))[1] == [1]  # right, but no set of quoted names


def test_code_is_scored_by_its_result_which_replaces_the_picture():
    game, _ = play(begin(damage=["rotation180"]), None)
    task = game.state.task
    right, (reward,) = play(game, step("code", f"```python\n{TURN.format(180)}\n```"))
    assert reward == 2 and list(right.view.prompts["agent"].pictures) == [picture_of(task.clean)]
    for program, told in {
        TURN.format(0): "now the result",
        "from PIL import Image\nImage.new('L', (9, 9), 255).save('out.png')": "now the result",
        "pass": "saved no out.png",
        "open('out.png', 'w').write('text')": "it is no PNG",
        "from PIL import Image\nImage.new('1', (9, 9000)).save('out.png')": "too large or too thin",
    }.items():
        after, rewards = play(game, step("code", program))
        assert rewards == [1] and told in after.view.prompts["agent"].texts[-1]


def test_a_repair_earns_the_share_of_the_distance_that_it_closes():
    clean = np.zeros((96, 96), np.uint8)
    clean[:48] = 200
    half, dark = (Image.fromarray(own) for own in (clean * 0.75, clean // 2))
    assert repair_accuracy(half, dark, Image.fromarray(clean)) == pytest.approx(0.5)


def test_the_script_solves_every_kind_of_damage_and_no_prompt_holds_the_answer():
    for seed, damage in enumerate(["none", *DAMAGES, "rotation180+dark"]):
        game = begin(seed, damage=[damage])
        (answer,) = game.state.task.answers
        while game.view.prompts:
            assert answer not in "".join(game.view.prompts["agent"].texts)
            game, rewards = play(game, None)
            assert rewards == [2]
        assert game.view.success and game.view.turn == (1 if damage == "none" else 2)


def test_no_word_is_in_two_splits():
    none = [frozenset({"none"})]
    words = [{coding_task(seed, split, none).answers for seed in range(60)} for split in SPLITS]
    assert len(set.union(*words)) == sum(map(len, words)) > 170


def test_a_search_task_needs_its_picture_and_its_searches(tiny):
    game = begin(task="search", embedder=tiny())
    task = game.state.task
    assert task.queries[0] not in str(game.view.prompts)
    searched, rewards = play(game, None, None)
    assert rewards == [2, 2] and task.answers[0] in searched.view.prompts["agent"].texts[-1]
    assert play(searched, None)[0].view.success
    assert play(game, step("answer", task.answers[0]))[1] == [1]  # too early


@pytest.mark.slow
def test_queries_are_compared_by_their_meaning():
    written, model = "Who designed the Eiffel Tower?", "sentence-transformers/all-MiniLM-L6-v2"
    assert 0.7 < query_accuracy("architect of the Eiffel Tower", written, model) < 1
    assert query_accuracy("cheap pasta recipes", written, model) == 0


def test_rows_of_the_test_sets(tmp_path):
    row = {
        "id": 1,
        "question": "What is in [0, 0, 500, 1000]?",
        "answers": ["A", "the other"],
        "split": "hard",
    }
    row |= {"ori_image_path": "clean.png", "processed_image_path": "turned.png"}
    game, rewards = play(
        from_row(tmp_path, row | {"type": ["rotation180"]}),
        None,
        step("code", TURN.format(180)),
        step("answer", "other"),
    )
    assert rewards == [2, 2, 2] and game.view.success
    crop = "from PIL import Image\nImage.open('in.png').crop((0, 0, 100, 200)).save('out.png')"
    assert play(from_row(tmp_path, row | {"type": ["crop"]}), None, step("code", crop))[1] == [2, 2]

    row = {"id": 1, "question": "Who built it?", "answer": ["Ada"], "image_path": "clean.png"}
    with pytest.raises(InputError, match="need a collection"):
        from_row(tmp_path, row)
    (tmp_path / "notes.txt").write_text("The bridge was built by Ada.\n\nOther things.")
    game, rewards = play(
        from_row(tmp_path, row, documents=str(tmp_path / "notes.txt")), step("search", "bridge")
    )
    assert "built by Ada" in game.view.prompts["agent"].texts[-1] and play(game, None)[0].view.success
    with pytest.raises(InputError, match=r"line 1.*lost\.png' is missing"):
        from_row(tmp_path, row | {"image_path": "lost.png"})


def test_a_training_row_of_code_is_scored_against_what_its_own_code_makes(tmp_path):
    written = (
        TURN.format(180)
        .replace("in.png", "path_to_input_image.jpg")
        .replace("out.png", "path_to_output_image.jpg")
    )
    row = {"image_path": "turned.png", "problem": "What?", "context": "", "type": "pre_code"}
    game = from_row(tmp_path, row | {"solution": step("code", f"```python\n{written}\n```")})
    assert play(game, step("code", TURN.format(180)))[1][0] > 1.9 and play(game, step("code", "pass"))[1] == [
        1
    ]
    with pytest.raises(ScoringError, match="own code fails"):
        play(
            from_row(tmp_path, row | {"solution": step("code", "import nothing")}),
            step("code", TURN.format(0)),
        )


@pytest.mark.parametrize("args", [{"hops": 2}, {"task": "search", "damage": ["dark"]}, {"damage": ["blur"]}])
def test_arguments_that_cannot_apply_are_refused(args):
    with pytest.raises(InputError, match=r"has no effect|is not generated"):
        begin(**args)
