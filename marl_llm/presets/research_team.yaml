# A lead, its workers and a citer on generated one-hop questions, after a warm start. The workers share an adapter.
env:
  id: research_team
  args: {hops: 1, hits: 1, max_workers: 2, max_calls: 1}
  max_tokens: 200
algorithm: {name: grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 20}
supervised: {steps: 12, batch: 4, lr: 2.0e-3}
train: {steps: 18, episodes_per_step: 4, lr: 3.0e-4}
eval: {every: 6, episodes: 32}
