"""Reading a long episode with the mouse and the keys, in wide and narrow windows."""

import pytest
from browsing import WIDE, is_seen, scrolled, texts

pytestmark = pytest.mark.slow


def comparing(visit, walks, width):
    page = visit(walks, width=width)
    page.locator("#list button").nth(3).click()
    page.keyboard.press("c")
    return page


def test_a_board_that_did_not_change_says_so(walks, visit):
    page = visit(walks)
    assert texts(page, ".unchanged") == ["board unchanged"] + ["board unchanged since turn 0"] * 8
    page.locator("button.head").nth(1).click()
    assert texts(page, ".unchanged") == ["board unchanged"] * 5
    assert texts(page, "section .board") == [f"{number} steps" for number in range(5)]


@pytest.mark.parametrize("width", [WIDE, 760])
def test_a_comparison_keeps_its_titles_in_view(walks, visit, width):
    page = comparing(visit, walks, width)
    page.locator(".ending").last.scroll_into_view_if_needed()
    assert [is_seen(title) for title in page.locator("h2").all()] == [True, True]


def test_a_comparison_is_readable_at_760_pixels(walks, visit):
    page = comparing(visit, walks, 760)
    left, right = (pane.locator(".prompt").first.bounding_box() for pane in page.locator("article").all())
    assert left["y"] == right["y"] and min(left["width"], right["width"]) > 320
    assert page.evaluate(
        "[...document.querySelectorAll('html, main')].every(box => box.scrollWidth <= box.clientWidth)"
    )
    page.keyboard.press("j")
    assert texts(page, "h2 small") == ["episode 1, seed 71"] * 2
    page.click("#toggle")
    assert page.is_visible("#list")
    page.click("#toggle")
    assert not page.is_visible("#list")
    page.keyboard.type("/step")
    assert page.input_value("#search") == "step" and is_seen(page.locator("#search"))


@pytest.mark.parametrize("part", [".said", ".facts"])
def test_the_whole_card_is_clickable(walks, visit, part):
    page = visit(walks)
    page.locator(f".reply {part}").nth(1).click()
    assert texts(page, ".reply.current .said") == ["step"]


def test_selecting_a_replys_text_does_not_choose_it(walks, visit):
    page = visit(walks)
    box = page.locator(".said pre").nth(1).bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 90, box["y"] + 5)
    page.mouse.up()
    assert page.evaluate("String(getSelection())") == "step"
    assert texts(page, ".reply.current .said") == ["wait"]


@pytest.mark.parametrize(("role", "depth"), [("", 8), ("walker", 9)])
def test_a_dot_scrolls_to_its_reply_or_to_the_next_that_is_shown(walks, visit, role, depth):
    page = visit(walks)
    page.select_option("#role", role)
    page.locator(".map circle").nth(2 * 8 + 1).click()
    card = page.locator(f'[data-depth="{depth}"] .reply')
    assert is_seen(card) and texts(card, ".said") == ["step"]


@pytest.mark.parametrize("focus", [None, "#list button", "#search", "#source"])
def test_page_down_and_up_scroll_the_episode(walks, visit, focus):
    page = visit(walks)
    if focus:
        page.focus(focus)
    page.keyboard.press("PageDown")
    assert 400 < scrolled(page) < 720 and page.input_value("#source") == ""
    page.keyboard.press("PageUp")
    assert scrolled(page) == 0


def test_escape_leaves_the_search_box_and_keeps_the_search(walks, visit):
    page = visit(walks)
    page.keyboard.type("/filler")
    page.keyboard.press("Escape")
    page.keyboard.press("j")
    assert page.input_value("#search") == "filler" and texts(page, "h2 small") == ["episode 1, seed 1"]


@pytest.mark.parametrize("width", [WIDE, 760, 600, 380])
def test_j_starts_the_next_episode_at_its_top(walks, visit, width):
    page = visit(walks, width=width)
    page.locator(".ending").scroll_into_view_if_needed()
    page.keyboard.press("j")
    assert texts(page, "h2 small") == ["episode 1, seed 1"]
    assert is_seen(page.locator("h2")) and is_seen(page.locator("h3").first)
