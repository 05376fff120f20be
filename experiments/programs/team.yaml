# Trains the example programs on the file that questions.py writes. For another one, set env.args.run.
env:
  id: program
  args: {run: "experiments/programs/plain.py:run", roles: [scout, chief], problems: questions.jsonl}
algorithm: {name: flow_grpo, group_size: 8}
sampling: {max_new_tokens: 32}
train: {steps: 40, episodes_per_step: 8, lr: 4.0e-4, schedule: linear, warmup_steps: 3}
eval: {every: 20, episodes: 100}
