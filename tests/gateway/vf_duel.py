"""An environment for `verifiers`, in which two agents answer one task and the better one wins."""

import verifiers.v1 as vf

__all__ = ["Duel"]


class DuelConfig(vf.EnvConfig):
    left: vf.AgentConfig = vf.AgentConfig()
    right: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class Duel(vf.Env[DuelConfig]):
    async def run(self, task, agents):
        left, right = await agents.left.run(task), await agents.right.run(task)
        left_score, right_score = left.reward, right.reward
        left.record_reward("duel", -right_score)
        right.record_reward("duel", -left_score)
