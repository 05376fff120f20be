"""Timing does not decide what the tasks of a strategy get."""

import asyncio

import pytest
from scripted import ScriptedSampler, play
from toy_envs import Told

PATHS = {}


async def dawdle(times):
    for _ in range(times):
        await asyncio.sleep(0)


async def racing(tree, settings):
    (root,) = await tree.begin()
    calls = {
        "begin": tree.begin,
        "expand": lambda: tree.expand(root),
        "substitute": lambda: tree.gather([tree.substitute(root, "+")]),
    }

    async def task(number, delay):
        await dawdle(delay)
        (node,) = await calls[settings.args["call"]]()
        PATHS[number] = node.path
        return await tree.play_out(node)

    return await tree.gather(task(*numbered) for numbered in enumerate(settings.args["delays"]))


@pytest.mark.parametrize("delays", [(0, 50), (50, 0)])
@pytest.mark.parametrize(
    ("call", "paths"),
    [("begin", [(1,), (2,)]), ("expand", [(0, 0), (0, 1)]), ("substitute", [(0, -2), (0, -3)])],
)
def test_the_first_task_gets_the_first_node(call, paths, delays):
    args = {"call": call, "delays": delays}
    play(Told(), lambda prompt, place: "1", name="grpo", rollout=f"{__name__}:racing", args=args)
    assert [PATHS[0], PATHS[1]] == paths


class FirstIsSlow(ScriptedSampler):
    async def sample(self, request):
        delay = 0 if self.requests else 50
        replies = await super().sample(request)
        await dawdle(delay)
        return replies


async def in_order_of_arrival(tree, settings):
    arrived = []

    async def task(root):
        arrived.extend(await tree.expand(root))

    await tree.gather(map(task, await tree.begin(2)))
    PATHS.update(enumerate(node.path for node in arrived))
    return await tree.gather(map(tree.play_out, arrived))


def test_tasks_go_on_in_their_order_and_still_share_batches():
    sampler = FirstIsSlow(lambda prompt, place: "+")
    play(Told(), sampler, name="grpo", rollout=f"{__name__}:in_order_of_arrival")
    assert [PATHS[0], PATHS[1]] == [(0, 0), (1, 0)]
    assert {len(batch) for batch in sampler.batches} == {2}
