"""The report's numbers, against SciPy's tests and sums by hand."""

import json
import shutil
import subprocess

import pandas as pd
import pytest
from scipy import stats

from marl_llm.ablation import curves, reporting, tables
from marl_llm.ablation.results import COSTS, Entry, of_sweep
from marl_llm.ablation.store import Slot, SweepFolder

ODD = "=K & 50% $_x^{2} #[a]~`"
RATES = {
    "grpo": {0: 0.40, 1: 0.50, 2: 0.45, 3: 0.52},
    "at_grpo": {0: 0.50, 1: "out of <memory> | \x1b[31m", 2: 0.58, 3: 0.61},
    ODD: {2: 0.1},
    "never": {},
}


@pytest.fixture
def folder(tmp_path):
    """A sweep as its runs leave it. Step n of seed s samples 100 * (s + 1) tokens and validates if even."""
    SweepFolder(tmp_path).describe({name: {} for name in RATES}, [0, 1, 2, 3], "grpo")
    for name, rates in RATES.items():
        for seed, rate in rates.items():
            slot = Slot(tmp_path, name, seed)
            if isinstance(rate, str):
                slot.write({"settings": {}, "error": rate})
                continue
            result = {"success_rate": rate, "episodes": 100, "mean_turns": 2, "ci95": [0, 1]}
            slot.write({"settings": {}, "result": result})
            slot.run.path.mkdir()
            (slot.run.path / "run.json").write_text("{}")
            rows = [
                {"step": step, "train/tokens_so_far": 100 * (seed + 1) * step, "time/step": 30}
                | ({"eval/success_rate": rate * step / 4} if step % 2 == 0 or seed == 3 else {})
                for step in range(1, 5)
            ]
            slot.run.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return tmp_path


def results(folder, baseline=None):
    entries = of_sweep(SweepFolder(folder))
    return reporting.summarize(folder, entries, "success_rate", baseline), entries


def test_the_command(folder, command):
    code, out, err = command("report", folder, "--json")
    found = json.loads(out, parse_constant=pytest.fail)["variants"]
    assert (code, "8 of 16 runs have no result" in err) == (0, True)
    assert [each["seeds"] for each in found.values()] == [4, 3, 1, 0]
    assert found["grpo"]["success_rate"] == pytest.approx(0.4675)
    interval = stats.ttest_1samp([0.40, 0.50, 0.45, 0.52], 0).confidence_interval()
    assert found["grpo"]["ci95"] == pytest.approx(list(interval))
    paired = stats.ttest_rel([0.50, 0.58, 0.61], [0.40, 0.45, 0.52]).confidence_interval()
    assert found["at_grpo"]["difference"]["ci95"] == pytest.approx(list(paired))
    assert (found[ODD]["success_rate"], found[ODD]["ci95"]) == (0.1, [0, 1])
    assert (found["never"]["success_rate"], found["never"]["ci95"]) == (None, None)

    table = pd.read_csv(folder / "report/table.csv")
    assert list(table["variant"]) == ["grpo", "at_grpo", f"'{ODD}", "never"]
    assert list(table["without_result"]) == [0, 1, 3, 4]
    assert table["difference_mean"][2] == pytest.approx(-0.35)
    assert len(pd.read_csv(folder / "report/runs.csv")) == 16
    assert (folder / "report/curves.png").read_bytes().startswith(b"\x89PNG")


def test_seeds_that_play_alike_get_intervals_over_problems():
    def seeds(rewards):
        by_problem = {str(number): {"reward": reward} for number, reward in enumerate(rewards)}
        return {seed: {"reward": sum(rewards) / len(rewards), "by_problem": by_problem} for seed in range(3)}

    ours, theirs = [0.1, 0.5, 0.9, 0.3], [0.2, 0.4, 0.5, 0.3]
    value = reporting.estimate(list(seeds(ours).values()), "reward")
    assert value.seeds == 3
    assert value.ci95 == pytest.approx(list(stats.ttest_1samp(ours, 0).confidence_interval()))
    gain = reporting.difference(seeds(ours), seeds(theirs), "reward")
    assert gain.ci95 == pytest.approx(list(stats.ttest_rel(ours, theirs).confidence_interval()))


