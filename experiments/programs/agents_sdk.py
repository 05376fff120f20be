"""A support team in the OpenAI Agents SDK. Triage hands a ticket to a desk, which files its number.

No agent names a model, so support.yaml tells the roles by their instructions.
"""

from agents import Agent, ModelSettings, OpenAIProvider, RunConfig, Runner
from pydantic import BaseModel


class Case(BaseModel):
    number: int


DESKS = {"billing": "invoice", "shipping": "parcel", "accounts": "customer"}
triage = Agent(
    name="triage",
    instructions="Hand the ticket to the right desk.",
    model_settings=ModelSettings(tool_choice="required"),
    handoffs=[
        Agent(name=desk, instructions=f"File the ticket's {kind} number.", output_type=Case)
        for desk, kind in DESKS.items()
    ],
)


async def run(problem, base_url, api_key):
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    result = await Runner.run(triage, problem["question"], run_config=config)
    desk = result.last_agent.name
    right_desk = desk == problem["answer"]
    right_number = result.final_output.number == problem["numbers"][DESKS[desk]]
    return (right_desk + right_number) / 2
