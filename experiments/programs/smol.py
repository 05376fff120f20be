"""One agent in smolagents, which looks a person up with a tool. Train it with env.args.roles=[chief]."""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool


def run(problem, base_url, api_key):
    @tool
    def look_up(person: str) -> str:
        """Finds the note on a person.

        Args:
            person: a first name.
        """
        notes = problem["notes"]
        return next((note for note in notes if note.startswith(f"{person} ")), "There is none.")

    model = OpenAIModel(model_id="chief", api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent(tools=[look_up], model=model, max_steps=2, verbosity_level=LogLevel.OFF)
    return float(agent.run(f"{problem['question']} Name the city.") == problem["answer"])
