"""The address names all that the reader chose, so that reload, Back and a copied link work."""

import random

import pytest
from browsing import is_seen, scrolled, texts

pytestmark = pytest.mark.slow
FILTERS = ("source", "step", "outcome", "role", "search")


def address(page):
    return page.evaluate("location.hash")


def state(page):
    filters = [page.input_value(f"#{name}") for name in FILTERS]
    return filters, *(
        texts(page, part) for part in ("#list button", "h2", "#list [aria-current=true]", ".said")
    )


def test_reload_and_a_copied_link_keep_filters_episode_and_branch(walks, visit):
    page = visit(walks)
    for name, value in {"source": "train", "step": "1", "outcome": "failure", "role": "guide"}.items():
        page.select_option(f"#{name}", value)
    page.fill("#search", "at 2-0 ")
    page.locator("button.head").nth(1).click()
    chosen, place = state(page), scrolled(page, 300)
    assert texts(page, "h2 small") == ["episode 2, seed 2"] and chosen[-1][2:] == ["step"] * 4
    page.reload()
    assert (state(page), scrolled(page)) == (chosen, place)
    assert state(visit(walks, address(page))) == chosen


def test_a_link_keeps_a_comparison(walks, visit):
    page = visit(walks)
    page.select_option("#source", "validation")
    page.keyboard.press("Escape")
    page.locator("#list button").nth(1).press("c")
    titles = texts(page, "h2")
    assert len(titles) == 2 and texts(visit(walks, address(page)), "h2") == titles


def test_a_link_to_a_reply_opens_at_it(walks, visit):
    page = visit(walks, "#episode=train/1/1&branch=1.0.0.0.0.0.0.0.0")
    assert is_seen(page.locator(".said", has_text="Lantern"))


def test_back_and_forward_undo_each_choice(walks, visit):
    page = visit(walks)
    states = [state(page)]
    for act in (
        lambda: page.locator("button.head").nth(1).click(),
        lambda: page.keyboard.press("j"),
        lambda: page.select_option("#source", "validation"),
        lambda: page.locator("#search").press_sequentially("seed 71"),  # one entry, however many keys
        lambda: page.get_by_role("button", name="step 2 ✓").click(),
    ):
        act()
        assert state(page) not in states
        states.append(state(page))
    for earlier in states[-2::-1]:
        page.go_back()
        assert state(page) == earlier
    for later in states[1:]:
        page.go_forward()
        assert state(page) == later


def test_back_returns_to_the_place_in_the_episode(walks, visit):
    page = visit(walks)
    scrolled(page, 900)
    page.keyboard.press("j")
    page.go_back()
    assert (texts(page, "h2 small"), scrolled(page)) == (["episode 0, seed 0"], 900)


def test_after_back_from_another_page_the_filters_and_the_list_agree(walks, visit):
    page = visit(walks)
    page.select_option("#source", "validation")
    page.select_option("#outcome", "failure")
    chosen = state(page)
    visit("<p>Elsewhere</p>").go_back()
    assert state(page) == chosen


def test_a_held_key_leaves_the_right_address(walks, visit):
    page = visit(walks)
    for _ in range(4):
        page.keyboard.down("j")
    page.keyboard.up("j")
    assert address(page) == "#episode=validation/1/1"
    page.go_back()
    assert address(page) == "#episode=train/1/0"


@pytest.mark.parametrize(
    ("asked", "notice"),
    [
        ("#episode=train/1/9", "--source train --step 1 --episode 9 --html"),
        ("#episode=train/1/0&branch=0.7", "asks for branch 0.7"),
        ("#episode=train/1/0&branch=length", "asks for branch length"),
        ("#episode=train/1/0&beside=validation/1/0", "asks for beside validation/1/0"),
        ("#episode=validation/1/0&source=train", "which its filters leave out"),
        ("#step=3", "asks for step 3"),
        ("#role=<img src=x>%ff", "asks for role <img src=x>"),
        ("#constructor=1", "unknown part, constructor"),
    ],
)
def test_what_an_address_asks_for_in_vain_is_named(walks, visit, asked, notice):
    page = visit(walks, asked)
    assert notice in "".join(texts(page, "#notices p"))
    assert texts(page, "h2 small") == ["episode 0, seed 0"]
    page.keyboard.press("j")
    assert not texts(page, "#notices p")


def test_a_notebooks_frame_works_and_leaves_its_history_and_scrolling_alone(mostly_won, visit):
    page = visit(f'<meta charset="utf-8">{mostly_won.show(limit=8)._repr_html_()}<p style="height:2000px">')
    frame, entries = page.frames[-1], page.evaluate("history.length")
    frame.select_option("#source", "validation")
    frame.fill("#search", "receiver reads")
    frame.press("#search", "Enter")
    assert texts(frame, "mark.current") == ["receiver reads"]
    assert page.evaluate("[history.length, location.hash, scrollY]") == [entries, "", 0]


def test_after_any_sequence_of_actions_a_link_shows_the_same(walks, visit):
    rng, page, links = random.Random(0), visit(walks), {}

    def any_of(selector):
        return rng.choice(page.locator(selector).all() or [page.locator("h1")])

    def pick():
        select = any_of("select")
        select.select_option(index=rng.choice([0, rng.randrange(select.locator("option").count())]))

    actions = [
        pick,
        lambda: page.fill("#search", rng.choice(["", "step", "lantern", "seed 71", "opening 3", "nowhere"])),
        lambda: page.press("main", rng.choice("jjkcnNx")),
        lambda: any_of(".candidate, .map circle, #repeats button:enabled").click(),
    ]
    for _ in range(100):
        rng.choice(actions)()
        assert links.setdefault(address(page), state(page)) == state(page)
    assert len(links) > 30
    for link in rng.sample(sorted(links), 15):
        page = visit(walks, link)
        assert state(page) == links[link] and not texts(page, "#notices p")
