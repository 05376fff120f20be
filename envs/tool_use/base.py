"""The base of the environments with tools: their questions, tools and common arguments."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from marl_llm import (
    Message,
    Split,
    TextEnv,
    Transition,
    import_callable,
    in_thread,
    suggest,
    without_thinking,
)
from marl_llm.grading import (
    canonical_answer,
    chosen_option,
    final_answer,
    grade_math,
    require_algebra,
    require_sandbox,
)
from marl_llm.problems import Fields, Source, load_problems
from marl_llm.tools import Event, McpServer, Tool, Toolbox, load_documents, python, search, tagged
from marl_llm_envs.common import with_arguments
from marl_llm_envs.common.question_rows import Question, question_text
from marl_llm_envs.common.word_problems import generate_question
from marl_llm_envs.tool_use.questions import (
    as_row,
    generate_fact_question,
    parse_facts,
    parse_math,
    plain_words,
    possible_answers,
    same_words,
)

State = TypeVar("State", bound=Any)  # has the field `question`
_BUILT_IN = ("python", "code", "search")


class Server(BaseModel):
    """One of `env.args.mcp`. `McpServer` describes the fields."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    command: Annotated[list[str], Field(min_length=1)]
    tools: list[str] | None = None
    variables: list[str] = []
    at_once: PositiveInt = 8


