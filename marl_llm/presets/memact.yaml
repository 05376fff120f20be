# An agent that searches and prunes its own context, on generated two-hop questions, after a warm start.
env:
  id: memact
  args: {hops: 2, hits: 2, max_calls: 4}
algorithm: {name: grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 56}
supervised: {steps: 12, batch: 4, lr: 2.0e-3}
train: {steps: 18, episodes_per_step: 4, lr: 3.0e-4}
eval: {every: 6, episodes: 32}
