"""Runs the notebooks in a kernel, with their settings cell followed by ours."""

import re
from pathlib import Path

import pytest
from recorded import once, record
from scripted import play

from marl_llm import load_run, make_env

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def execute(name, folder, settings, *more_cells):
    """Gives each kind of output, as text. Only the working folder is the test's own."""
    notebook = nbformat.read(NOTEBOOKS / name, 4)
    (place,) = [i for i, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", ())]
    notebook.cells.insert(place + 1, nbformat.v4.new_code_cell(settings))
    notebook.cells += map(nbformat.v4.new_code_cell, more_cells)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    shown = {}
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        for kind, content in (output.get("data") or {output.name: output.text}).items():
            shown.setdefault(kind, []).append(str(content))
    return shown


def small(model):
    sizes = {"train.steps": 2, "train.episodes_per_step": 2, "eval.every": 1, "eval.episodes": 2}
    return {"model.name": model, "model.device": "cpu", "model.dtype": "float32", **sizes}


@pytest.mark.slow
def test_training(tiny, tmp_path):
    shown = execute("1_train.ipynb", tmp_path, f"OVERRIDES, RUN = {small(tiny())}, 'run'")
    assert len(shown["image/png"]) == 2
    assert re.search(r"step 2: .*untrained: .*trained: .*swapped: \d+%", "".join(shown["stdout"]), re.DOTALL)


def test_the_analysis_finds_a_planted_culprit(tmp_path):
    env = make_env("plan_path", wall_density=0, distance=2, max_turns=2)

    def team(mute=None):
        def script(prompt, place):
            if visible_text := re.search(r"Navigator: (\w*)", prompt):
                return "what" if mute == "driver" or place else visible_text[1]
            return "hm" if mute == "navigator" else re.search(r"Goal: (?:level, )?(\w+)", prompt)[1]

        return script

    train = [play(env, team(mute), group_size=2) for mute in ("navigator", None)]
    validation = {
        step: once(env, team(mute), (0, 1)) for step, mute in enumerate(["navigator", "driver", None], 1)
    }
    record(tmp_path / "run", train, validation)
    checks = """
assert blame.to_dict("list") == {"navigator": [2, 0, 0], "driver": [0, 2, 0]}
assert messages.loc["navigator", "'hm'"].tolist() == [1, 0]
assert groups.groupby(["role", "step"])[kinds].mean().idxmax(axis="columns").to_dict() == {
    ("driver", 1): "silent, failed", ("driver", 2): "signal",
    ("navigator", 1): "silent, failed", ("navigator", 2): "silent, succeeded",
}
"""
    shown = execute("2_analyse_rollouts.ipynb", tmp_path, "RUN = 'run'", checks)
    assert len(shown["image/png"]) == 2
    assert sum(html.startswith("<iframe") for html in shown["text/html"]) == 1


@pytest.mark.slow
def test_writing_an_environment(tiny, tmp_path):
    shown = execute("3_write_an_environment.ipynb", tmp_path, f"OVERRIDES, RUN = {small(tiny())}, 'run'")
    assert "No findings." in "".join(shown["stdout"])
    assert load_run(tmp_path / "run").rollouts()["board"].str.contains(" wants ").all()
    assert shown["text/html"][0].startswith("<iframe")


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_no_outputs_are_committed_and_links_lead_somewhere(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    links = [
        link
        for cell in cells
        if cell.cell_type == "markdown"
        for link in re.findall(r"\]\((.*?)\)", cell.source)
    ]
    assert links and [link for link in links if not (NOTEBOOKS / link.partition("#")[0]).exists()] == []
