"""The accuracy of a named damage, of a repaired picture and of a search query, each from 0 to 1."""

import functools
import threading
from typing import Any

import numpy as np
from PIL import Image

from marl_llm import InputError, untimed

_COMPARED = (96, 96)  # pixels
_loading = threading.Lock()


def damage_accuracy(named: frozenset[str], true: frozenset[str]) -> float:
    """1 for the exact set, and 0.5 for only the rotation of a pair."""
    is_half = len(true) == 2 and len(named) == 1 and named < true and min(named).startswith("rotation")
    return 1.0 if named == true else 0.5 * is_half


def repair_accuracy(result: Image.Image, before: Image.Image, clean: Image.Image) -> float:
    """The share of the way to `clean` that `result` has come. `before` and a blank picture earn 0."""
    ours, start, wanted = (
        np.asarray(each.convert("L").resize(_COMPARED), float) for each in (result, before, clean)
    )
    distance, *baselines = (np.abs(each - wanted).mean() for each in (ours, start, np.median(wanted)))
    return float(max(0.0, 1 - distance / min(baselines)) if min(baselines) else distance == 0)


def query_accuracy(query: str, written: str, embedder: str) -> float:
    """The cosine between two queries under the sentence model `embedder`; 0 if it is below 0.5."""
    import torch  # slow to import

    with untimed(), _loading, torch.no_grad():
        tokenizer, model = _embedder(embedder)
        ours, theirs = (
            model(**tokenizer(text or " ", truncation=True, max_length=256, return_tensors="pt"))[0][0].mean(
                0
            )
            for text in (query, written)
        )
    cosine = round(torch.cosine_similarity(ours, theirs, dim=0).item(), 5)
    return cosine if cosine >= 0.5 else 0.0


@functools.cache
def _embedder(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    except (OSError, ValueError) as error:
        raise InputError(f"env.args.embedder: cannot load '{name}': {str(error).splitlines()[0]}") from error
