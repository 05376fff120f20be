# A tool agent and a planner on 6x6 Sokoban with one box, one push from its goal.
env:
  id: sokoban
  args: {size: 6, boxes: 1, pulls: 1, max_turns: 2}
roles:
  tool: {system: You are the tool agent., max_new_tokens: 48}
  planner: {system: You are the planner., max_new_tokens: 24}
train: {steps: 20, episodes_per_step: 4, lr: 5.0e-4}
eval: {every: 10, episodes: 32}