def test_tables_show_every_run_without_a_result_and_keep_text_as_text(folder):
    from markdown_it import MarkdownIt

    report = results(folder, "at_grpo")[0]
    html = MarkdownIt().enable("table").render(str(report))
    assert f">{ODD.replace('&', '&amp;')}</td>" in html
    assert "at_grpo, seed 1: failed: out of &lt;memory&gt; |  [31m" in html
    assert all(f">{cell}<" in html for cell in ("3 of 4", "0 of 4", "-10.7 (3 paired)"))
    assert html.count("missing: not started") == 7
    latex = tables.latex(report)
    assert (
        r"=K \& 50\% \$\_x\textasciicircum{}\{2\} \#{[}a{]}\textasciitilde{}` & 1 of 4 & 10.0 & 0.0 to 100.0"
        in latex
    )
    assert "Runs without a result: 8." in latex


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(folder):
    head = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (folder / "paper.tex").write_text(f"{head}\n{tables.latex(results(folder)[0])}\n\\end{{document}}")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, check=True, stdin=subprocess.DEVNULL
    )


def test_curves_average_only_steps_that_every_seed_has(folder):
    points = curves.mean_curves(results(folder)[1], "eval/success_rate").query("variant == 'grpo'")
    assert points[["step", "sampled_tokens", "minutes"]].values.tolist() == [[2, 500, 1], [4, 1000, 2]]
    assert list(points["mean"]) == pytest.approx([0.4675 / 2, 0.4675])


def test_curves_of_runs_that_end_at_different_steps_end_at_their_last_values():
    def run(*rates):
        log = pd.DataFrame({"step": range(1, len(rates) + 1), "eval/success_rate": rates})
        return Entry(
            0,
            "finished",
            result={"success_rate": 0},
            log=log.assign(**dict.fromkeys(COSTS, 60 * log["step"])),
        )

    metrics = {"budget": [run(None, 0.2, 0.5), run(None, 0.4, None, 0.6, None, 0.9)]}
    points = curves.mean_curves(metrics, "eval/success_rate")
    assert points[["step", "sampled_tokens", "minutes"]].values.tolist() == [[2, 120, 2], [4.5, 270, 4.5]]
    assert list(points["mean"]) == pytest.approx([0.3, 0.7])
    in_order = {"budget": [run(0.1, None, 0.5), run(None, 0.3, None, None, 0.9)]}
    points = curves.mean_curves(in_order, "eval/success_rate")
    assert points[["step", "mean"]].values.tolist() == [[1.5, 0.2], [4, 0.7]]


def test_bad_input(folder, command):
    assert "no sweep and no run" in command("report", folder / "grpo")[2]
    assert "Did you mean 'grpo'" in command("report", folder, "--baseline", "grop")[2]
    assert "Did you mean 'time/step'" in command("report", folder, "--metric", "time/steps")[2]
    (folder / "grpo/seed-0.json").write_text("{")
    shutil.rmtree(folder / "grpo/seed-1")
    assert list(results(folder)[0].runs["status"][:3]) == ["failed", "missing", "finished"]


def test_each_benchmark_has_a_column_and_what_was_left_out_is_said(folder):
    for seed, (rate, failures) in enumerate([(0.2, 0), (0.3, 2), (0.4, 1), (0.3, 0)]):
        slot = Slot(folder, "grpo", seed)
        whole = {"success_rate": rate, "problems_scored": 30, "problems_available": 30, "failures": failures}
        part = {
            "success_rate": 0.5,
            "problems_scored": 100,
            "problems_available": 1319,
            "pass_at": {"4": 0.7},
        }
        own = {"failures": failures, "unscored": 1, "problems": {"aime": whole, "gsm8k": part}}
        slot.write({"settings": {}, "result": slot.record()["result"] | own})
    report = results(folder)[0]
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in str(report).splitlines()[:4])
    grpo, at_grpo = (dict(zip(head, row, strict=True)) for row in rows)
    assert (grpo["aime %"], grpo["gsm8k %"]) == ("30.0 (17.0 to 43.0)", "50.0 (50.0 to 50.0)")
    assert (grpo["failed"], grpo["unscored"], at_grpo["aime %"]) == ("3", "4", "n/a")
    assert "Of gsm8k, 100 of 1,319 problems were scored." in str(report) and "Of aime" not in str(report)
    assert tables.summary_frame(report)["success_rate/aime"][0] == pytest.approx(0.3)
    assert list(report.runs["pass_at_4/gsm8k"][:4]) == [0.7] * 4
