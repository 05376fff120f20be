# A tool agent and a planner on 5x5 Sokoban with one box, one push from its goal.
env:
  id: sokoban
  args: {size: 5, boxes: 1, pulls: 1, max_turns: 1, examples: true}
roles:
  tool: {system: You are the tool agent., max_new_tokens: 8}
  planner: {system: You are the planner., max_new_tokens: 6}
sampling: {max_new_tokens: 16}
train: {steps: 20, episodes_per_step: 4, lr: 5.0e-4}
eval: {every: 10, episodes: 32}
