"""A team in LangGraph. The scout reads each half of the notes at the same time, and the chief answers."""

import operator
from typing import Annotated, TypedDict

from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph


class State(TypedDict):
    notes: list[str]
    question: str
    reports: Annotated[list[str], operator.add]
    answer: str


def build(base_url, api_key):
    scout, chief = (
        ChatOpenAI(model=name, base_url=base_url, api_key=api_key, max_tokens=10)
        for name in ("scout", "chief")
    )

    def reader(half):
        def read(state):
            notes = " ".join(state["notes"][half::2])
            return {"reports": [scout.invoke(f"{notes}\n{state['question']}").content]}

        return read

    def decide(state):
        text = "\n".join([*state["reports"], f"{state['question']} Name the city, in one word."])
        return {"answer": "".join(chunk.content for chunk in chief.stream(text))}

    graph = StateGraph(State)
    graph.add_node("even", reader(0)).add_node("odd", reader(1)).add_node("decide", decide)
    graph.add_edge(START, "even").add_edge(START, "odd").add_edge(["even", "odd"], "decide")
    return graph.compile()


def run(problem, base_url, api_key):
    state = build(base_url, api_key).invoke({"notes": problem["notes"], "question": problem["question"]})
    return float(state["answer"].strip(" .\n") == problem["answer"])
