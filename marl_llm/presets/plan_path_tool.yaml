# A tool agent and a planner on the AT-GRPO paper's 10x10 mazes, with 2 turns in place of 4.
env:
  id: plan_path
  args: {team: tool, size: 10, wall_density: 0.22, distance: any, max_turns: 2}
roles:
  tool: {system: You are the tool agent., max_new_tokens: 48}
  planner: {system: You are the planner., max_new_tokens: 24}
train: {steps: 20, episodes_per_step: 4, lr: 5.0e-4}
eval: {every: 10, episodes: 32}
