import contextlib
import functools
import os
import socket

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models only lose from more
os.environ |= {  # no library may report to its makers
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",  # which is read first
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a small model with random weights: tiny("qwen3", vocab_size=500)."""
    from tiny_models import save_tiny_model

    saved = {}

    def folder(family="llama", **changes):
        if (key := repr((family, changes))) not in saved:
            saved[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **changes)
        return saved[key]

    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a small model that takes pictures: seeing("gemma3")."""
    from tiny_vision import save_seeing_model

    return functools.cache(
        lambda family="idefics3": save_seeing_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture
def quick(tiny):
    """A configuration that trains in a moment."""
    return {
        "model": {"name": tiny(), "device": "cpu", "dtype": "float32"},
        "env": {"id": "toy_envs:Relay", "isolation": "thread"},
        "sampling": {"max_new_tokens": 3},
        "train": {"steps": 2, "episodes_per_step": 3, "lr": 0.01},
        "eval": {"every": 0, "episodes": 6},
    }


@pytest.fixture
def command(capsys):
    """Runs the command line in this process; gives the exit code, standard output and standard error."""
    from marl_llm.cli import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, args)))
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def start_trainer():
    """Builds a trainer from a configuration and overrides, with no run folder. It ends with the test."""
    from marl_llm import load_config
    from marl_llm.training.preflight import preflight
    from marl_llm.training.trainer import Trainer

    with contextlib.ExitStack() as resources:
        yield lambda *config: Trainer(
            resources.enter_context(preflight(load_config(*config))), None, resources
        )
