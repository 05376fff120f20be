"""A team in LangGraph. The scout looks a person up with a tool, and the chief gives a typed answer."""

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel


class Answer(BaseModel):
    city: str


class State(MessagesState):
    answer: Answer


def build(notes, base_url, api_key):
    scout = ChatOpenAI(model="scout", base_url=base_url, api_key=api_key)
    chief = ChatOpenAI(model="chief", base_url=base_url, api_key=api_key)

    @tool
    def look_up(person: str) -> str:
        """Finds the note on a person."""
        return next((note for note in notes if note.startswith(f"{person} ")), "There is none.")

    def search(state):
        return {"messages": [scout.bind_tools([look_up], tool_choice="any").invoke(state["messages"])]}

    def decide(state):
        return {"answer": chief.with_structured_output(Answer).invoke(state["messages"])}

    graph = StateGraph(State)
    graph.add_node(search).add_node("tools", ToolNode([look_up])).add_node(decide)
    graph.add_edge(START, "search").add_conditional_edges("search", tools_condition)
    return graph.add_edge("tools", "decide").compile()


def run(problem, base_url, api_key):
    state = build(problem["notes"], base_url, api_key).invoke({"messages": problem["question"]})
    return float("answer" in state and state["answer"].city == problem["answer"])
