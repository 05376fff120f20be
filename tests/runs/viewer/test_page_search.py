"""Searching the page, and clearing its filters."""

import pytest
from browsing import is_seen, scrolled, texts
from recorded import Echo, once, record, saying

pytestmark = pytest.mark.slow


def listed(page):
    return texts(page, "#list button > :first-child")


def place(page):
    return texts(page, "h2"), texts(page, ".said"), scrolled(page)


def test_spaces_do_not_matter(walks, visit):
    page = visit(walks)
    page.fill("#search", "  step,   LANTERN ")
    assert listed(page) == ["train, step 1 #1"]
    page.fill("#search", "   ")
    assert len(listed(page)) == 9 and not texts(page, "mark")


@pytest.mark.parametrize("words", ["seed 71", " Seed 71 ", "episode 1, seed 71", str(2**62 + 1)])
def test_a_seed_is_found_as_the_heading_prints_it(walks, visit, words):
    page, number = visit(walks), 2 if words.isdigit() else 1
    page.fill("#search", words)
    assert listed(page) == [f"validation, step {step} #{number}" for step in (1, 2)]
    assert words.strip().lower() in texts(page, "h2 mark")[0]


def test_a_match_on_another_branch_is_marked_and_scrolled_to(walks, visit):
    page = visit(walks)
    page.fill("#search", "lantern")
    assert texts(page, "mark") == ["Lantern"] * 2 and is_seen(page.locator(".said mark.current"))


def test_a_match_at_the_start_of_a_long_prompt_is_scrolled_to(walks, visit):
    page = visit(walks)
    page.fill("#search", "opening 7 of")
    assert texts(page, "mark") == ["opening 7 of"] and is_seen(page.locator("mark"))


def test_enter_and_n_go_through_every_match(walks, visit):
    page, seen = visit(walks), []
    page.select_option("#source", "train")
    page.fill("#search", "opening 7 of")
    for key in ["Enter", "Enter", "Shift+Enter", "Escape", "n", "n", "n", "n", "n", "N"]:
        page.keyboard.press(key)
        assert is_seen(page.locator("mark.current"))
        seen.append(texts(page, "h2 small")[0][-1] + texts(page, ".reply.current .said")[0])
    assert seen == ["0step", "1wait", "0step", "0step", "1wait", "1step", "2wait", "2step", "0wait", "2step"]


def test_a_search_can_keep_to_one_roles_replies(walks, visit):
    page = visit(walks)
    page.fill("#search", "lantern")  # the guide says it, and the walker's prompt repeats it
    assert page.locator("#within").count() == 1
    found = {}
    for within in ("replies/guide", "replies/walker", "replies", "prompts"):
        page.select_option("#within", within)
        found[within] = len(listed(page)), len(texts(page, ".said mark")), len(texts(page, ".prompt mark"))
    assert list(found.values()) == [(1, 1, 0), (0, 0, 0), (1, 1, 0), (1, 0, 1)]
    assert set(texts(page, "h3 .agent")) == {"guide", "walker"}


@pytest.mark.parametrize("words", ["nowhere", "lantern", "filler"])
def test_undoing_a_search_leads_back_to_the_readers_place(walks, visit, words):
    page = visit(walks)
    page.locator("#list button").nth(2).click()
    page.locator("button.head").nth(1).click()
    scrolled(page, 1000)
    before = place(page)
    page.locator("#search").press_sequentially(words)
    page.fill("#search", "")
    assert place(page) == before and not texts(page, "mark")


def test_a_match_in_view_moves_nothing(walks, visit):
    page = visit(walks)
    page.locator("button.head").nth(1).click()
    page.locator('[data-depth="5"]').evaluate("section => section.scrollIntoView({block: 'center'})")
    before = place(page)
    page.fill("#search", "at 0-5")
    assert place(page) == before and is_seen(page.locator("mark.current"))


def test_a_reader_who_went_on_from_a_match_stays_there(walks, visit):
    page = visit(walks)
    page.fill("#search", "lantern")
    scrolled(page, 500)
    found = place(page)
    page.fill("#search", "")
    assert place(page) == found and texts(page, "h2 small") == ["episode 1, seed 1"]


@pytest.mark.parametrize("words", ["a.*(b", "\\x1b[", "<b>i", "end<|im_end|>!"])
def test_any_text_is_found_as_it_is_printed(visit, tmp_path, words):
    reply = "İ a.*(b \x1b[ <b>i end<|im_end|>!"
    page = visit(record(tmp_path / "run", [once(Echo(), saying(reply))]).show().html)
    whole = page.text_content("main")
    page.fill("#search", words)
    assert "".join(texts(page, "mark.current")) == words and page.text_content("main") == whole


@pytest.mark.parametrize("by", ["button", "key"])
def test_all_filters_are_cleared_at_once(walks, visit, by):
    page = visit(walks, "#source=validation&step=2&outcome=success&role=guide&search=none&within=replies")
    assert not listed(page)
    page.click("#clear") if by == "button" else page.keyboard.press("x")
    assert (
        page.locator("#filters :is(select, input)").evaluate_all("all => all.map(each => each.value)")
        == [""] * 6
    )
    assert len(listed(page)) == 9 and page.is_disabled("#clear")
