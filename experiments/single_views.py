"""Scores rules that read some of the split team's three views, as baselines for `plan_path_split`.

python experiments/single_views.py SIZE [MAZES]

A rule gives each way points for being open, for lying towards the goal and for not being the way back, as
far as it sees those, and breaks ties in a fixed order or at random. Each set of views gets the rule that is
best on the test mazes themselves, which favours the baseline.
"""

import random
import sys
from itertools import combinations, permutations, product
from statistics import fmean

from marl_llm import make_env
from marl_llm.utils.seeding import problem_seed
from marl_llm_envs.plan_path.navigation import WORDS

VIEWS = ("bearing", "trail", "walls")


def solves(env, state, views, order, trail_first, rng):
    for _ in range(env.max_turns):
        ways = order or rng.sample(list(WORDS), len(WORDS))
        towards, back, free = state.bearing, state.visited[:1], state.open
        points = [
            4 * ("walls" in views and way in free)
            + (1 + trail_first) * ("trail" in views and way not in back)
            + (2 - trail_first) * ("bearing" in views and way in towards)
            for way in ways
        ]
        result = env.advance(state, "driver", ways[points.index(max(points))])
        if result.done:
            return result.success
        state = result.state
    return False


def main(size, mazes=500):
    env = make_env("plan_path", team="split", size=int(size))
    starts = [env.start(problem_seed("test", 0, index), "test") for index in range(int(mazes))]
    for views in (some for count in (1, 2, 3) for some in combinations(VIEWS, count)):
        rules = product([None, *permutations(WORDS)], range(1 + ({"bearing", "trail"} <= set(views))))
        rng = random.Random(0)
        best = max(fmean(solves(env, start, views, *rule, rng) for start in starts) for rule in rules)
        print(f"{' and '.join(views)}: {best:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
