"""An environment's own perfect replies, for checking it and for playing beside a person."""

from marl_llm.env.game import Game, no_script
from marl_llm.env.isolation.guard import GuardedGame
from marl_llm.env.text_game import TextGame


def text_game(game: Game | None) -> TextGame | None:
    """Returns the `TextGame` behind `game`, or None if it is not a `TextEnv`'s."""
    bare = game.inner if isinstance(game, GuardedGame) else game
    return bare if isinstance(bare, TextGame) else None


def scripted_reply(due: Game) -> str:
    """Returns the environment's scripted reply for the agent that is due."""
    if not (game := text_game(due)):
        raise no_script(due.view)
    return game.scripted_reply()
