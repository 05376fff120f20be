"""The command `marl-llm serve`, which offers a trained team through OpenAI's chat API."""

from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from marl_llm.cli.parameters import Pairs, StepOption
from marl_llm.cli.terminal import err, printable


def serve(
    source: Annotated[str, Argument(metavar="RUN_OR_TEAM", help="A run's folder, or an exported team.")],
    overrides: Pairs = None,
    step: StepOption = None,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="MARL_LLM_SERVE_KEY", help="The key that clients must send.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest reply that a request may ask for.")] = 4096,
    max_queue: Annotated[int, Option(min=1, help="Replies that may wait or be in progress.")] = 256,
) -> None:
    """Serve a team to OpenAI clients, with each role as a model, and print the base URL."""
    from marl_llm.training import serving

    def on_ready(server: Any, roles: Sequence[str]) -> None:
        err.print(printable(f"Serving the models {', '.join(roles)}. Ctrl-C stops."))
        print(server.url, flush=True)

    serving.serve(
        source,
        overrides or (),
        step=step,
        host=host,
        port=port,
        key=api_key,
        max_tokens=max_tokens,
        max_queue=max_queue,
        on_ready=on_ready,
    )
