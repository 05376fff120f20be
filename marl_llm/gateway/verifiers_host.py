"""Runs the library `verifiers` on this machine alone.

By default it calls a hosted model and a hosted judge, rents a sandbox behind a public tunnel, and
installs a harness there that gives the model a shell. Here its agents call our gateway from a chat
loop in this process, and have no place to run commands unless the user names one. Results are
uploaded only by the library's own command line, which is not used.
"""

import contextlib
import copy
import json
import os
import ssl
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any, NoReturn

from pydantic import BaseModel

from marl_llm.errors import InputError, NotOnThisMachine
from marl_llm.utils.aio import run_sync
from marl_llm.utils.importing import require

# The default address of every client and judge, which is read on import. Nothing can connect to it.
_NOWHERE = "none:"
os.environ["PRIME_INFERENCE_URL"] = _NOWHERE
require("verifiers", "verifiers")
if not version("verifiers").startswith("0.4."):  # another may reach out in other ways
    raise InputError(f"This needs verifiers 0.4, not {version('verifiers')}. Install the extra 'verifiers'.")

import httpx  # noqa: E402
import openai  # noqa: E402
import verifiers.v1 as vf  # noqa: E402
from verifiers.v1 import runtimes  # noqa: E402
from verifiers.v1.configs.agent import agent_config_fields  # noqa: E402
from verifiers.v1.dialects.chat import message_to_wire  # noqa: E402
from verifiers.v1.harnesses.utils.compaction import bound_tool_message, is_context_overflow  # noqa: E402
from verifiers.v1.harnesses.utils.core import gate_tool_call  # noqa: E402
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp  # noqa: E402

__all__ = ["ChatHarness"]  # by which the library finds a plugin's class
_HARNESS = "marl_llm_chat"
sys.modules[_HARNESS] = sys.modules[__name__]  # a plugin's name may have no dot
# The library's clock would count the wait for a whole batch of replies. `env.step_timeout` does not.
_UNLIMITED = 1e9
_KEY_HEADER = "marl-llm-key"
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused on loopback, and the default is slow to build
_refusals: ContextVar[list[str]] = ContextVar("refusals")  # of the episode that is being played


# The configuration


