# Does AT-GRPO's lookahead pay for its tokens where every reply has a reward of its own?
# `none` is the published method. lookahead_relay.yaml asks it where only the last reply has one.
#   marl-llm sweep experiments/lookahead.yaml --out runs/lookahead
base: quickstart
seeds: [0, 1, 2]
set:
  train.steps: 40
  eval: {every: 10, episodes: 50}
test: {eval.episodes: 200}
grid:
  algorithm.lookahead: [none, round, episode]
