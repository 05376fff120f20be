# A team and one agent answer XQuAD's questions, scored by F1, with equal budgets of computed tokens.
# docs/first_table.md explains it. The data is xquad.en.json of google-deepmind/xquad, under CC BY-SA 4.0.
#   marl-llm sweep experiments/xquad.yaml env.args.problems=xquad.en.json --out runs/xquad --jobs 2
base:
  env: {id: workflow, args: {grader: f1}}
  algorithm: {name: grpo}
  sampling: {max_new_tokens: 12}
  train: {max_computed_tokens: 60000, episodes_per_step: 4}
  eval: {episodes: 24}
seeds: [0, 1, 2]
test: {eval.episodes: all}
variants:
  single: &single
    env.args.roles: {answerer: Answer in a few words.}
  team: &team
    env.args.roles: {finder: Quote the words that answer the question., answerer: Answer in a few words.}
  single untrained: {<<: *single, train.steps: 0}
  team untrained: {<<: *team, train.steps: 0}
baseline: single untrained
