# SEC: a bandit over three difficulties.
# The quickstart's team, on mazes that pay only for reaching the goal.
base: quickstart
env:
  args: {size: 5, distance: 3, max_turns: 3, outcome_only: true}
  levels:
    near: {distance: 1, max_turns: 1}
    middle: {distance: 2, max_turns: 2}
    far: {}
train: {steps: 30}
eval: {every: 10, episodes: 50}
algorithm: {name: at_grpo}
recipes:
  sec: true
