"""A taskset for `verifiers`. Its `scoring` picks one of the things that tasksets do."""

import contextlib

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumConfig(vf.TaskConfig):
    scoring: str = "parity"


class Sum(vf.Task[vf.TaskData, vf.State, SumConfig]):
    @vf.reward
    async def graded(self, trace, runtime) -> float:
        reply, scoring = trace.last_reply, self.config.scoring
        if scoring == "math":
            return vf.verify_boxed_math_answer(r"\boxed{1/2}", "0.5")
        if scoring == "command":
            with contextlib.suppress(Exception):
                await runtime.run(["true"], {})
        if scoring == "judge":
            await vf.Judge().complete(reply)
        return float(reply) if scoring == "number" else sum(reply.encode()) % 2


class Adder(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    async def add(self, a: int, b: int) -> str:
        """Adds."""
        return f"It is {a + b}."


class SumsConfig(vf.TasksetConfig):
    task: SumConfig = SumConfig()
    tools: vf.SharedToolsetConfig | None = None


class Sums(vf.Taskset[Sum, SumsConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(config.tools)] if config.tools else []

    def load(self):
        for number in range(120):  # each question twice
            data = vf.TaskData(prompt=f"{number % 60} + 1?", id=str(number), timeout={"agent": 0.2})
            yield Sum(data, self.config.task)


if __name__ == "__main__":
    Adder.run()
