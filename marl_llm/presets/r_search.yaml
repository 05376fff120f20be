# A graph of searches for generated two-hop questions.
# The warm start teaches the form of a plan.
# measured: results.md#teams-with-tools
env:
  id: r_search
  args: {hops: 2, sources: [General]}
algorithm: {name: grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 56}
supervised: {steps: 12, batch: 4, lr: 2.0e-3}
train: {steps: 18, episodes_per_step: 4, lr: 3.0e-4}
eval: {every: 6, episodes: 32}
