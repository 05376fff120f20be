"""A made-up key that an environment quotes as it fails, followed through a sweep and its results."""

import pandas as pd
import pytest
from toy_envs import Relay

from marl_llm import load_run, sweep
from marl_llm.teams.export import export_team

KEYS = ["made0up1key2", "made3up4key5"]


class Quoting(Relay):
    def __init__(self, access):
        super().__init__()
        self.access = access

    def advance(self, state, agent, reply):
        if sum(map(ord, reply)) % 8 == 0:
            raise ConnectionError(f"401 for {self.access}")
        return super().advance(state, agent, reply)


@pytest.mark.slow
def test_only_a_sweeps_settings_hold_its_keys(quick, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", __file__.rsplit("/", 2)[0])
    quick["env"] = {"id": f"{__file__}:Quoting"}
    quick["env"]["max_failures"] = 1
    design = {"base": quick, "seeds": [0], "grid": {"env.args.access": KEYS}, "test": {"eval.episodes": 8}}
    assert not sweep(design, out=tmp_path / "sweep").problems
    run = load_run(tmp_path / "sweep/access=0/seed-0")
    export_team(run.path, tmp_path / "team")
    run.show().save(tmp_path / "page.html")

    assert "401 for <env.args.access>" in caplog.text
    rows = "".join(pd.read_parquet(path).to_csv() for path in tmp_path.rglob("*.parquet"))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for key in KEYS:
        assert key not in rows + caplog.text + " ".join(map(str, files))
        holders = {path.name for path, content in files.items() if key.encode() in content}
        assert holders == {"config.yaml", "seed-0.yaml", "seed-0.json", "sweep.json"}
        assert key.encode() not in files[tmp_path / "team/config.yaml"]
