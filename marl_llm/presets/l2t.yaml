# L2T: a reward for each reply's gain in information.
# The quickstart's team, on mazes that pay only for reaching the goal.
base: quickstart
env:
  args: {size: 5, distance: 3, max_turns: 3, outcome_only: true}
train: {steps: 30}
eval: {every: 10, episodes: 50}
algorithm: {name: at_grpo}
recipes:
  l2t: true
