# A navigator and a driver learn to cross small mazes, in a few minutes on a laptop.
# measured: results.md#quickstart
env:
  id: plan_path
  args: {size: 5, wall_density: 0.15, distance: [2, 4], max_turns: 4}
roles:
  navigator: {system: You are the navigator.}
  driver: {system: You are the driver.}
sampling: {temperature: 1.2, max_new_tokens: 3}
train: {steps: 60, episodes_per_step: 8, lr: 3.0e-4}
eval: {every: 20, episodes: 100}
