# A tool agent and a planner on 4x4 mazes.
# at_grpo_paper has the paper's 10x10 ones.
# measured: results.md#small-tasks
env:
  id: plan_path
  args: {team: tool, size: 4, wall_density: 0.15, distance: [1, 2], max_turns: 1, examples: true}
roles:
  tool: {system: You are the tool agent., max_new_tokens: 8}
  planner: {system: You are the planner., max_new_tokens: 6}
sampling: {max_new_tokens: 16}
train: {steps: 20, episodes_per_step: 4, lr: 5.0e-4}
eval: {every: 10, episodes: 32}
