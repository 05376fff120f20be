"""One problem's tree of games. It grows on demand, and nothing in it is sampled or scored twice."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from marl_llm.env.game import Environment, Game, View
from marl_llm.env.guard import Failure
from marl_llm.errors import ScoringError
from marl_llm.rollout.chat import Encoded, Speaker, without_thinking
from marl_llm.rollout.lockstep import Lockstep
from marl_llm.seeding import derive_seed
from marl_llm.settings import EnvSettings
from marl_llm.types import Candidate, Completion, Decision, Ending, Move, Sampler, Split


@dataclass(frozen=True)
class Stage:
    """What all episodes of a rollout share."""

    environment: Environment  # from `start_environment`, or else any fault of it ends the rollout
    speakers: Mapping[str, Speaker]
    sampler: Sampler
    limits: EnvSettings
    lockstep: bool = True
    max_episodes: int = 256


@dataclass
class Question:
    """The agents that answer from one state, and their replies by candidate number."""

    path: tuple[int, ...]
    prompts: dict[str, Encoded] = field(default_factory=dict)
    replies: dict[tuple[str, int], Completion] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    game: Game
    path: tuple[int, ...]  # the candidate numbers that lead here
    question: Question
    history: tuple[Move, ...] = ()
    ending: Ending | None = None
    decision: Decision | None = None
    children: dict[int, "Node"] = field(default_factory=dict)

    @property
    def view(self) -> View:
        return self.game.view


class Tree:
    def __init__(
        self, stage: Stage, gate: Lockstep, key: tuple[object, ...], seed: int, split: Split
    ) -> None:
        self.stage, self.gate, self.key, self.seed, self.split = stage, gate, key, seed, split
        self.roots: list[Node] = []
        self.sampled_tokens = 0
        self.scoring_errors: list[str] = []
        self.failure: str | None = None  # once set, the tree grows no more

    async def begin(self, copies: int = 1) -> list[Node]:
        game = await self.stage.environment.begin(self.seed, self.split)
        self.roots = [
            Node(game, (copy,), Question((copy,)), ending=self._ending(game)) for copy in range(copies)
        ]
        return self.roots

    async def expand(self, node: Node, numbers: Iterable[int]) -> list[Node]:
        """The children with these candidate numbers; none if the episode ends at `node`."""
        wanted = list(numbers)
        if node.ending is None and not self._encode(node):
            node.ending = "context"
        if node.ending is not None or self.failure:
            return []
        if missing := [number for number in wanted if number not in node.children]:
            await self.gate.gather(self._ask(node.question, agent, missing) for agent in node.view.prompts)
            if self.failure:
                return []
            await self._apply(node, missing)
        return [node.children[number] for number in wanted]

    def _speaker(self, agent: str) -> Speaker:
        return self.stage.speakers[self.stage.environment.role(agent)]

    def _encode(self, node: Node) -> bool:
        """Whether every prompt that is due fits its model's context."""
        for agent, prompt in node.view.prompts.items():
            speaker = self._speaker(agent)
            if agent not in node.question.prompts:
                node.question.prompts[agent] = speaker.encode(prompt)
            encoded = node.question.prompts[agent]
            if not speaker.fits(len(encoded.ids)):
                # A first prompt that only others' replies made too long is no fault of the input.
                said = sum(len(move.candidate.completion.token_ids) for move in node.history)
                if node.view.turn == 0 and not speaker.fits(len(encoded.ids) - said):
                    raise speaker.too_long(encoded)
                return False
        return True

    async def _ask(self, question: Question, agent: str, numbers: list[int]) -> None:
        numbers = [number for number in numbers if (agent, number) not in question.replies]
        if not numbers:
            return
        key = (*self.key, question.path, agent)
        seeds = tuple(derive_seed(key, number) for number in numbers)
        await self.gate.wait(key)
        if self.failure:  # only here has every branch come to rest, so timing cannot change the batch
            return
        completions = await self.stage.sampler.sample(
            self._speaker(agent).request(question.prompts[agent], seeds)
        )
        for number, completion in zip(numbers, completions, strict=True):
            question.replies[agent, number] = completion
            self.sampled_tokens += len(completion.token_ids)

    async def _apply(self, node: Node, numbers: list[int]) -> None:
        agent, *others = node.view.prompts
        speaker, prompt = self._speaker(agent), node.question.prompts[agent]
        if node.decision is None:
            parent = node.history[-1].candidate if node.history else None
            node.decision = Decision(
                agent, speaker.role, speaker.policy, node.view.turn, *prompt, speaker.temperature, parent
            )
            node.decision.board = node.view.board
        completions = [node.question.replies[agent, number] for number in numbers]
        replies = [without_thinking(prompt.text, completion.text) for completion in completions]
        distinct = list(dict.fromkeys(replies))
        games = await self.gate.gather(self._step(node.game, reply) for reply in distinct)
        for number, completion, reply in zip(numbers, completions, replies, strict=True):
            game = games[distinct.index(reply)]
            candidate = Candidate(completion, game.view.rewards if game else {}, None)
            node.decision.candidates.append(candidate)
            path = (*node.path, number)
            node.children[number] = Node(
                game or node.game,
                path,
                node.question if others else Question(path),
                (*node.history, Move(node.decision, candidate)),
                self._ending(game) if game else "unscored",
            )

    async def _step(self, game: Game, reply: str) -> Game | None:
        try:
            return await game.step(reply)
        except ScoringError as error:
            self.scoring_errors.append(str(error))
        except Failure as failure:
            self.failure = self.failure or str(failure)
        return None

    def _ending(self, game: Game) -> Ending | None:
        if not game.view.prompts:
            return "truncated" if game.view.truncated else "terminated"
        return "turn_limit" if game.view.turn >= self.stage.limits.max_turns else None
