"""What is settled before Ray starts."""

import subprocess
import sys

import pytest

from marl_llm import InputError, load_config, make_env, train
from marl_llm.cluster import file_bundle as bundle
from marl_llm.cluster.file_bundle import FileBundle
from marl_llm.cluster.layout import Layout


@pytest.mark.parametrize(
    ("ray", "gpus", "expected"),
    [
        ({"rollout_workers": 2}, 0, (0, 0, 0)),
        ({"rollout_workers": 2}, 1, (1, 0.5, 0.5)),
        ({"samplers": 4, "learners": 2, "data_parallel": 2}, 8, (2, 1, 1)),
        ({"samplers": 2, "learners": 1}, 2, (1, 0.5, 0.5)),
        ({"samplers": 1, "sampler_gpus": 2, "learners": 2}, 3, (2, 2, 0.5)),
    ],
)
def test_gpus_are_shared_out(ray, gpus, expected):
    layout = Layout.of(load_config({"ray": ray}), gpus)
    assert (layout.learners, layout.sampler_gpus, layout.learner_gpus) == expected
    assert layout.gpus <= gpus


@pytest.mark.parametrize(
    ("overrides", "gpus", "expected"),
    [
        (["train.shards=4"], 4, (1, 1, 5)),
        (["train.shards=4", "ray.samplers=2"], 5, (1, 0.5, 5)),
        (["ray.data_parallel=8"], 8, (1, 1, 9)),
        (["ray.data_parallel=2", "ray.learner_gpus=0.25"], 1, (0.25, 0.5, 1)),
        (["ray.learner_gpus=1"], 1, (1, 1, 2)),
        (["train.shards=4", "model.device=cuda"], 0, (1, 1, 5)),
        (["train.shards=4"], 0, (0, 0, 0)),
    ],
)
def test_no_rank_shares_a_card_and_no_actor_takes_the_cpu_unasked(overrides, gpus, expected):
    layout = Layout.of(load_config({"ray": {"address": "auto"}}, overrides), gpus)
    assert (layout.learner_gpus, layout.sampler_gpus, layout.gpus) == expected


@pytest.mark.parametrize(
    ("device", "gpus", "here", "expected"),
    [("auto", 1, 1, (0.5, 0.5)), ("cuda", 2, 2, (1, 1)), ("auto", 1, 0, (1, 0)), ("cuda:1", 1, 1, (1, 0))],
)
def test_a_learner_in_this_process_has_its_share_of_the_gpus(device, gpus, here, expected):
    layout = Layout.of(
        load_config({"model": {"device": device}, "ray": {"learners": 0, "rollout_workers": 1}}), gpus, here
    )
    assert (layout.sampler_gpus, layout.own_gpus) == expected
    assert layout.gpus == gpus


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ray.learners=3"], "only 2 trained policies"),
        (["ray.learners=0", "ray.data_parallel=2"], "ray.data_parallel needs learners"),
        (["ray.rollout_workers=1", "train.devices=[0]"], "Ray chooses the GPUs"),
        (["sampling.server=http://127.0.0.1:1"], "sampling.server is for vLLM"),
        (["model.device=auto", "train.devices=[0, 1]"], "has its GPUs to itself"),
        (["model.device=auto", "train.devices=[0, 1]", "train.shards=4"], "names 2 GPUs"),
        (["train.shards=2", "ray.data_parallel=2"], "share each batch already"),
        (["train.shards=2", "ray.learners=0", "ray.rollout_workers=1"], "needs learners as actors"),
        (["train.shards=2", "ray.learner_gpus=0.5", "ray.rollout_workers=1"], "needs a whole GPU"),
        (["train.shards=2", "model.quantize=nf4"], "cannot be sharded"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(quick, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(quick, overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_node_without_our_files_gets_them(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {
        "own.py": "from far_neighbour import read\ndef build(problems, note): return read(problems), note",
        "far_neighbour.py": "def read(path): return open(path).read()",
        "problems.csv": "a,b",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    arguments = {"problems": str(tmp_path / "problems.csv"), "note": "not: a file"}
    packed = FileBundle.pack(
        load_config({"env": {"id": f"{tmp_path}/own.py:build", "args": arguments}}), {}, {}
    )
    assert packed.unpack()[0].env.args == arguments
    for name in files:
        (tmp_path / name).unlink()
    config, _, _, scratch = packed.unpack()
    with scratch:
        assert make_env(config.env.id, **config.env.args) == ("a,b", "not: a file")


def test_files_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "LIMIT", 2)
    (tmp_path / "big.csv").write_text("a,b")
    with pytest.raises(InputError, match=r"the largest is .*big\.csv"):
        FileBundle.pack(load_config({"env": {"args": {"problems": str(tmp_path / "big.csv")}}}), {}, {})


@pytest.mark.slow
def test_one_process_does_not_import_ray():
    script = "import sys, marl_llm.training.loop, marl_llm.cli; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
