# One policy learns Kuhn poker against itself. For another small zero-sum game with choices, add env={id: ...}.
# The entropy bonus keeps the strategy mixed. Without the warm-up the first updates make one action certain.
env: {id: kuhn_poker}
policies: shared
algorithm: {name: grpo, group_size: 4, game: true, entropy_bonus: 0.17}
train: {steps: 150, episodes_per_step: 64, lr: 3.0e-4, schedule: linear, warmup_steps: 15}
eval: {every: 0, episodes: 500, temperature: 1.0}
