"""What tests read from a run's folder."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from marl_llm import load_run


def adapters(run):
    return {path.parent.name: path.read_bytes() for path in Path(run).glob("adapters/*/*.safetensors")}


def learned(run):
    files = Path(run).glob("adapters/*/*.safetensors")
    return {
        path.parent.name
        for path in files
        if any(v.any() for k, v in load_file(path).items() if "lora_B" in k)
    }


def timeless(run):
    metrics = load_run(run).metrics
    return metrics.drop(columns=[tag for tag in metrics if tag.startswith("time/")])


def assert_same_gradients(run, expected, step=1, tolerance=1e-5):
    """Compares Adam's first moments, which after one update are a tenth of the gradient."""
    got, one = (load_file(each.path / f"checkpoints/step-{step:06}.safetensors") for each in (run, expected))
    assert {key: got[key].shape for key in got if "files/" not in key} == {
        key: one[key].shape for key in one if "files/" not in key
    }
    for owner in "policy/first/", "policy/second/":
        names = [name for name in one if name.startswith(owner) and name.endswith("exp_avg")]
        a, b = (torch.cat([state[name].flatten() for name in names]) for state in (got, one))
        print(owner, "relative difference", error := ((a - b).norm() / b.norm()).item())
        assert error < tolerance
