from dataclasses import replace

from marl_llm import Recipe, RecipeResult


class Retry(Recipe):
    """Plays the problems that no rollout solved again in the next step."""

    class Settings(Recipe.Settings):
        most: int = 2

    chooses_problems = True

    def select_problems(self, step, request):
        seeds = (self.state or []) + [seed for _, seed in request.problems]
        return replace(request, problems=list(enumerate(seeds[: len(request.problems)])))

    def after_update(self, step, episodes):
        unsolved = [e.seed for e in episodes if not any(play.success for play in e.trajectories)]
        self.state = unsolved[: self.settings.most]
        return RecipeResult({"retry/waiting": len(self.state)})
