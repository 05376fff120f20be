# AT-GRPO's K. A step's cost grows with it, so read the curves against sampled tokens and time too.
#   marl-llm sweep experiments/group_size.yaml --out runs/group_size
base: quickstart
seeds: [0, 1, 2]
baseline: group_size=4
set:
  train.steps: 40
  eval: {every: 10, episodes: 50}
test: {eval.episodes: 200}
grid:
  algorithm.group_size: [2, 4, 8]
