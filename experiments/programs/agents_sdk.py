"""A team in the OpenAI Agents SDK. The scout reports on the notes, which the chief may check by a tool."""

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)


async def run(problem, base_url, api_key):
    @function_tool
    def look_up(person: str) -> str:
        """Finds the note on a person."""
        return next((note for note in problem["notes"] if note.startswith(person)), "There is none.")

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        scout = Agent(
            "scout",
            model=OpenAIChatCompletionsModel("scout", client),
            model_settings=ModelSettings(max_tokens=10),
        )
        chief = Agent("chief", model=OpenAIChatCompletionsModel("chief", client), tools=[look_up])
        report = await Runner.run(scout, f"{' '.join(problem['notes'])}\n{problem['question']}")
        try:
            answer = await Runner.run(
                chief, f"{report.final_output}\nName the city, in one word.", max_turns=3
            )
        except MaxTurnsExceeded:  # the chief's fault, so it must not pass for a crash
            return 0.0
    return float(answer.final_output.strip(" .\n") == problem["answer"])
