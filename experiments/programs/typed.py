"""A team in Pydantic AI. The scout reads the notes, and the chief gives a typed answer."""

from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider


class Answer(BaseModel):
    city: str


scout = Agent(instructions="Answer from the notes.", model_settings={"max_tokens": 10})
chief = Agent(instructions="Name the city.", deps_type=list[str], output_type=Answer)


@chief.tool
async def look_up(context: RunContext[list[str]], person: str) -> str:
    """Finds the note on a person."""
    return next((note for note in context.deps if note.startswith(f"{person} ")), "There is none.")


async def run(problem, base_url, api_key):
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    notes, question = problem["notes"], problem["question"]
    report = await scout.run(
        f"{' '.join(notes)}\n{question}", model=OpenAIResponsesModel("scout", provider=provider)
    )
    answer = await chief.run(
        f"{report.output}\n{question}", deps=notes, model=OpenAIResponsesModel("chief", provider=provider)
    )
    return float(answer.output.city == problem["answer"])
