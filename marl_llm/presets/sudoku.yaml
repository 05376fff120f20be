# A tool agent and a planner on 4x4 Sudoku with three blanks.
env:
  id: sudoku
  args: {size: 4, blanks: 3, max_turns: 1, examples: true}
roles:
  tool: {system: You are the tool agent., max_new_tokens: 26}
  planner: {system: You are the planner., max_new_tokens: 24}
sampling: {max_new_tokens: 16}
train: {steps: 20, episodes_per_step: 4, lr: 5.0e-4}
eval: {every: 10, episodes: 32}
