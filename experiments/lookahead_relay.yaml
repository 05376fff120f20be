# The speaker's reply has no reward until the listener answers. An episode is one round, so `round` would
# equal `episode`. Start it from the repository's root.
#   marl-llm sweep experiments/lookahead_relay.yaml --out runs/lookahead_relay
base: relay.yaml
seeds: [0, 1, 2]
set:
  eval: {every: 10, episodes: 50}
test: {eval.episodes: 200}
grid:
  algorithm.lookahead: [none, episode]
