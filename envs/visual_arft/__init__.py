"""The `visual_arft` environment: an agent repairs a picture, or searches, and then answers."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import Field, validate_call

from marl_llm import (
    InputError,
    Message,
    Prompt,
    ScoringError,
    Split,
    TextEnv,
    Transition,
    in_thread,
    load_image,
)
from marl_llm.grading import require_sandbox
from marl_llm.problems import Fields, Source, load_problems
from marl_llm.tools import ToolError, load_documents, search
from marl_llm_envs.tool_use.questions import same_words, word_f1
from marl_llm_envs.visual_arft.actions import (
    DAMAGE_NAMES,
    KINDS,
    Action,
    damage_accuracy,
    query_accuracy,
    read_action,
    repair_accuracy,
    repaired,
)
from marl_llm_envs.visual_arft.tasks import (
    DAMAGES,
    Task,
    coding_task,
    parse_task,
    read_damage,
    search_task,
    task_content,
)

_FORM = "Think in <think></think>, then take one step: "
_CODING = (
    f"{_FORM}<problem>{{'dark'}}</problem> names the picture's damage, from "
    f"{', '.join(DAMAGE_NAMES)}; <code></code> holds Python that repairs in.png as out.png; "
    "<answer></answer> ends."
)
_SEARCH = f"{_FORM}<search></search> holds a query; <answer></answer> ends."


@dataclass(frozen=True)
class Inspection:
    """The task, its picture as it is now, and each earlier reply with what it brought."""

    task: Task
    picture: Any  # as `load_image` takes it; a photo stays a file, which takes far less memory
    steps: tuple[tuple[str, str], ...] = ()

    def count(self, kind: str) -> int:
        """Returns how many of the earlier replies were actions of this `kind`."""
        return [read_action(reply).kind for reply, _ in self.steps].count(kind)


class VisualArft(TextEnv[Inspection]):
    """Visual-ARFT's two tasks, on-policy. A reply earns its format and its accuracy, each up to 1.

    Args:
        task: what to generate: damaged pictures of a word (`coding`), or questions for `search`.
        damage: for `coding`, the kinds to draw in turn; `rotation90+dark` is both at once.
        hops: for `search`, the searches that a question needs.
        tool: false asks for the answer at once, as a baseline.
        problems: rows in the layouts of MAT, in place of generated ones.
        fields: maps our field names to those of the files.
        documents: what searches find, for rows of MAT-Search.
        embedder: the sentence model under which a query is compared with the written one.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "visual_arft_v0", "rewards_each_reply": True}  # noqa: RUF012
    possible_agents = ["agent"]  # noqa: RUF012
    max_turns = 5

    @validate_call
    def __init__(
        self,
        *,
        task: Literal["coding", "search"] | None = None,
        damage: Annotated[list[str], Field(min_length=1)] | None = None,
        hops: Annotated[int, Field(ge=1, le=4)] | None = None,
        tool: bool = True,
        problems: Source | None = None,
        fields: Fields | None = None,
        documents: Any = None,
        embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    ) -> None:
        source = "problems" if problems is not None else task or "coding"
        given = {"task": task, "damage": damage, "hops": hops, "fields": fields, "documents": documents}
        takes = {
            "problems": ("fields", "documents"),
            "coding": ("task", "damage"),
            "search": ("task", "hops"),
        }
        for name, value in given.items():
            if value and name not in takes[source]:
                raise ValueError(f"'{name}' has no effect with {source}. Leave it out")
        self.damages = list(map(read_damage, damage or ["none", *DAMAGES]))
        unknown = frozenset[str]().union(*self.damages) - {"none", *DAMAGES}
        if unknown:
            advice = f"Choose from none, {', '.join(DAMAGES)}"
            raise ValueError(f"the damage '{min(unknown)}' is not generated. {advice}")
        self.hops = (hops or 2) if task == "search" else 0
        self.tool = tool
        self.embedder = embedder
        self.problems = None
        if problems is not None:
            self.problems = load_problems(problems, fields=fields, parse=parse_task, content=task_content)
        self.has_documents = documents is not None
        self.search = search(load_documents(documents) if self.has_documents else None, hits=4)
        if tool and not self.hops:
            require_sandbox()

    def start(self, seed: int, split: Split) -> Inspection:
        if self.problems:
            task = self.problems.pick(seed, split)
        elif self.hops:
            task = search_task(seed, split, self.hops)
        else:
            task = coding_task(seed, split, self.damages)
        is_search = self.tool and task.damage is None and not task.step
        if is_search and not (task.documents or self.has_documents):
            raise InputError("env.args.documents: rows of MAT-Search need a collection to search. Give one.")
        return Inspection(task, task.picture)

    def problem_count(self, split: Split) -> int | None:
        return self.problems.count(split) if self.problems else None

    def prompt(self, state: Inspection, agent: str) -> Prompt:
        task, picture = state.task, {"type": "image", "image": state.picture}
        if not self.tool:
            asked = _text(f"{task.question} Answer with one word or phrase.")
            return [{"role": "user", "content": [picture, asked]}]
        rules = _SEARCH if task.damage is None else _CODING
        asked = _text(f"{rules}\n{task.question}")
        messages: list[Message] = [{"role": "user", "content": [asked, picture]}]
        for reply, result in state.steps:
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": result})
        return messages

    def pause_at(self, state: Inspection, agent: str) -> list[str]:
        # With pauses a reply keeps its thought, which the format needs.
        return [f"</{kind}>" for kind in KINDS]

    async def advance(self, state: Inspection, agent: str, reply: str) -> Transition[Inspection]:
        task, action, expected = state.task, read_action(reply), self._expected(state)
        kind = action.kind if self.tool and action.kind else "answer"
        picture, result, accuracy = await self._take(state, action, kind)
        is_expected = kind == expected or expected is None
        if not (is_expected and action.alone):
            accuracy = 0.0
        form = float(action.well_formed and (is_expected or task.damage is None))
        right = kind == "answer" and any(same_words(action.text, gold) for gold in task.answers)
        return Transition(
            replace(state, picture=picture, steps=(*state.steps, (reply.strip(), result))),
            local=form + accuracy,
            done=kind == "answer" or task.step is not None,
            success=accuracy > 0.9 if task.step else right,
            info={"format": form, f"{expected or kind}_accuracy": accuracy},
            answer=action.text if kind == "answer" else None,
        )

    def scripted_reply(self, state: Inspection, agent: str) -> str:
        task, kind = state.task, self._expected(state) or "answer"
        damage = sorted((task.damage or frozenset()) - {"none"})
        if task.step:
            text = task.step.text
        elif kind == "problem":
            text = "{" + ", ".join(map(repr, damage or ["none"])) + "}"
        elif kind == "code" and self.problems:
            raise NotImplementedError
        elif kind == "code":
            lines = ["from PIL import Image, ImageOps", "i = Image.open('in.png')"]
            text = "\n".join(
                [*lines, *(f"i = {DAMAGES[name].repair}" for name in damage), "i.save('out.png')"]
            )
        else:
            text = task.queries[state.count("search")] if kind == "search" else task.answers[0]
        thought = f"Now the {kind}."
        if kind == "problem" and not self.problems:
            # A small model looks at the picture after "Word:", but hardly after "The image is".
            seen = " and ".join(DAMAGES[name].looks for name in damage) or "clear"
            thought = f"Word: {seen}, so {' and '.join(damage) or 'none'}."
        return f"<think>{thought}</think><{kind}>{text}</{kind}>"

    def _expected(self, state: Inspection) -> str | None:
        """The step that a right solution takes now; None if a search task does not say."""
        task = state.task
        if task.step or not self.tool:
            return task.step.kind if task.step else "answer"
        if task.damage is None:
            if not task.queries:
                return None
            return "search" if state.count("search") < len(task.queries) else "answer"
        if not state.count("problem"):
            return "problem"
        return "answer" if task.damage == {"none"} or state.count("code") else "code"

    async def _take(self, state: Inspection, action: Action, kind: str) -> tuple[Any, str, float]:
        """Carries `action` out. Returns the new picture, what the agent is told, and the accuracy."""
        task, picture = state.task, state.picture
        if kind == "answer":
            return picture, "", max(word_f1(action.text, answer) for answer in task.answers)
        if kind == "problem":
            true = task.step.names if task.step else task.damage or frozenset()
            advice = "Answer." if action.names == {"none"} else "Write code that repairs it."
            return picture, f"<tips>{advice}</tips>", damage_accuracy(action.names, true)
        if kind == "code":
            return await in_thread(_repair, state, action)
        found = await self.search.run({"query": action.text}, {"documents": task.documents})
        written = [task.step.text] if task.step else task.queries[state.count("search") :]
        accuracy = 0.0
        if written:
            accuracy = await in_thread(query_accuracy, action.text, written[0], self.embedder)
        return picture, f"<information>{found.text}</information>", accuracy


def _repair(state: Inspection, action: Action) -> tuple[Any, str, float]:
    task = state.task
    if task.damage is None:
        return state.picture, "<tips>No code runs here.</tips>", 0.0
    before = load_image(state.picture)
    try:
        picture = repaired(before, action.program)
    except ToolError as error:
        return state.picture, f"<tips>The code failed: {error}</tips>", 0.0
    clean = _wanted(task)
    accuracy = repair_accuracy(picture, before, clean) if clean else 0.0
    return picture, "<tips>The picture is now the result.</tips>", accuracy


def _wanted(task: Task) -> Image.Image | None:
    """The picture that a right repair gives: the clean one, or what a row's written code makes."""
    if task.step and task.step.kind == "code":
        try:
            return repaired(load_image(task.picture), task.step.program)
        except ToolError as error:
            raise ScoringError(
                f"The row's own code fails: {error}. MAT's needs opencv-python-headless."
            ) from None
    if task.clean is None:
        return None
    clean = load_image(task.clean)
    box: Any = [edge * size // 1000 for edge, size in zip(task.box, clean.size * 2, strict=False)]
    return clean.crop(box) if box else clean


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
