"""What a sweep file means, and what is refused before anything starts."""

from pathlib import Path

import pytest
import yaml

from marl_llm import InputError
from marl_llm.ablation.jobs import plan_jobs
from marl_llm.ablation.variants import Lineage, read_sweep
from marl_llm.ablation.worker import shares
from marl_llm.sandbox.run import missing_sandbox

ROOT = Path(__file__).parents[2]
SWEEPS = [
    path for path in sorted(ROOT.glob("experiments/*.yaml")) if "seeds" in yaml.safe_load(path.read_text())
]


def configs(overrides=(), **file):
    sweep = read_sweep({"base": "quickstart", "seeds": [0]} | file, overrides)
    return {name: variant.config for name, variant in sweep.variants.items()}


def test_later_layers_win_and_a_section_keeps_its_other_keys():
    found = configs(
        ["train.steps=7", "lora.rank=2"],
        set={"train": {"steps": 5}, "lora.rank": 1, "roles.driver.stop": "x"},
        variants={"plain": None, "own": {"train.steps": 0, "roles.driver": None}},
    )
    assert [(each.train.steps, each.lora.rank, each.train.lr) for each in found.values()] == [
        (7, 2, 3e-4),
        (0, 2, 3e-4),
    ]
    assert found["plain"].roles["driver"].stop == ["x"]
    assert list(found["own"].roles) == ["navigator"]


def test_grids_multiply():
    found = configs(
        variants={"a": {"grid": {"algorithm.group_size": [2, 8]}}, "b": {}},
        grid={"train.lr": [0.1, 0.2], "algorithm.critic.lr": [1]},
    )
    assert {name: (each.algorithm.group_size, each.train.lr) for name, each in found.items()} == {
        "a,group_size=2,train.lr=0.1,algorithm.critic.lr=1": (2, 0.1),
        "a,group_size=2,train.lr=0.2,algorithm.critic.lr=1": (2, 0.2),
        "a,group_size=8,train.lr=0.1,algorithm.critic.lr=1": (8, 0.1),
        "a,group_size=8,train.lr=0.2,algorithm.critic.lr=1": (8, 0.2),
        "b,train.lr=0.1,algorithm.critic.lr=1": (4, 0.1),
        "b,train.lr=0.2,algorithm.critic.lr=1": (4, 0.2),
    }
    assert list(configs(grid={"model.name": ["org/model"]})) == ["name=org_model"]


def test_a_link_stays_within_its_seed_and_grid_cell(quick, tmp_path):
    variants = {"late": {"train.steps": 0, "train.start_from": "variant:early"}, "early": {}}
    file = {"base": quick, "seeds": [3, 4], "variants": variants, "grid": {"lora.rank": [1, 2]}}
    jobs = plan_jobs(read_sweep(file), tmp_path)[0]
    slots = [job.slot for job in jobs]
    last = next(job for job in jobs if str(job.slot) == "late,rank=2, seed 4")
    assert last.config.roles["second"].start_from == str(tmp_path / "early,rank=2/seed-4/adapters/second")
    assert slots.index(last.after[0]) < slots.index(last.slot)


def test_a_frozen_role_passes_on_the_adapter_that_it_took(quick):
    variants = {
        "a": {},
        "b": {"policies": {"first": "frozen", "second": "own"}, "roles.first.start_from": "variant:a/second"},
        "c": {"train.start_from": "variant:b"},
    }
    lineage = Lineage(read_sweep({"base": quick, "seeds": [0], "variants": variants}))
    assert [lineage.adapter("c", role) for role in ("first", "second")] == [
        ("a", "second", ""),
        ("b", "own", ""),
    ]


