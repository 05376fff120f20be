"""Reinforcement learning for teams of language-model agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from marl_llm.config.loading import load_config
from marl_llm.config.schema import Config
from marl_llm.env.game import without_thinking
from marl_llm.env.pictures import load_image
from marl_llm.env.registry import make_env
from marl_llm.env.splits import generate_problem
from marl_llm.env.text_env import TextEnv
from marl_llm.env.text_rules import Transition
from marl_llm.errors import InputError, ScoringError, TrainingError, suggest
from marl_llm.types import Episode, Message, Move, Prompt, SftBatch, SftExample, Split, is_cut_off
from marl_llm.utils.aio import in_thread, untimed
from marl_llm.utils.importing import import_callable, require
from marl_llm.utils.seeding import derive_seed

if TYPE_CHECKING:
    from marl_llm.ablation.reporting import report
    from marl_llm.ablation.sweeping import sweep
    from marl_llm.problems import load_problems
    from marl_llm.rollout.judge import Judge
    from marl_llm.rollout.reward_model import RewardModel
    from marl_llm.rollout.runner import RolloutRequest
    from marl_llm.rollout.tree import Node, Tree
    from marl_llm.runs.run import load_run
    from marl_llm.teams.evaluation import evaluate
    from marl_llm.teams.lineups import contributions, crossplay
    from marl_llm.teams.team import load_team
    from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
    from marl_llm.training.train import train

__all__ = [
    "Config",
    "Episode",
    "InputError",
    "Judge",
    "Message",
    "Move",
    "Node",
    "Prompt",
    "Recipe",
    "RecipeContext",
    "RecipeResult",
    "RewardModel",
    "RolloutRequest",
    "ScoringError",
    "SftBatch",
    "SftExample",
    "Split",
    "Step",
    "TextEnv",
    "TrainingError",
    "Transition",
    "Tree",
    "contributions",
    "crossplay",
    "derive_seed",
    "evaluate",
    "generate_problem",
    "import_callable",
    "in_thread",
    "is_cut_off",
    "load_config",
    "load_image",
    "load_problems",
    "load_run",
    "load_team",
    "make_env",
    "report",
    "require",
    "suggest",
    "sweep",
    "train",
    "untimed",
    "without_thinking",
]

# Imported on first use, so that an environment needs neither torch nor pandas.
_LATE = {
    "Judge": "rollout.judge",
    "Node": "rollout.tree",
    "Recipe": "training.recipe",
    "RecipeContext": "training.recipe",
    "RecipeResult": "training.recipe",
    "RewardModel": "rollout.reward_model",
    "RolloutRequest": "rollout.runner",
    "Step": "training.recipe",
    "Tree": "rollout.tree",
    "contributions": "teams.lineups",
    "crossplay": "teams.lineups",
    "evaluate": "teams.evaluation",
    "load_problems": "problems",
    "load_run": "runs.run",
    "load_team": "teams.team",
    "report": "ablation.reporting",
    "sweep": "ablation.sweeping",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'marl_llm' has no attribute '{name}'")
    return getattr(import_module(f"marl_llm.{_LATE[name]}"), name)
