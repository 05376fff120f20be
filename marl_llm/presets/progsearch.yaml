# Trains a searcher briefly, and then hardens questions until it fails.
# It writes them to hardened.jsonl in the run.
env:
  id: retool
  args: {task: facts, hops: 1, hits: 2, max_calls: 4}
  levels:
    one_path: {}
    two_paths: {paths: 2}
    three_paths: {paths: 3}
algorithm: {name: grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 40}
supervised: {steps: 16, batch: 4, lr: 2.0e-3}
train: {steps: 16}
eval: {every: 16, episodes: 32}
recipes:
  progsearch: {problems: 32}
