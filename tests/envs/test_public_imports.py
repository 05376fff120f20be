"""Users copy the built-in environments, so those import only what `CHANGELOG.md` promises."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import marl_llm_envs

PUBLIC_MODULES = ("marl_llm", "marl_llm.grading", "marl_llm.problems", "marl_llm.tools")
ENVS = Path(marl_llm_envs.__file__).parent


def private_imports(source):
    """A plain `import marl_llm` counts too, since its attributes lead anywhere."""
    private = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            private += [alias.name for alias in node.names if alias.name.split(".")[0] == "marl_llm"]
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "marl_llm":
            public = import_module(node.module).__all__ if node.module in PUBLIC_MODULES else ()
            private += [f"{node.module}.{alias.name}" for alias in node.names if alias.name not in public]
    return private


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("from marl_llm import TextEnv, types", ["marl_llm.types"]),
        ("from marl_llm.types import Split", ["marl_llm.types.Split"]),
        ("def late():\n    from marl_llm.problems import hub", ["marl_llm.problems.hub"]),
        ("import marl_llm.utils.aio as aio, re", ["marl_llm.utils.aio"]),
        ("from marl_llm.tools import Tool\nfrom marl_llm_envs.common import maze", []),
    ],
)
def test_the_check_finds_a_private_name(source, private):
    assert private_imports(source) == private


def test_the_environments_import_only_public_names():
    imports = {str(path.relative_to(ENVS)): private_imports(path.read_text()) for path in ENVS.rglob("*.py")}
    assert "sudoku.py" in imports
    assert {path: names for path, names in imports.items() if names} == {}


def test_the_environments_import_neither_torch_nor_pandas():
    script = (
        "import importlib, pkgutil, sys, marl_llm_envs as envs\n"
        "for module in pkgutil.walk_packages(envs.__path__, 'marl_llm_envs.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*(name in sys.modules for name in ('marl_llm.rollout.judge', 'torch', 'pandas')))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False False\n"
