# A navigator and a driver on 6x6 mazes, one move a turn.
env:
  id: plan_path
  args: {size: 6, wall_density: 0.15, distance: [2, 5], max_turns: 6}
roles:
  navigator: {system: You are the navigator.}
  driver: {system: You are the driver.}
sampling: {temperature: 1.2, max_new_tokens: 3}
train: {steps: 100, episodes_per_step: 8, lr: 3.0e-4}
eval: {every: 25, episodes: 100}
