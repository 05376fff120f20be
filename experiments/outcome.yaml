# Seven small tasks that pay only an outcome, with default settings and equal budgets of sampled tokens.
# `lock`, `pole` and these seeds are set aside: develop a method on the other tasks, with seeds from 100.
# outcome_rules.py scores the best blind rules. Start it from the repository's root.
#   marl-llm sweep experiments/outcome.yaml --out runs/outcome --jobs 2
base: {train: {steps: 1000}, eval: {every: 10, episodes: 100}}
seeds: [0, 1, 2, 3, 4]
test: {eval.episodes: 200}
variants:
  signal: {env.id: "experiments/outcome_tasks.py:Signal", train.max_tokens: 24000}
  message: {env.id: "experiments/outcome_tasks.py:Message", train.max_tokens: 6000, sampling.max_new_tokens: 3}
  usual: {env.id: "experiments/outcome_tasks.py:Usual", train.max_tokens: 2000}
  lake: {env.id: "experiments/outcome_libraries.py:Lake", train.max_tokens: 16000}
  sums: {env.id: "experiments/outcome_libraries.py:Sums", train.max_tokens: 8000, sampling.max_new_tokens: 12}
  lock: {env.id: "experiments/outcome_tasks.py:Lock", train.max_tokens: 12000}
  pole: {env.id: "experiments/outcome_libraries.py:Pole", train.max_tokens: 16000}
grid:
  algorithm.name: [grpo, auto]
