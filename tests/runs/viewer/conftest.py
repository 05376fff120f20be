import shutil

import pytest
from browsing import WIDE, Walk, walking
from recorded import Echo, once, record, saying
from scripted import play

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def tab():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs Chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=FLAGS).new_page()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens HTML from a new file. Any error, and any request but for those files, fails the test."""
    seen, opened = [], []
    listeners = {
        "request": lambda request: (
            request.url.startswith("data:") or seen.append(request.url.partition("#")[0])
        ),
        "pageerror": lambda error: seen.append(str(error)),
        "console": lambda message: seen.append(message.text),
    }

    def open_html(html, address="", width=WIDE):
        (path := tmp_path / f"page{len(opened)}.html").write_text(html, encoding="utf-8")
        opened.append(path.as_uri())
        tab.set_viewport_size({"width": width, "height": 720})
        tab.goto(path.as_uri() + address)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_html
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert set(seen) == set(opened)


@pytest.fixture(scope="session")
def mostly_won(tmp_path_factory):
    """Two validations of 100 problems. The first loses all, and the last only 6, none among its first 40."""
    won, lost = (once(Echo(), saying(reply), range(100)) for reply in ("yes", "no"))
    last = [(lost if number in (41, 53, 58, 67, 83, 91) else won)[number] for number in range(100)]
    return record(tmp_path_factory.mktemp("mostly won"), [won[:4]] * 30, {10: lost, 30: last})


@pytest.fixture(scope="session")
def walks(tmp_path_factory):
    """A page of episodes several screens long: trees in training, and three problems validated twice."""
    trees = play(Walk(), walking(), seeds=(0, 1, 2), name="grpo", group_size=2, max_new_tokens=99)
    early, late = (once(Walk(), saying(reply), (70, 71, 2**62 + 1)) for reply in ("wait", "step"))
    return record(tmp_path_factory.mktemp("walks"), [trees], {1: early, 2: late}).show().html
