# The search behind split_team.yaml: the same four settings for each algorithm, on a seed that it does not use.
# Each is judged by its last validation, in report/curves.csv. The test's single maze decides nothing.
#   marl-llm sweep experiments/split_team_tuning.yaml model.dtype=bfloat16 --out runs/split_tuning --jobs 2
base: plan_path_split
seeds: [100]
set:
  train: {steps: 100, max_tokens: 60000, schedule: constant, warmup_steps: 0}
  eval: {every: 100, episodes: 100}
test: {eval.episodes: 1}
grid:
  train.lr: [4.0e-4, 1.0e-3]
  algorithm.entropy_bonus: [0.0, 0.15]
variants:
  grpo: {algorithm.name: grpo}
  marft: {algorithm.name: marft, algorithm.credit: per_step}
  at_grpo: {}
