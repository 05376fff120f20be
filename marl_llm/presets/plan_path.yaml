# A navigator and a driver on 6x6 mazes, one move a turn.
# measured: results.md#small-tasks
base: quickstart
env:
  args: {size: 6, wall_density: 0.15, distance: [2, 5], max_turns: 6}
train: {steps: 100, schedule: linear}
eval: {every: 25}
