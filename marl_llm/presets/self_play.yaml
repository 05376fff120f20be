# One policy learns Kuhn poker against itself.
# For another small zero-sum game with choices, add env={id: ...}.
# The entropy bonus keeps the strategy mixed. If one action becomes nearly certain, gradients get tiny, and
# the low clip keeps the earlier, large ones from slowing Adam down then.
# measured: results.md#self-play
env: {id: kuhn_poker}
policies: shared
algorithm: {name: grpo, group_size: 4, game: true, entropy_bonus: 0.23}
sampling: {max_new_tokens: 16}
train: {steps: 150, episodes_per_step: 64, lr: 1.5e-4, schedule: linear, warmup_steps: 5, max_grad_norm: 0.1}
eval: {every: 0, episodes: 500, temperature: 1.0}
