"""Records what a release promises, for `test_released.py`: python tests/released/record.py NAME"""

import hashlib
import inspect
import json
import re
import sys
import tempfile
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import typer

import marl_llm
from marl_llm.algorithms import ALGORITHMS, choose_algorithm
from marl_llm.cli import app
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.loading import flatten, preset_names
from marl_llm.config.recipes import RecipeSettings
from marl_llm.env.registry import ENTRY_POINT_GROUP, env_names, open_environment
from marl_llm.env.splits import SPLITS, problem_seed
from marl_llm.problems import Problems, Row
from marl_llm.runs.run import Run
from marl_llm.sandbox.run import missing_sandbox
from marl_llm.teams.export import export_team
from marl_llm.teams.team import Team
from marl_llm.tools import Toolbox
from marl_llm.utils.aio import run_sync

ROOT = "<root>"  # stands for the folder that the files were written in
TEXT = (".json", ".yaml", ".md")
_PLAIN = (type(None), bool, int, float, str)
_PUBLIC = ("marl_llm", "marl_llm.grading", "marl_llm.problems", "marl_llm.tools")
_BUILT_BY_USERS = ("Transition", "Limits", "Tool", "Toolbox", "Judge", "Document", "Event")
_OTHERS_PROBLEMS = ("program", "classic", "textarena", "reasoning_gym")


def parameters(prefix, function):
    """By name: the place if it has one, and the default."""
    found = {}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "required" if each.default is each.empty else each.default
        found[f"{prefix}({each.name})"] = [
            None if each.kind is each.KEYWORD_ONLY else place,
            default if isinstance(default, _PLAIN) else "some",
        ]
    return found


def interface(manual=None):
    """With a `manual`, only the methods that it names."""
    found = dict.fromkeys((f"preset {name}" for name in preset_names()), True)
    for module in map(import_module, _PUBLIC):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = True
            if inspect.isfunction(value := getattr(module, name)) or name in _BUILT_BY_USERS:
                found |= parameters(f"{module.__name__}.{name}", value)
    for kind in marl_llm.TextEnv, Run, Team, Row, Problems, Toolbox:
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name[0] != "_" and (manual is None or re.search(rf"[`.]{name}[`(]", manual)):
                found |= parameters(f"{kind.__name__}.{name}", method)
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"marl-llm {name} {flag}": True for each in command.params for flag in each.opts}
    everything = {"roles": {"ROLE": {}}, "recipes": dict.fromkeys(RecipeSettings.model_fields, True)}
    found |= flatten(marl_llm.load_config(everything).model_dump(), "key ")
    for name in ALGORITHMS:
        settings = choose_algorithm(AlgorithmSettings(name=name)).settings
        found[name] = [settings.divide_by_std, settings.loss_normalization, settings.ratio]
    return json.loads(json.dumps(found))


def environments():
    """Each one's arguments, and a digest of its first problems' prompts, from which their splits follow."""
    found = {}
    for name in env_names():
        found |= parameters(f"env {name}", entry_points(group=ENTRY_POINT_GROUP)[name].load())
        if name in _OTHERS_PROBLEMS:
            continue
        environment = open_environment(name, {})
        for split in SPLITS:
            begin = partial(environment.begin, split=split)
            prompts = [run_sync(begin(problem_seed(split, 0, index))).view.prompts for index in range(5)]
            text = json.dumps(prompts, default=lambda _: "picture")  # fonts differ between Pillow's releases
            found[f"env {name} {split}"] = hashlib.sha256(text.encode()).hexdigest()[:12]
    for split in SPLITS:
        tasks = (marl_llm.make_env("visual_arft").start(seed, split).task for seed in range(5))
        found[f"env visual_arft {split} words"] = [[*task.answers, *task.damage] for task in tasks]
    return found


def write_files(root):
    from tiny_models import save_tiny_model
    from tiny_vision import save_seeing_model

    small = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 2}
    base = {
        "model": {"name": save_tiny_model(root / "model", "llama", **small), "dtype": "float32"},
        "lora": {"rank": 2, "targets": ["v_proj"]},
        "env": {"id": "plan_path", "args": {"max_turns": 1}, "levels": {"a": {"distance": 1}, "b": {}}},
        "roles": {"driver": {"system": "Drive."}},
        "algorithm": {"name": "grpo", "group_size": 2},
        "sampling": {"max_new_tokens": 2},
        "train": {"steps": 2, "episodes_per_step": 2, "lr": 0.01},
        "eval": {"every": 2, "episodes": 2},
        "supervised": {"steps": 1, "batch": 2},
        "recipes": {"relift": {"batch": 3}, "sec": True},
    }
    sweep = {"base": base, "seeds": [0], "variants": {"one": {"train.full": ["navigator"]}}}
    (root / "sweep.yaml").write_text(json.dumps(sweep))
    assert not marl_llm.sweep(root / "sweep.yaml", out=root / "sweep").problems
    export_team(root / "sweep/one/seed-0", root / "team")

    base |= {"roles": {}, "supervised": {}, "recipes": {}}
    seeing = save_seeing_model(root / "seeing", "idefics3", text=small)
    runs = {
        "game": {"env": {"id": "kuhn_poker"}, "policies": "shared", "algorithm.name": "spiral"}
        | {"recipes.self_play.every": 1, "train.episodes_per_step": 4},
        "pictures": {"env": {"id": "toy_pictures:Looking", "args": {"turns": 1}}, "model.name": seeing}
        | {"model.image_args": {"do_image_splitting": False}},
    }
    for name, overrides in runs.items():
        marl_llm.evaluate(marl_llm.train(base, overrides, out=root / "runs" / name))


def main(name):
    assert not missing_sandbox(), "some environments need the sandbox"
    here = Path(__file__).parent
    assert not (here / f"{name}.json").exists(), "what a release recorded is never rewritten"
    sys.path.append(str(here.parent))
    manual = "".join(page.read_text() for page in (here.parents[1] / "docs").rglob("*.md"))
    record = {"interface": interface(manual), "environments": environments()}
    lines = {
        part: [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in own.items()] for part, own in record.items()
    }
    parts = (f'"{part}": {{\n' + ",\n".join(own) + "\n}" for part, own in lines.items())
    (here / f"{name}.json").write_text("{" + ",\n".join(parts) + "}\n")
    with tempfile.TemporaryDirectory() as root, ZipFile(here / f"{name}.zip", "w", ZIP_DEFLATED) as archive:
        write_files(Path(root))
        for path in sorted(filter(Path.is_file, Path(root).rglob("*"))):
            if not ({"tensorboard", "report"} & set(path.parts) or path.suffix == ".log"):
                content = path.read_bytes()
                if path.suffix in TEXT:
                    content = content.replace(root.encode(), ROOT.encode())
                    content = content.replace(bytes(here.resolve().parents[1]), b"/clone")
                archive.writestr(str(path.relative_to(root)), content)


if __name__ == "__main__":
    main(sys.argv[1])
