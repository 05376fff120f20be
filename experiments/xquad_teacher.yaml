# The single agent of xquad.yaml learns from its rewards alone, or from a larger teacher too, who is shown
# the answer. The teacher's tokens count towards the budget. With the same --out, `single` is not run again.
#   marl-llm sweep experiments/xquad_teacher.yaml env.args.problems=xquad.en.json --out runs/xquad --jobs 2
base:
  env: {id: workflow, args: {grader: f1, roles: {answerer: Answer in a few words.}}}
  algorithm: {name: grpo}
  sampling: {max_new_tokens: 12}
  train: {max_computed_tokens: 60000, episodes_per_step: 4}
  eval: {episodes: 24}
seeds: [0, 1, 2]
test: {eval.episodes: all}
variants:
  single: {}
  taught:
    roles.answerer:
      teacher: HuggingFaceTB/SmolLM2-360M-Instruct
      teacher_prompt: "Reply with only these words: {answer}"
