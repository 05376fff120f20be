# The AT-GRPO paper's ablation on Plan-Path, for a CPU. Against the quickstart the mazes are larger, with
# more walls and longer routes. Every variant has the quickstart's rate and temperature, and none is tuned.
#   marl-llm sweep experiments/ablation_laptop.yaml --out runs/ablation --jobs 2
base: quickstart
seeds: [0, 1, 2]
baseline: team_grpo
set:
  env.args: {size: 6, wall_density: 0.2, distance: [3, 5], max_turns: 5}
  train: {steps: 36, checkpoint_every: 9}
  eval: {every: 9, episodes: 50}
test: {eval.episodes: 200}
variants:
  single_untrained: {env.args.solo: navigator, roles.driver: null, train.steps: 0}
  single_grpo: {env.args.solo: navigator, roles.driver: null, algorithm.name: grpo}
  team_untrained: {train.steps: 0}
  team_grpo: {algorithm.name: grpo, policies: shared}
  at_grpo_shared: {policies: shared}
  at_grpo_per_role: {policies: per_role}
  # Only for the next variant, whose navigator is single_grpo's. Alone, the driver reads the maze.
  driver_alone: {env.args.solo: driver, roles.navigator: null, algorithm.name: grpo}
  alone_then_combined:
    train.steps: 0
    roles.navigator.start_from: variant:single_grpo
    roles.driver.start_from: variant:driver_alone
  roles_swapped:
    train.steps: 0
    roles.navigator.start_from: variant:at_grpo_per_role/driver
    roles.driver.start_from: variant:at_grpo_per_role/navigator
  # per_step gives MARFT the local rewards that the other methods get.
  marft: {algorithm.name: marft, algorithm.credit: per_step}
