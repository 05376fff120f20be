# Python in the middle of a reply, on generated word problems. The warm start teaches the form of a call.
env:
  id: retool
  args: {largest: 99, max_calls: 2}
algorithm: {name: grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 32}
supervised: {steps: 10, batch: 4, lr: 2.0e-3}
train: {steps: 30, episodes_per_step: 6, lr: 3.0e-4}
eval: {every: 10, episodes: 50}
