"""The benchmark's parts, on a small model of the kind that it builds for a GPU. Nothing here is timed."""

import importlib
import json
import runpy
from pathlib import Path

import pytest
from transformers import AutoTokenizer

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from step import Bench
    from workloads import SMALL, write_random_model

    return Bench(write_random_model(tmp_path / "model", 8, **SMALL), "cpu", "float32", 1, tmp_path)


def test_prompts_have_the_stated_shape(bench):
    chats = json.loads(Path(bench.prompts("short")).read_text())
    ids = AutoTokenizer.from_pretrained(bench.model).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    first_difference = next(
        place for place, column in enumerate(zip(*ids, strict=True)) if len(set(column)) > 1
    )
    assert (set(map(len, ids)), first_difference) == ({256}, 155)


@pytest.mark.slow
def test_every_contender_runs_with_no_download(bench):
    pytest.importorskip("trl")
    packed, plain = bench.ours("short"), bench.ours("short", "model.packed=false")
    assert packed["tokens_represented"] == plain["tokens_computed"] == 2 * 32 * (256 + 15)
    assert packed["tokens_computed"] == pytest.approx(2 * (155 + 8 * 101 + 32 * 15), abs=30)
    trl = bench.peer("trl", "short")
    assert trl["peak_gb"] > 0.1 and 0 < trl["rollout_s"] < trl["step_s"]


@pytest.mark.slow
def test_trl_gets_the_decisions_of_a_delegating_team(bench):
    pytest.importorskip("trl")
    assert bench.delegation()["sampled_tokens"] >= 8 * 4 * 4 * 16  # and any fair plays
    trl = bench.trl_on_our_prompts()
    assert len(json.loads((bench.scratch / "played.json").read_text())) == 2 * 8 * 4
    assert 0 < trl["rollout_s"] < trl["step_s"]


@pytest.mark.slow
def test_the_format_benchmark_compares_replies_of_equal_lengths(tiny, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(
        "sys.argv", ["formats.py", "--model", tiny(), "--rows=2", "--tokens=30", "--rounds=1"]
    )
    runpy.run_path(str(BENCHMARKS / "formats.py"), run_name="__main__")
    assert json.loads(capsys.readouterr().out)["tokens"] == 2 * 29


@pytest.mark.slow
def test_the_episode_case_has_uneven_replies_and_learns_from_them_on_random_weights(bench):
    result = bench.dialogue()
    assert 4 * 128 < result["sampled_tokens"] < 12 * 128  # of 128 replies, which may have 16 tokens
    assert result["tied"] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda script: script.stem)
def test_every_benchmark_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    assert Path(importlib.import_module(script.stem).__file__) == script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "result"),
    [("batching", "of ideal"), ("isolation", "process: start"), ("workers", "four workers")],
)
def test_the_short_benchmarks_run_to_their_end(name, result, capsys):
    runpy.run_path(str(BENCHMARKS / f"{name}.py"), run_name="__main__")
    assert result in capsys.readouterr().out