@with_arguments
class ToolUsing(TextEnv[State]):
    """An environment whose agents answer a question with tools. Its state has a field `question`.

    Args:
        task: the kind of question, which decides the generator, the default tool and the grader.
        problems: files or data sets of questions. Without them, questions are generated.
        fields: maps our field names to those of the files.
        documents: one collection to search for all `problems`, in place of each question's own.
        tools: `python`, `code`, `search` or `file.py:function` for each tool.
        mcp: MCP servers, whose tools join those of `tools` and replace the default one.
        call_format: `tags` lists the tools as tags; `chat` has the chat template present them.
        max_calls: the calls that an agent may make. Further ones are refused.
        tool_seconds: the time limit of a call.
        tool_characters: the length at which a call's output is cut off.
        hits: the documents that a search returns.
        snippet: the characters that a search returns of each document.
        hops: the facts that lead to a generated question's answer.
        paths: makes a generated question harder. Each further one puts a description for a name.
        distractors: the chains of facts about other people in a generated question's documents.
        steps: the operations in a generated math problem.
        largest: the largest number in a generated math problem.
        operations: those of `+-*/` that a generated math problem may use.
    """

    python_name: ClassVar[str] = "python"
    own_tools: ClassVar[Sequence[Tool]] = ()  # besides those that the arguments name

    task: Literal["math", "facts"] = "facts"
    problems: Source | None = None
    fields: Fields | None = None
    documents: str | Path | dict[str, Any] | None = None

    tools: Annotated[list[str], Field(min_length=1)] | None = None
    mcp: Annotated[list[Server], Field(min_length=1)] | None = None
    call_format: Literal["tags", "chat"] = "tags"
    max_calls: Annotated[int, Field(ge=1, le=1000)] = 8
    tool_seconds: Annotated[PositiveFloat, Field(le=3600)] = 5
    tool_characters: PositiveInt = 2000
    hits: Annotated[int, Field(ge=1, le=100)] = 3
    snippet: PositiveInt = 300

    hops: Annotated[int, Field(ge=1, le=4)] = 2
    paths: Annotated[int, Field(ge=1, le=5)] = 1
    distractors: Annotated[int, Field(ge=1, le=8)] = 2
    steps: Annotated[int, Field(ge=1, le=8)] = 1
    largest: Annotated[int, Field(ge=9)] = 99
    operations: Annotated[str, Field(pattern=r"^[-+*/]+$")] = "+-"

    def __post_init__(self) -> None:
        if self.problems is None and (self.fields or self.documents):
            raise ValueError("'fields' and 'documents' go with your own questions, so give 'problems'")
        if self.problems is not None and self.paths > 1:
            raise ValueError("'paths' hardens generated questions only, so leave it or 'problems' out")
        if self.task == "math":
            require_algebra()
        parse = parse_math if self.task == "math" else parse_facts
        self.loaded = None
        if self.problems is not None:
            self.loaded = load_problems(self.problems, fields=self.fields, parse=parse, content=question_text)
        default = "search" if self.task == "facts" else self.python_name
        names = self.tools or ([] if self.mcp else [default])
        if "search" in names and not self.documents and not self._has_contexts():
            raise ValueError("'search' has nothing to search. Give 'documents', or facts with a 'context'")
        tools = list(map(self._tool, names))
        limits: dict[str, Any] = {"seconds": self.tool_seconds, "characters": self.tool_characters}
        with contextlib.ExitStack() as servers:
            for settings in self.mcp or ():
                server = McpServer(**dict(settings), **limits)
                servers.callback(server.close)
                tools += server.tools
            self.toolbox = Toolbox([*tools, *self.own_tools], self.max_calls)
            self._servers = servers.pop_all()

    def close(self) -> None:
        self._servers.close()

    def question(self, seed: int, split: Split) -> Question:
        """Returns the question of a seed and a split, from the files or generated."""
        if self.loaded:
            return self.loaded.pick(seed, split)
        if self.task == "facts":
            return generate_fact_question(seed, split, self.hops, self.paths, self.distractors)
        return generate_question(seed, split, self.steps, self.largest, self.operations)

    async def graded(self, question: Question, answer: str | None) -> bool:
        """Returns whether `answer` is one that the question accepts."""
        if answer is None:
            return False
        if question.options:
            return await in_thread(chosen_option, answer, question.options) in question.answers
        grade = grade_math if self.task == "math" else same_words
        return await in_thread(lambda: any(grade(answer, gold) for gold in question.answers))

    def ended(
        self,
        state: State,
        reward: float,
        success: bool,
        answer: str | None,
        events: Sequence[Event],
        info: Mapping[str, float] | None = None,
    ) -> Transition[State]:
        """Returns the episode's last transition, in which the team gave `answer`."""
        return Transition(
            state,
            reward,
            done=True,
            success=success,
            info=info or {},
            events=events,
            answer=self.vote(answer),
        )

    def vote(self, answer: str | None) -> str | None:
        """Returns an answer in the form in which majority votes compare it."""
        if not answer:
            return None
        if self.task == "facts":
            return plain_words(answer) or None
        value = final_answer(answer)
        return value and canonical_answer(value)

    def system_message(self, instructions: str, toolbox: Toolbox | None = None) -> Message:
        """Returns the system message, with the tools of `toolbox` or else the environment's."""
        toolbox = toolbox or self.toolbox
        if self.call_format == "chat":
            return {"role": "system", "content": instructions, "tools": toolbox.schemas}
        return {"role": "system", "content": f"{instructions}\n{toolbox.describe()}"}

    def call_messages(self, reply: str, outputs: Sequence[str]) -> tuple[Message, ...]:
        """Returns a reply that ended with calls, and their outputs, as messages."""
        call = {"role": "assistant", "content": reply}
        if self.call_format == "chat":
            return call, *({"role": "tool", "content": text} for text in outputs)
        return call, {"role": "user", "content": "\n".join(outputs)}

    def scripted_calls(self, question: Question) -> list[tuple[str, str]]:
        """The tool and the argument of each call that finds the answer, within the budget."""
        tools = self.toolbox.tools
        calls = [("search", title) for title in question.support] if "search" in tools else []
        interpreters = [name for name in tools if name in ("python", "code")]
        # A file's problem has no known calculation, and printing its answer would teach guessing.
        if not calls and interpreters and question.expression:
            calls = [(interpreters[0], f"print({question.expression})")]
        return calls[: self.max_calls]

    def written_answer(self, question: Question) -> str:
        return f"\\boxed{{{question.answer}}}" if self.task == "math" else question.answer

    def reference_answer(self, state: State) -> str:
        return state.question.answer

    def problem_row(self, state: State) -> Mapping[str, Any] | None:
        question = state.question
        ambiguous = question.clues and possible_answers(question) != {question.answer}
        return None if ambiguous else as_row(question)

    def problem_count(self, split: Split) -> int | None:
        return self.loaded.count(split) if self.loaded else None

    def _has_contexts(self) -> bool:
        """Whether questions bring their own documents, as generated facts always do."""
        if self.task == "math" or not self.loaded:
            return self.task == "facts"
        splits = map(self.loaded.split, get_args(Split))
        return any(question.documents for questions in splits for question in questions)

    def _tool(self, name: str) -> Tool:
        if name == "search":
            documents = load_documents(self.documents) if self.documents else None
            return search(documents, self.hits, self.snippet)
        if name in _BUILT_IN:
            require_sandbox()
            return python(name, self.tool_seconds, self.tool_characters)
        if ":" not in name:
            raise ValueError(
                f"unknown tool '{name}'. {suggest(name, _BUILT_IN)} Name yours as file.py:function"
            )
        function = import_callable(name, "env.args.tools")
        if isinstance(function, Tool):
            return function
        return Tool(function, seconds=self.tool_seconds, characters=self.tool_characters)


def last_tag(name: str, text: str) -> str | None:
    """Returns the body of the last `<name>` tag outside of thinking."""
    bodies = [body for _, body in tagged(without_thinking(text), name)]
    return bodies[-1] if bodies else None


def paused_in_thought(written: str, piece: str) -> bool:
    """Whether the last `piece` of `written` closed a tag inside `<think>`, where it is no reply."""
    is_thinking = written.rfind("<think>") > written.rfind("</think>")
    return is_thinking and piece.endswith(("</answer>", "</search>"))


def as_tag(name: str, body: str) -> str:
    return f"<{name}>{body}</{name}>"
