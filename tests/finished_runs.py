"""What tests read from a run's folder."""

from pathlib import Path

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
