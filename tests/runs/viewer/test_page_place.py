"""The keyboard keeps the reader's place, and nothing on the page is hard to find."""

import pytest
from browsing import Walk, is_seen, scrolled, texts
from recorded import once, record, saying
from scripted import play
from toy_envs import Graded

pytestmark = pytest.mark.slow


def validated(visit, walks, **options):
    return visit(walks, "#episode=validation/1/0", **options)


@pytest.mark.parametrize("keys", [["PageDown", "PageDown"], ["/", *"opening 7", "Escape"], ["j", "PageDown"]])
@pytest.mark.parametrize("then", ["Tab", "ArrowDown"])
def test_tab_and_the_arrows_go_on_from_what_is_being_read(walks, visit, keys, then):
    page = validated(visit, walks)
    page.locator(".prompt").first.click()
    for key in keys:
        page.keyboard.press(key)
    place = scrolled(page)
    page.keyboard.press(then)
    page.wait_for_timeout(300)
    assert place > 300 and abs(scrolled(page) - place) < 250
    assert then == "Tab" or scrolled(page) > place


def test_after_j_the_arrows_scroll_the_new_episode(walks, visit):
    page = validated(visit, walks)
    page.locator(".prompt").nth(4).click()
    page.keyboard.press("j")
    page.keyboard.press("ArrowDown")
    page.wait_for_timeout(300)
    assert 0 < scrolled(page) < 100


def test_what_has_the_focus_is_never_under_the_title(walks, visit):
    page = validated(visit, walks)
    page.locator(".prompt").last.focus()
    for _ in range(8):
        page.keyboard.press("Shift+Tab")
        page.wait_for_timeout(50)
        title = page.locator("h2").bounding_box()
        assert page.locator(":focus").bounding_box()["y"] >= title["y"] + title["height"]


def test_c_says_why_nothing_can_be_compared(walks, visit):
    page = visit(walks)
    page.keyboard.press("c")
    assert "no other play of this problem" in page.inner_text("#notices") and is_seen(
        page.locator("#notices p")
    )


def test_a_search_covers_both_plays_and_parts_of_a_seed(walks, visit):
    page = validated(visit, walks)
    page.keyboard.type("c/opening 9")
    assert "of 2 in both plays" in page.inner_text("#matches")
    page.keyboard.press("Enter")
    assert is_seen(page.locator("article").nth(1).locator("mark.current"))
    page.fill("#search", str(2**62 + 1)[3:9])
    assert texts(page, "#list .faint") == [" #2", " #2"]


def test_a_narrow_page_shows_its_list_and_leads_to_the_second_play(walks, visit):
    page = validated(visit, walks, width=400)
    assert is_seen(page.locator("#list [aria-current=true]"))
    page.keyboard.press("c")
    first, second = page.locator("article h2").all()
    first.locator("button").click()
    assert is_seen(second) and not is_seen(first)
    second.locator("button").click()
    assert is_seen(first)


def test_the_theme_survives_a_reload(walks, visit):
    page = visit(walks)
    background = "getComputedStyle(document.body).backgroundColor"
    before = page.evaluate(background)
    page.click("#theme")
    page.reload()
    assert page.evaluate(background) != before
    page.click("#theme")


def test_a_side_branch_of_several_replies_is_read_to_its_end(tmp_path, visit):
    openings = iter(["wait", "step"])

    def script(prompt, place):
        return next(openings) if "-0 heard" in prompt else prompt.split("heard ")[-1][:4]

    episodes = play(Walk(), script, seeds=(0,), group_size=2, max_branches=1, max_new_tokens=99)
    page = visit(record(tmp_path, [episodes]).show().html)
    assert texts(page, ".reply:not(.candidate) .said") == ["step"] * 9
    page.locator("button.head").first.click()
    assert texts(page, ".lookahead .said") == ["wait"] * 9
    assert "did not go on" in page.inner_text(".ending")
    page.reload()
    assert texts(page, ".lookahead .said") == ["wait"] * 9


def test_a_task_with_no_success_shows_its_scores(tmp_path, visit):
    episodes = once(Graded(), saying("ab"), range(4))
    rewards = [episode.trajectories[0].rewards["first"].team for episode in episodes]
    page = visit(record(tmp_path, validation={1: episodes}).show().html)
    assert texts(page, "#list .outcome") == [f"reward {reward:.3f}" for reward in rewards]
    assert texts(page, "#score b") == [f"reward {sum(rewards) / 4:.3f}"]
    assert "failure" not in page.inner_text("body") and "0%" not in page.inner_text("body")
