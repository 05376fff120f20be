"""MAGRPO (arXiv 2508.04652): K joint actions start from one history, and play goes on from each.

A joint action is one reply from each agent that acts in a turn. The tree grows K times a turn,
so it stops branching before it would have more than `max_trajectories` leaves.
"""

from marl_llm.algorithms import Advantages, EpisodeShape, Method
from marl_llm.algorithms.groups import compare_replies
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Decision, Episode


async def joint(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """Starts K joint actions in every turn and continues each, while `max_trajectories` allows."""
    width = settings.group_size

    async def branch(node: Node, room: int) -> list[Node]:
        """Returns the ends of at most `room` trajectories from `node`, where a turn begins."""
        if not 1 < width <= room:
            return [await _follow(tree, node, 0)]
        children = await tree.children(node, range(width))
        room_for_each = room // width
        subtrees = await tree.gather(
            finish_turn(child, number, node.turn, room_for_each) for number, child in enumerate(children)
        )
        return [end for ends in subtrees for end in ends] or [node]

    async def finish_turn(node: Node, number: int, turn: int, room: int) -> list[Node]:
        # The agents' replies with one number make one joint action.
        return await branch(await _follow(tree, node, number, turn), room)

    (root,) = await tree.begin()
    ends = await branch(root, max(settings.max_trajectories, width))
    for node in tree.nodes():
        if node.parent:
            tree.credit_expected(node, to_the_end=True)
    # A longer play branches into more trajectories, so only one for each opening is a fair sample.
    tree.unselected = [_first_end(opening) for opening in root.children.values()] or [root]
    return ends


async def _follow(tree: Tree, node: Node, number: int, turn: int | None = None) -> Node:
    """Plays the reply with this `number` at each decision, to the end of `turn` or the episode."""
    while turn is None or node.turn == turn:
        children = await tree.children(node, [number])
        if not children:
            break
        (node,) = children
    return node


def _first_end(node: Node) -> Node:
    while node.children:
        node = node.children[min(node.children)]
    return node


def magrpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """A group is one agent's replies in the joint actions that start from one history."""
    turn_start: dict[Decision, Decision] = {}
    for trajectory in episode.trajectories:
        first_of_turn: dict[int, Decision] = {}
        for decision, _ in trajectory.moves:
            turn_start[decision] = first_of_turn.setdefault(decision.turn, decision)
    members = [((turn_start[decision], decision.agent), reply) for decision, reply in episode.moves()]
    return compare_replies(members, settings)


def branched_turns(settings: AlgorithmSettings) -> int:
    """Returns in how many turns `joint` branches. A later reply has no sibling to compare with."""
    size, turns = settings.group_size, 1
    while size > 1 and size ** (turns + 1) <= settings.max_trajectories:
        turns += 1
    return turns


def _describe(settings: AlgorithmSettings, rewards_each_reply: bool) -> str:
    return f"which branches and so trains in the first {branched_turns(settings)} turns"


def _replies(settings: AlgorithmSettings, episode: EpisodeShape) -> int:
    turns = [place // episode.agents + 1 for place in range(episode.decisions)]
    return sum(settings.group_size ** min(turn, branched_turns(settings)) for turn in turns)


MAGRPO = Method(
    joint,
    magrpo,
    defaults={"divide_by_std": False, "loss_normalization": "sequence_sum"},
    keys=("max_trajectories",),
    describe=_describe,
    replies=_replies,
)
