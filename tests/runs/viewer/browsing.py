"""What the browser tests share: ways to look at a page, and an environment with long episodes."""

from collections import defaultdict

from marl_llm import TextEnv, Transition

WIDE = 1280
_IS_SEEN = """element => {
    const {left, top, width, height} = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(left + width / 2, top + height / 2));
}"""


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def is_seen(locator):
    """Whether its middle is on the screen, and neither scrolled out of its box nor covered."""
    return locator.evaluate(_IS_SEEN)


def scrolled(page, to=None):
    if to is not None:
        page.evaluate("to => document.querySelector('main').scrollTop = to", to)
    return page.evaluate("document.querySelector('main').scrollTop")


def totals(page):
    """For each outcome: its count in the run, its share there, and its count on the page."""
    rows = [texts(row, "th, td") for row in page.locator("#totals tr").all()[1:]]
    return {name: figures for name, *figures in rows}


class Walk(TextEnv):
    """Five turns of a guide and a walker. Only the walker's `step` changes the board."""

    possible_agents = ("guide", "walker")

    def start(self, seed, split):
        return seed % 100, 0, 0, ""

    def prompt(self, state, agent):
        problem, replies, _, heard = state
        lines = [f"opening {replies} of problem {problem}", *["filler"] * 20]
        return "\n".join([*lines, f"{agent} at {problem}-{replies} heard {heard}"])

    def advance(self, state, agent, reply):
        problem, replies, steps, _ = state
        steps += agent == "walker" and reply.startswith("step")
        done = replies == 9
        return Transition(
            (problem, replies + 1, steps, reply), float(done and steps > 0), done=done, success=steps > 0
        )

    def draw(self, state):
        return f"{state[2]} steps"


def walking():
    """A script: of two trajectories, one waits and one steps. In problem 1 that one says `Lantern` late."""
    openings = defaultdict(lambda: iter(["wait", "step"]))

    def script(prompt, place):
        if "-0 heard" in prompt:
            return next(openings[prompt])
        if "heard wait" in prompt:
            return "wait"
        return "step, Lantern" if "guide at 1-8" in prompt else "step"

    return script
