"""Records what a release promises, for `test_released.py`: python tests/released/record.py NAME"""

import hashlib
import inspect
import json
import sys
import tempfile
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import marl_llm
from marl_llm.env.registry import ENTRY_POINT_GROUP, env_names, open_environment
from marl_llm.env.splits import SPLITS
from marl_llm.sandbox.run import missing_sandbox
from marl_llm.teams.export import export_team
from marl_llm.types import as_given
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import problem_seed

ROOT = "<root>"  # stands for the folder that the files were written in
TEXT = (".json", ".yaml", ".md")
_PLAIN = (type(None), bool, int, float, str)
_OTHERS_PROBLEMS = ("program", "classic", "textarena", "reasoning_gym", "verifiers")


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
            prompts = [{agent: as_given(prompt) for agent, prompt in due.items()} for due in prompts]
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
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in environments().items()]
    (here / f"{name}.json").write_text('{"environments": {\n' + ",\n".join(lines) + "\n}}\n")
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
