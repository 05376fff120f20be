"""What the presets say of their measurements, against the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRESETS = {path.stem: path.read_text() for path in (ROOT / "marl_llm/presets").glob("*.yaml")}


def sections_with_figures(preset):
    """The sections in which the manual runs `preset`, or gives it a row or a percentage."""
    pattern = rf"(?m)marl-llm train {preset}\b|^\| preset \|(?s:.*)^\| `{preset}` \||`{preset}`.*\d%"
    sections = set()
    for page in "results.md", "performance.md":
        for section in re.split(r"(?m)^## ", (ROOT / "docs" / page).read_text())[1:]:
            title, _, text = section.partition("\n")
            anchor = "-".join(re.findall(r"\w+", title.lower()))
            # The recipes are compared in a sweep with settings of its own, and not in their presets.
            if re.search(pattern, text) and anchor != "recipes":
                sections.add(f"{page}#{anchor}")
    return sections


def test_a_preset_is_marked_as_measured_exactly_if_the_manual_has_its_result():
    assert len(PRESETS) > 30
    for name, text in PRESETS.items():
        marked = re.findall(r"(?m)^# measured: (\S+)$", text)
        sections = sections_with_figures(name)
        if marked:
            assert set(marked) <= sections, name
        else:
            assert not [section for section in sections if section.startswith("results.md")], name
