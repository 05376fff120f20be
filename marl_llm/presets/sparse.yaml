# The quickstart with all weights trained, and a report of which changed. It needs about 6 GB, and 2 GB a checkpoint.
# To train only those again, add recipes.sparse.mask=RUN.
env:
  id: plan_path
  args: {size: 5, wall_density: 0.15, distance: [2, 4], max_turns: 4}
policies: shared
roles:
  navigator: {system: You are the navigator.}
  driver: {system: You are the driver.}
sampling: {temperature: 1.2, max_new_tokens: 3}
train: {steps: 20, episodes_per_step: 8, lr: 1.0e-5, full: true, keep_checkpoints: 1}
eval: {every: 10, episodes: 50}
recipes:
  sparse: true
