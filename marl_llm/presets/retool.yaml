# Python in the middle of a reply, on generated two-step word problems.
# A short warm start shows the form.
# measured: results.md#teams-with-tools
env:
  id: retool
  args: {steps: 2, largest: 50, max_calls: 2}
algorithm: {name: grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 40}
supervised: {steps: 4, batch: 4, lr: 2.0e-3}
train: {steps: 16, episodes_per_step: 6, lr: 3.0e-4}
eval: {every: 4, episodes: 32}
