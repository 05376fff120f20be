# The algorithms on the split team, with local rewards and without, at equal budgets of sampled tokens.
# Each algorithm has the rate and the entropy bonus that were its best in split_team_tuning.yaml.
#   marl-llm sweep experiments/split_team.yaml model.dtype=bfloat16 --out runs/split_team --jobs 2
base: plan_path_split
seeds: [0, 1, 2, 3, 4]
baseline: grpo
set:
  train: {steps: 100, max_tokens: 60000, schedule: constant, warmup_steps: 0}
  eval: {every: 3, episodes: 50}
test: {eval.episodes: 200}
variants:
  untrained: {train.steps: 0}
  at_grpo: {train.lr: 1.0e-3}
  at_grpo_shared: {train.lr: 1.0e-3, policies: shared}
  grpo: {algorithm.name: grpo}
  # per_step gives MARFT the local rewards that the other methods get.
  marft: {algorithm: {name: marft, entropy_bonus: 0.0, credit: per_step}}
  # Where nearly all groups tie, an entropy bonus is the only gradient. So these have their best rates without one.
  at_grpo_outcome: {algorithm: {name: at_grpo, entropy_bonus: 0.0}, train.lr: 1.0e-3, env.args.outcome_only: true}
  grpo_outcome: {algorithm: {name: grpo, entropy_bonus: 0.0}, env.args.outcome_only: true}
  marft_outcome: {algorithm: {name: marft, entropy_bonus: 0.0}, env.args.outcome_only: true}
  graph_grpo_outcome: {algorithm: {name: graph_grpo, entropy_bonus: 0.0}, env.args.outcome_only: true}