def load_environment(taskset: str, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Returns the library's environment, and those of its agents that it does not train."""
    if "" not in sys.path:
        sys.path.append("")  # unlike `python`, a console script skips the working folder
    given = copy.deepcopy(dict(options))
    if not isinstance(given.get("taskset", {}), Mapping):
        raise InputError("env.args.options.taskset must be a mapping of the taskset's settings.")
    if "interception" in given or "id" in given.get("taskset", {}):
        raise InputError("env.args.options: leave out interception and taskset.id, which the run sets.")
    given["taskset"] = {**given.get("taskset", {}), "id": taskset}
    try:
        config = vf.resolve_env_config(given | {"interception": {"type": "server"}})
    except (ImportError, AttributeError) as error:
        raise InputError(f"env.args.taskset: {error}") from None
    _refuse_hosted_judges(config, options)
    if "episode" not in options.get("timeout", {}):
        config.timeout = config.timeout.model_copy(update={"episode": None})
    agents = agent_config_fields(config)
    for name, agent in agents.items():
        setattr(config, name, _local_agent(name, agent, options.get(name) or {}, taskset))
    env = vf.load_environment(config)
    seats = vf.Agents(config)
    run_sync(env.setup(seats))
    # An agent with a model of its own is not the policy that the library would train.
    frozen = [name for name, agent in agents.items() if agent.model or not getattr(seats, name).trainable]
    return env, frozen


def agent_names(env: Any) -> list[str]:
    return list(agent_config_fields(env.config))


def _local_agent(name: str, agent: Any, given: Mapping[str, Any], taskset: str) -> Any:
    """Returns `agent` as a role of the run. `given` has the user's own options for it."""
    key = f"env.args.options.{name}"
    for option in given.keys() & {"model", "client"}:
        raise InputError(f"{key}.{option}: the run plays this role. Set roles.{name}.model or .endpoint.")
    runtime = agent.runtime if "type" in given.get("runtime", {}) else _NoRuntimeConfig()
    if not _library_runtime(runtime).is_local or ("runtime" in given and runtime is not agent.runtime):
        raise InputError(f"{key}.runtime needs a `type` on this machine, such as docker.")
    harness = agent.harness
    is_plain_chat = harness.id == "null" if harness else vf.default_harness_id(taskset) == "bash"
    if is_plain_chat and isinstance(runtime, vf.SubprocessConfig):
        harness = vf.HarnessConfig(**(harness.model_dump() if harness else {}) | {"id": _HARNESS})
    timeout = agent.timeout
    if "rollout" not in given.get("timeout", {}):
        timeout = timeout.model_copy(update={"rollout": _UNLIMITED})  # None would take the task's
    changes = {"model": name, "client": None, "runtime": runtime, "harness": harness, "timeout": timeout}
    return agent.model_copy(update=changes)


def _refuse_hosted_judges(config: Any, options: Mapping[str, Any]) -> None:
    """Raises InputError for a judge at an address that the user has not given."""
    given = [value for _, value in _walk("", options)]
    for key, value in _walk("env.args.options", config):
        if isinstance(value, vf.JudgeConfig) and value.base_url not in given:
            raise InputError(
                f"{key} is a judge, which would send replies to a hosted service. "
                "Give it a base_url, a model and an api_key_var."
            )


def _walk(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields `value` and all that it holds, each with its dotted key."""
    yield key, value
    if isinstance(value, BaseModel | Mapping):
        for name, item in dict(value).items():
            yield from _walk(f"{key}.{name}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _walk(f"{key}.{index}", item)


# Playing


@contextlib.asynccontextmanager
async def serving(env: Any) -> AsyncIterator[Any]:
    """Runs the tool servers of `env`, and the server that relays its agents' calls to the gateway."""
    async with env.serving():
        server = env._interception
        keep_client = server._client

        def client_with_key(config: Any) -> Any:
            # The library would keep a pool of connections for each episode's key, for good.
            client = copy.copy(keep_client(config.model_copy(update={"headers": {}})))
            client.api_key = config.headers[_KEY_HEADER]
            return client

        server._client = client_with_key
        yield env


async def play(env: Any, task: Any, base_url: str, api_key: str) -> Any:
    """Returns one episode of `task`, whose agents call the gateway with `api_key`."""
    client = vf.EvalClientConfig(base_url=base_url, api_key_var="", headers={_KEY_HEADER: api_key})
    refusals: list[str] = []
    _refusals.set(refusals)
    episode = await env.run_slot(env.slots(task)[0], vf.ModelContext("", client))
    if refusals:  # even if the task caught the error, and paid 0
        raise NotOnThisMachine(refusals[0])
    return episode


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """The library's `null` harness, a chat with the task's tools, without a process or an install."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        messages = _first_messages(*self.resolve_prompt(data))
        timeout = self.config.tool_timeout
        urls = {name: {"url": url, "timeout": timeout} for name, url in mcp_urls.items()}
        async with contextlib.AsyncExitStack() as stack:
            # The `openai` beside verifiers takes this client, unlike the newer one beside mypy.
            http: Any = httpx.AsyncClient(timeout=None, verify=_TLS, trust_env=False)
            await stack.enter_async_context(http)
            client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, max_retries=0)
            tools, dispatch, servers = await connect_mcp({"mcpServers": urls}, stack)

            async def answer(call: Any) -> dict[str, Any]:
                if tool_interception_url:
                    verdict = await gate_tool_call(http, tool_interception_url, secret, call)
                    if verdict["action"] == "deny":
                        return verdict["message"]
                name = call.function.name
                content = f"error: unknown tool {name!r}"
                if name in dispatch:
                    content = await call_mcp(servers, dispatch, name, json.loads(call.function.arguments))
                return {"role": "tool", "tool_call_id": call.id, "content": content, "name": name}

            while message := await _reply(client, trace, messages, tools):
                messages.append(message.model_dump(exclude_none=True))
                if not message.tool_calls:
                    break
                messages += [bound_tool_message(await answer(call)) for call in message.tool_calls]
        return vf.ProgramResult(0, "", "")


def _first_messages(system: str | None, prompt: Any) -> list[Any]:
    messages = [{"role": "system", "content": system}] if system else []
    if isinstance(prompt, str):
        return [*messages, {"role": "user", "content": prompt}]
    return [*messages, *map(message_to_wire, prompt or ())]


async def _reply(client: Any, trace: Any, messages: list[Any], tools: list[Any]) -> Any:
    """Returns the model's next message; None if the chat has outgrown its context."""
    try:
        response = await client.chat.completions.create(
            model=trace.agent.name, messages=messages, tools=tools or openai.omit, timeout=None
        )
    except openai.APIStatusError as error:
        if is_context_overflow(error):
            return None
        raise
    trace.info.setdefault("response_ids", []).append(response.id)
    return response.choices[0].message


# Runtimes


class _NoRuntimeConfig(vf.SubprocessConfig):
    """Stands for `_NoRuntime`. To the library it is this machine, so it opens no tunnel."""


class _NoRuntime(vf.Runtime):
    """A runtime that runs nothing, since a task may hand it the model's code."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = runtimes.SubprocessRuntimeInfo()

    async def start(self) -> None:
        pass

    async def teardown(self) -> None:
        pass

    async def alive(self) -> bool:
        return True

    async def run(self, *arguments: Any, **options: Any) -> NoReturn:
        message = (
            "env.args.taskset needs a place to run commands, which may be the model's. Give its "
            "agent one, as in env.args.options.AGENT.runtime={type: docker}. With the type "
            "subprocess they run here, with no sandbox. Hosted ones are not used."
        )
        _refusals.get([]).append(message)
        raise NotOnThisMachine(message)

    run_background = open_process = write = _read = run


def _runtime_class(config: Any) -> Any:
    """Also stops a hosted runtime that a tool server or the environment's own code asks for."""
    chosen = _library_runtime(config)
    return chosen if chosen.is_local and not isinstance(config, _NoRuntimeConfig) else _NoRuntime


_library_runtime = runtimes._runtime_cls
runtimes._runtime_cls = _runtime_class
