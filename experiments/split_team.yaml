# The algorithms on the split team, with local rewards and without, at equal budgets of sampled tokens.
# All have the preset's settings, which were tuned with AT-GRPO. It has not been run whole.
#   marl-llm sweep experiments/split_team.yaml model.dtype=bfloat16 --out runs/split_team --jobs 2
base: plan_path_split
seeds: [0, 1, 2, 3, 4]
baseline: grpo
set:
  train: {steps: 100, max_tokens: 60000, schedule: constant, warmup_steps: 0}
  eval: {every: 0}
test: {eval.episodes: 200}
variants:
  untrained: {train.steps: 0}
  at_grpo: {}
  at_grpo_shared: {policies: shared}
  grpo: {algorithm.name: grpo}
  # per_step gives MARFT the local rewards that the other methods get.
  marft: {algorithm.name: marft, algorithm.credit: per_step}
  at_grpo_outcome: {env.args.outcome_only: true}
  grpo_outcome: {algorithm.name: grpo, env.args.outcome_only: true}
  marft_outcome: {algorithm.name: marft, env.args.outcome_only: true}