def test_a_file_as_windows_saves_it_and_a_base_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text("train: {steps: 3}")
    text = "base: base.yaml\r\n\r\nseeds: [1]\r\nvariants:\r\n  2: {train.lr: 1e-3}\r\n"
    (tmp_path / "sweep.yaml").write_bytes(text.encode("utf-8-sig"))
    train = read_sweep(tmp_path / "sweep.yaml").variants["2"].config.train
    assert (train.steps, train.lr) == (3, 0.001)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variant": {}}, "Did you mean 'variants'"),
        ({"variants": {}}, "give at least one"),
        ({"variants": ["a"]}, "variants must hold keys"),
        ({"seeds": 3}, r"seeds: list"),
        ({"seeds": [1, 1]}, "given twice"),
        ({"baseline": "goof"}, "Did you mean 'good'"),
        ({"set": {"seed": 1}}, "leave out 'seed'"),
        ({"base": "quikstart"}, "Did you mean 'quickstart'"),
        ({"grid": {"train.lr": 0.1}}, "list the values"),
        ({"grid": {"train.lr": [0.1, 0.1]}}, "would share a folder"),
        ({"grid": {f"env.args.{key}": list(range(100)) for key in "abcdefgh"}}, "more than 10,000 runs"),
        ({"grid": {"train.lr": [1]}, "variants": {"a": {"train.lr": 2}}}, "a grid sets train.lr too"),
        ({"test": {"eval.episode": 3}}, "for the test, eval.episode: unknown key"),
        ({"test": {"env.args.roles": ["third"]}}, "no policy for the role 'third'"),
        *(({"variants": {name: {}}}, "cannot name a folder") for name in ("../up", "..", "a\nb", "x" * 300)),
        ({"variants": {"Report": {}}}, "for its own files"),
        ({"variants": {"GRPO": {}, "grpo": {}}}, "would share a folder"),
        ({"variants": {False: {}}}, "Put it in quotes"),
    ],
)
def test_a_bad_file_is_refused(quick, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        plan_jobs(read_sweep({"base": quick, "seeds": [0], "variants": {"good": {}}} | change), tmp_path)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"train.step": 1}, "Variant 'bad': train.step: unknown key"),
        ({"algorithm.name": "grop"}, "Did you mean 'grpo'"),
        ({"env.args.turn": 1}, "no such argument"),
        ({"model.name": "./no/such/model"}, "model.name"),
        ({"train.start_from": "variant:bad"}, "wait for each other: bad -> bad"),
        ({"train.start_from": "variant:after"}, "wait for each other"),
        ({"train.start_from": "variant:goo"}, "Did you mean 'good'"),
        ({"roles.first.start_from": "variant:good/secnd"}, "Did you mean 'second'"),
        ({"train.start_from": "variant:good", "policies": "shared"}, "start from different adapters"),
        ({"train.start_from": "variant:good", "model.name": "other"}, "Give both the same model"),
    ],
)
def test_one_bad_variant_starts_nothing(quick, tmp_path, command, bad, message):
    variants = {"good": {}, "bad": bad}
    if "variant:after" in bad.values():
        variants["after"] = {"train.start_from": "variant:bad"}
    quick["model"]["name"] = str(quick["model"]["name"])
    (tmp_path / "sweep.yaml").write_text(yaml.dump({"base": quick, "seeds": [0], "variants": variants}))
    code, out, err = command("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "out")
    assert (code, out, message in err) == (2, "", True), err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_the_experiments_fit_their_environments(path, monkeypatch, tmp_path):
    if "paper" in path.stem and missing_sandbox():
        pytest.skip("the tool agent needs the sandbox")
    monkeypatch.chdir(ROOT)
    rows = tmp_path / "rows.csv"
    rows.write_text("question,answer\n" + "".join(f"Who won race {number}?,Ada\n" for number in range(20)))
    lineage = Lineage(read_sweep(path, {"env.args.problems": str(rows)} if "xquad" in path.stem else {}))
    assert len(lineage.order) > 1
    if path.stem.startswith("ablation"):
        first, second = lineage.policies["at_grpo_per_role"]
        assert lineage.adapter("roles_swapped", first) == ("at_grpo_per_role", second, "")
        for role in (first, second):
            source, *_ = lineage.adapter("alone_then_combined", role)
            assert list(lineage.policies[source]) == [role]


def test_runs_side_by_side_divide_cores_and_gpus(monkeypatch, caplog):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert shares(1, 8, ["0", "1"]) == [{}]
    assert shares(2, 9, list("34567")) == [
        {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": gpus} for gpus in ("3,4", "5,6")
    ]
    assert [own["CUDA_VISIBLE_DEVICES"] for own in shares(3, 2, ["0", "1"])] == ["0", "1", "0"]
    assert "3 runs share 2 GPUs" in caplog.text
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert shares(2, 16, []) == [{"OMP_NUM_THREADS": "3"}] * 2
